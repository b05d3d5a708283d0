import ipaddress
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest

import interp
from tests import tiny
from tests.jobs.test_checkpoints import JOBS

ray = pytest.importorskip("ray")


def once_both_workers_are_up():
    """One may finish a chunk while the other is still importing, and does not yet bear its name."""
    for _ in range(2400):
        family, workers = psutil.Process().children(recursive=True), []
        for child in family:
            with suppress(psutil.NoSuchProcess):
                workers += [child] * ("ray::_Worker" in " ".join(child.cmdline()))
        if len(workers) == 2:
            return family, workers
        time.sleep(0.05)
    pytest.fail("The second worker never started.")


@pytest.mark.slow
def test_two_workers_on_loopback_give_the_table_of_one_process_even_if_one_is_killed():
    model, killed, addresses, commands = tiny.model("llama"), [], set(), []

    def kill_one(done, total):
        if done and not killed:
            family, workers = once_both_workers_are_up()
            for child in (child for child in family if child.status() != "zombie"):
                commands.append(" ".join(child.cmdline()))
                addresses.update(c.laddr.ip for c in child.net_connections("tcp") if c.status == "LISTEN")
            killed.append(workers[0].kill())

    with pytest.warns(interp.InterpWarning, match="A worker died"):
        shared = JOBS["sweep"](model, workers=2, progress=kill_one)
    pd.testing.assert_frame_equal(shared.table, JOBS["sweep"](model).table, rtol=0, atol=1e-5)
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    assert not any("dashboard.py" in command for command in commands)
    assert not ray.is_initialized()


def test_a_bridge_cannot_go_to_workers():
    with pytest.raises(interp.InputError, match="hub id or a folder"):
        JOBS["sweep"](interp.load(tiny.model("llama").bridge), workers=2)


@pytest.mark.slow
def test_workers_take_an_edited_model_a_source_and_a_users_probe():
    model = tiny.model("llama").edited("mlp_out", lambda own, source: own / 2)
    source, pairs = interp.Source(interp.load(tiny.folder("llama", seed=1), device="cpu")), interp.datasets.ioi()

    def last_norm(model, chunk):
        return [{"id": pair.id, "norm": model.run(pair.clean)["resid_post", 1][-1].norm()} for pair in chunk]

    for call in (
        lambda **job: interp.patch(model, pairs, "attn_out.1", source=source, **job),
        lambda **job: interp.run_probe(last_norm, model, pairs, values="norm", **job),
    ):
        pd.testing.assert_frame_equal(call(workers=2).table, call().table, atol=1e-5)
