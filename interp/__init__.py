"""Mechanistic interpretability on minimal pairs.

Names are imported on first use, so that reading files and saved results never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from interp.backend.sites import Site as Site
else:
    _HOMES = {
        "InputError": "errors", "Pairs": "stimuli.pairs", "Result": "results.base",
        "InterpWarning": "errors",
        "load": "engine.model",
        "Model": "engine.model",
        "Site": "backend.sites",
        "read_pairs": "stimuli.pair_files",
        "read_prompts": "stimuli.pair_files",
        "read_word_pairs": "stimuli.words",
        "read_ratings": "stimuli.ratings",
        "mine": "stimuli.mining",
        "controls": "stimuli.mining",
        "open_result": "results.opening",
        "to_markdown": "results.text",
        "to_latex": "results.text",
        "estimate": "jobs.estimate",
        **{n: f"probes.{n}" for n in "score sweep patch sample localize transfer".split()},
    }

    def __getattr__(name):
        if name == "datasets":
            return import_module("interp.stimuli.datasets")
        if name not in _HOMES:
            raise AttributeError(name)
        return getattr(import_module(f"interp.{_HOMES[name]}"), name)
