"""Mechanistic interpretability on minimal pairs.

These names, and nothing under them in the package, are the public API. Each is imported on first use, so
that reading files and saved results never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_NAMES = {
    "backend.sites": ["Site"],
    "engine.edits": ["Add", "Remove"],
    "engine.model": ["Model", "load"],
    "engine.run": ["Run"],
    "errors": ["InputError", "InterpWarning"],
    "explorer.app": ["explore"],
    "interventions.source": ["Source"],
    "jobs.estimate": ["estimate"],
    "probes.anisotropy": ["anisotropy"],
    "probes.attention": ["attention"],
    "probes.check": ["check"],
    "probes.check_circuit": ["check_circuit"],
    "probes.circuit": ["circuit"],
    "probes.collect": ["collect"],
    "probes.generate": ["generate"],
    "probes.linear_probe": ["linear_probe"],
    "probes.localize": ["localize"],
    "probes.logit_attribution": ["logit_attribution"],
    "probes.logit_lens": ["logit_lens"],
    "probes.own": ["run_probe"],
    "probes.patch": ["patch"],
    "probes.path_patch": ["path_patch"],
    "probes.rate": ["rate"],
    "probes.sample": ["sample"],
    "probes.score": ["score"],
    "probes.similarity": ["similarity"],
    "probes.steer": ["steer"],
    "probes.subspace": ["subspace"],
    "probes.surprisal": ["surprisal"],
    "probes.sweep": ["sweep"],
    "probes.tokens": ["tokens"],
    "probes.trace": ["trace"],
    "probes.transfer": ["transfer"],
    "results.agreement": ["agreement"],
    "results.base": ["Result"],
    "results.combine": ["combine"],
    "results.compare": ["compare"],
    "results.export": ["save_figure"],
    "results.opening": ["open_result"],
    "results.report": ["report"],
    "results.text": ["to_latex", "to_markdown"],
    "stimuli.mining": ["controls", "mine"],
    "stimuli.pair_files": ["read_pairs", "read_prompts"],
    "stimuli.pairs": ["Pair", "Pairs"],
    "stimuli.ratings": ["read_ratings"],
    "stimuli.region_files": ["read_regions"],
    "stimuli.texts": ["read_texts"],
    "stimuli.words": ["read_word_pairs"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted([*_HOMES, "datasets"])

if TYPE_CHECKING:
    from interp.backend.sites import Site as Site
    from interp.engine.edits import Add as Add
    from interp.engine.edits import Remove as Remove
    from interp.engine.model import Model as Model
    from interp.engine.model import load as load
    from interp.engine.run import Run as Run
    from interp.errors import InputError as InputError
    from interp.errors import InterpWarning as InterpWarning
    from interp.explorer.app import explore as explore
    from interp.interventions.source import Source as Source
    from interp.jobs.estimate import estimate as estimate
    from interp.probes.anisotropy import anisotropy as anisotropy
    from interp.probes.attention import attention as attention
    from interp.probes.check import check as check
    from interp.probes.check_circuit import check_circuit as check_circuit
    from interp.probes.circuit import circuit as circuit
    from interp.probes.collect import collect as collect
    from interp.probes.generate import generate as generate
    from interp.probes.linear_probe import linear_probe as linear_probe
    from interp.probes.localize import localize as localize
    from interp.probes.logit_attribution import logit_attribution as logit_attribution
    from interp.probes.logit_lens import logit_lens as logit_lens
    from interp.probes.own import run_probe as run_probe
    from interp.probes.patch import patch as patch
    from interp.probes.path_patch import path_patch as path_patch
    from interp.probes.rate import rate as rate
    from interp.probes.sample import sample as sample
    from interp.probes.score import score as score
    from interp.probes.similarity import similarity as similarity
    from interp.probes.steer import steer as steer
    from interp.probes.subspace import subspace as subspace
    from interp.probes.surprisal import surprisal as surprisal
    from interp.probes.sweep import sweep as sweep
    from interp.probes.tokens import tokens as tokens
    from interp.probes.trace import trace as trace
    from interp.probes.transfer import transfer as transfer
    from interp.results.agreement import agreement as agreement
    from interp.results.base import Result as Result
    from interp.results.combine import combine as combine
    from interp.results.compare import compare as compare
    from interp.results.export import save_figure as save_figure
    from interp.results.opening import open_result as open_result
    from interp.results.report import report as report
    from interp.results.text import to_latex as to_latex
    from interp.results.text import to_markdown as to_markdown
    from interp.stimuli import datasets as datasets
    from interp.stimuli.mining import controls as controls
    from interp.stimuli.mining import mine as mine
    from interp.stimuli.pair_files import read_pairs as read_pairs
    from interp.stimuli.pair_files import read_prompts as read_prompts
    from interp.stimuli.pairs import Pair as Pair
    from interp.stimuli.pairs import Pairs as Pairs
    from interp.stimuli.ratings import read_ratings as read_ratings
    from interp.stimuli.region_files import read_regions as read_regions
    from interp.stimuli.texts import read_texts as read_texts
    from interp.stimuli.words import read_word_pairs as read_word_pairs
else:

    def __getattr__(name: str) -> object:
        if name == "datasets":
            return import_module("interp.stimuli.datasets")
        if name not in _HOMES:
            raise AttributeError(f"module 'interp' has no attribute {name!r}")
        return getattr(import_module(f"interp.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
