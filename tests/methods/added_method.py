"""Checks of `interp.norms`, which `test_adding_a_method.py` runs in a copy of the package that has that method."""

import contextlib
import html
import io
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

import interp
from interp import cli
from tests import tiny
from tests.items import IOI

PAIRS = IOI[:10]


def command(*words):
    with (
        mock.patch("sys.argv", ["interp", *map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pytest.raises(SystemExit, match=r"^0$"),
    ):
        cli.main()
    return printed.getvalue()


def check_its_numbers(result):
    network, tokenizer = tiny.original("llama")
    ids = tokenizer(tokenizer.bos_token + PAIRS[0].clean, return_tensors="pt")["input_ids"]
    expected = network(ids, output_hidden_states=True).hidden_states[1][0, -1].abs().sum().item()
    assert result.table["norm"][0] == pytest.approx(expected, abs=1e-4)
    assert result.summary()["layer"].tolist() == [0, 1, 2]


def check_its_refusals(model):
    for options, message in [
        ({"site": "head"}, 'Unknown site "head". Choose from: resid_post, mlp_out'),
        ({"order": 0}, "order must be a whole number of at least 1"),
        ({"order": "2"}, "order must be a whole number, not '2'"),
        ({"ordre": 2}, "unexpected keyword argument 'ordre'"),
    ]:
        with pytest.raises(interp.InputError, match=message):
            interp.norms(model, PAIRS, **options)
    assert "order: 1 adds up the absolute values" in interp.norms.__doc__


def check_its_command(result):
    call = ["norms", PAIRS.save("pairs.csv"), "--model", tiny.folder("llama"), "--order", "1", "--out", "runs/command"]
    assert command(*call, "--dry-run").startswith("10 cells. Expected time")
    assert not Path("runs").exists()
    assert result.finding() in command(*call)
    assert "The activation to measure." in command("norms", "--help")


def check_that_it_resumes(model, result):
    def stop_after_one_chunk(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interp.norms(model, PAIRS, order=1, out="runs/stopped", progress=stop_after_one_chunk)
    assert interp.open_result("runs/stopped").table["id"].nunique() == 4
    with pytest.raises(interp.InputError, match="order was 1, not 2"):
        interp.norms(model, PAIRS, out="runs/stopped")
    steps = []
    resumed = interp.norms(model, PAIRS, order=1, out="runs/stopped", progress=lambda done, total: steps.append(done))
    assert steps == [4, 8, 10]
    pd.testing.assert_frame_equal(resumed.table, result.table)


def check_it_without_torch(result):
    code = (
        "import sys, interp; print(interp.open_result('runs/command').describe()); interp.report('runs'); "
        "import interp.cli; assert 'torch' not in sys.modules"
    )
    described = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "The L1 norm of resid_post was read at each text's last token." in described
    report = Path("runs/report.html").read_text("utf-8")
    assert "How large is the activation in each layer?" in report
    assert result.finding() in html.unescape(report)


if __name__ == "__main__":
    model = tiny.model("llama")
    result = interp.norms(model, PAIRS, order=1)
    check_its_numbers(result)
    check_its_refusals(model)
    check_its_command(result)
    check_that_it_resumes(model, result)
    check_it_without_torch(result)
    pd.testing.assert_frame_equal(interp.norms(model, PAIRS, order=1, workers=2).table, result.table, atol=1e-5)
    sys.stdout.write("All checks passed.\n")
