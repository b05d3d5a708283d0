"""The guide to commands ends with a pipeline that takes too long on its real model, so a tiny one stands in."""

from pathlib import Path

import pandas as pd
import pytest

import interp
from tests import tiny
from tests.docs.examples import run_commands

GUIDE = Path(__file__).parents[2] / "docs/guides/commands.md"


@pytest.mark.slow
@pytest.mark.usefixtures("reader", "data_dir")
def test_the_particle_pipeline_runs_by_commands():
    section = GUIDE.read_text("utf-8").split("## A new particle")[1]
    run_commands(section.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny.folder("llama"))))
    assert set(interp.open_result("runs/still").table["word"]) == {"still"}
    assert pd.read_csv("contrast.csv")["tried_on"].tolist() == ["still − even"]
