"""The method that the architecture page adds has all that the page promises."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_one_file_and_one_export_make_a_whole_method(tmp_path):
    section = (ROOT / "docs/architecture.md").read_text("utf-8").split("## Adding a method")[1].split("\n## ")[0]
    source, export = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    shutil.copytree(ROOT / "interp", tmp_path / "interp")
    (tmp_path / "interp/methods/reading/norms.py").write_text(source, "utf-8")
    with (tmp_path / "interp/__init__.pyi").open("a", encoding="utf-8") as exports:
        exports.write(export)

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    command = [sys.executable, "-m", "tests.methods.added_method"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.endswith("All checks passed.\n")
