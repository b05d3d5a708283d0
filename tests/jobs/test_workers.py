import ipaddress
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

import interp
from tests import tiny
from tests.jobs.small_jobs import JOBS

ray = pytest.importorskip("ray")


def once_both_workers_are_up():
    """One may finish a chunk while the other is still importing, and does not yet bear its name."""
    for _ in range(2400):
        family, workers = psutil.Process().children(recursive=True), []
        for child in family:
            with suppress(psutil.NoSuchProcess):
                if "ray::_Worker" in " ".join(child.cmdline()):
                    workers.append(child)
        if len(workers) == 2:
            return family, workers
        time.sleep(0.05)
    pytest.fail("The second worker never started.")


def asked_with_another_token(address):
    """What a process that lacks the token is told by the Ray that the test started."""
    code = "import sys; from ray._raylet import GcsClient; GcsClient(address=sys.argv[1]).get_all_node_info(timeout=20)"
    environment = os.environ | {"RAY_AUTH_TOKEN": "another"}
    return subprocess.run([sys.executable, "-c", code, address], env=environment, capture_output=True, text=True).stderr


@pytest.mark.slow
def test_two_workers_on_loopback_give_the_table_of_one_process_even_if_one_is_killed():
    """The model is an edited one and the values are another model's, so that both have to travel."""
    model = tiny.model("llama").edited("mlp_out", lambda base, source: base / 2)
    source = interp.Source(interp.load(tiny.folder("llama", seed=1), device="cpu"))
    killed, addresses, commands, folders = [], set(), [], []

    def kill_one(done, total):
        if done and not killed:
            family, workers = once_both_workers_are_up()
            for child in (child for child in family if child.status() != "zombie"):
                commands.append(" ".join(child.cmdline()))
                addresses.update(c.laddr.ip for c in child.net_connections("tcp") if c.status == "LISTEN")
            folders.append(Path(ray._private.worker._global_node.get_temp_dir_path()).parent)
            assert folders[0].stat().st_mode & 0o077 == 0
            assert "AuthenticationError" in asked_with_another_token(ray.get_runtime_context().gcs_address)
            killed.append(workers[0].kill())

    with pytest.warns(interp.InterpWarning, match="A worker died"):
        shared = JOBS["sweep"](model, source=source, workers=2, progress=kill_one)
    pd.testing.assert_frame_equal(shared.table, JOBS["sweep"](model, source=source).table, rtol=0, atol=1e-5)
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    assert not any("dashboard.py" in command for command in commands)
    assert not ray.is_initialized()
    assert not folders[0].exists()


def test_a_ray_that_would_ask_for_no_token_is_not_started(monkeypatch):
    monkeypatch.setattr("ray._private.authentication.authentication_utils.get_authentication_mode", lambda: None)
    with pytest.raises(interp.InputError, match="RAY_AUTH_MODE"):
        JOBS["sweep"](tiny.model("llama"), workers=2)
    monkeypatch.setattr("interp.jobs.workers.version", lambda name: "2.50.1")
    with pytest.raises(interp.InputError, match=r"ray>=2\.61"):
        JOBS["sweep"](tiny.model("llama"), workers=2)
    assert not ray.is_initialized()


def test_a_cluster_that_refuses_the_token_is_explained(monkeypatch):
    def refuse(**options):
        raise ray.exceptions.AuthenticationError("The token is invalid.")

    monkeypatch.setattr(ray, "init", refuse)
    with pytest.raises(interp.InputError, match=r"Cannot join a Ray cluster at head\.invalid:6379: The token is"):
        JOBS["sweep"](tiny.model("llama"), workers=2, address="head.invalid:6379")


def test_a_bridge_cannot_go_to_workers():
    with pytest.raises(interp.InputError, match="hub id or a folder"):
        JOBS["sweep"](interp.load(tiny.model("llama").bridge), workers=2)


@pytest.mark.slow
def test_a_worker_takes_an_edited_model_and_a_users_probe():
    # The pairs make one chunk, so only one worker has to start.
    model, pairs = tiny.model("llama").edited("mlp_out", lambda base, source: base / 2), interp.datasets.ioi()[:4]

    def last_norm(model, chunk):
        norms = {pair.id: model.run(pair.clean)["resid_post", 1][-1].norm() for pair in chunk}
        return [{"id": name, "norm": norm, "process": os.getpid()} for name, norm in norms.items()]

    there, here = (interp.run_probe(last_norm, model, pairs, values="norm", workers=count).table for count in (2, 1))
    assert os.getpid() not in set(there["process"])
    pd.testing.assert_frame_equal(there.drop(columns="process"), here.drop(columns="process"), atol=1e-5)
