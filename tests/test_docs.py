"""The examples in the README and the docs run, and print what their pages say."""

import os
import re
import shlex
import sys
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

import interp
from interp import cli
from tests import tiny

ROOT = Path(__file__).parents[1]


def run_commands(text, monkeypatch):
    for line in re.findall(r"^interp .*", text.replace("\\\n", ""), re.MULTILINE):
        monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert stop.value.code == 0, line


@pytest.fixture
def study(tmp_path, monkeypatch):
    """The section of the page of commands that has this heading."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr(interp, "load", cache(interp.load), raising=False)
    return lambda heading: (
        (ROOT / "docs/guides/commands.md").read_text("utf-8").split(f"## {heading}")[1].split("\n## ")[0]
    )


@pytest.mark.slow
def test_a_garden_path_study_runs_by_commands_and_finds_what_its_page_says(study, monkeypatch, capsys):
    run_commands(text := study("A garden-path study"), monkeypatch)
    printed, figures = capsys.readouterr().out, re.findall(r"\*\*(.+?)\*\*", text)
    assert figures
    assert [figure for figure in figures if figure not in printed] == []


@pytest.mark.usefixtures("data_dir")
@pytest.mark.slow
def test_the_particle_pipeline_runs_by_commands(study, monkeypatch):
    text = study("A new particle").replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny.folder("llama")))
    run_commands(text, monkeypatch)
    assert set(interp.open_result("runs/still").table["word"]) == {"still"}
    assert pd.read_csv("contrast.csv")["tried_on"].tolist() == ["still − even"]


@pytest.mark.slow
def test_the_examples_of_edited_weights_and_of_a_blank_print_what_their_page_says(capsys):
    _, editing, blank = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/models.md").read_text("utf-8"), re.DOTALL
    )
    exec(editing, {"interp": interp})
    before, after = capsys.readouterr().out.splitlines()
    assert before != after
    exec(blank, {"interp": interp})
    assert "5.63" in capsys.readouterr().out
