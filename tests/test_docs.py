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


def test_the_page_on_results_shows_what_its_example_prints(capsys):
    page = (ROOT / "docs/guides/results.md").read_text("utf-8")
    code, shown = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    exec(code, {})
    assert " ".join(shown.split()) in " ".join(capsys.readouterr().out.split())


# By recipe: what its page says, which the recipe must print too.
FINDINGS = [
    ["6.8"],
    ["5.04", "-10.4"],
    ["head.7.11", "4.85"],
    ["1.67", "0.38"],
    ["12.3", "9.2"],
    ["head.10.7", "1.74"],
    ["layer 9"],
    ["11.1"],
]


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@pytest.mark.slow
def test_each_recipe_runs_on_the_public_api_and_finds_what_its_page_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    opening, *recipes = (ROOT / "docs/guides/recipes.md").read_text("utf-8").split("```python\n")[1:]
    exec(opening.partition("```")[0], names := {})
    for recipe, findings in zip(recipes, FINDINGS, strict=True):
        code, _, prose = recipe.partition("```")
        assert not re.search(r"\.bridge|\._\w|from interp", code)
        exec(code, names)
        printed = capsys.readouterr().out
        assert all(finding in printed and finding in prose for finding in findings), printed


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
