import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "devices", "engine"),
    [
        ("llama", 2, "replay"),
        ("gpt2", 1, "replay"),
        ("gpt2", 2, "plain"),
        ("qwen3_moe", 2, "replay"),
        ("qwen3_5", 1, "replay"),
    ],
)
def test_every_probe_on_a_simulated_accelerator_equals_the_cpu(family, devices, engine):
    command = [sys.executable, "-m", "tests.on_accelerator", family, str(devices), engine]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]


def test_the_command_for_a_gpu_runs_small_on_the_simulated_device():
    program = "import tests.simulated_devices, benchmarks.gpu; benchmarks.gpu.main()"
    command = [sys.executable, "-c", program, "--device", "sim", "--small", "--layers", "2", "--repeats", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    rows = [line.split("|") for line in done.stdout.splitlines()[-2:]]
    assert [row[1].strip() for row in rows] == ["resid", "heads"]
    assert all(float(spread) > 0.1 and float(distance) < 1e-4 for _, _, spread, distance, *_ in rows)
