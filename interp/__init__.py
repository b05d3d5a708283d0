"""Mechanistic interpretability on minimal pairs.

These names, and nothing under them in the package, are the public API. Each is imported on first use, so
that reading files and saved results never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_NAMES = {
    "backend.sites": ["Site"],
    "edits.options": ["Add", "Remove"],
    "loading": ["load"],
    "model": ["Model"],
    "engine.run": ["Run"],
    "errors": ["InputError", "InterpWarning"],
    "explorer.app": ["explore"],
    "edits.source": ["Source"],
    "jobs.estimate": ["estimate"],
    "methods.senses.anisotropy": ["anisotropy"],
    "methods.reading.attention": ["attention"],
    "methods.reading.check": ["check"],
    "methods.circuits.check_circuit": ["check_circuit"],
    "methods.circuits.circuit": ["circuit"],
    "methods.reading.collect": ["collect"],
    "methods.generation.generate": ["generate"],
    "methods.subspaces.linear_probe": ["linear_probe"],
    "methods.patching.localize": ["localize"],
    "methods.circuits.logit_attribution": ["logit_attribution"],
    "methods.reading.logit_lens": ["logit_lens"],
    "methods.behaviour.run_probe": ["run_probe"],
    "methods.patching.patch": ["patch"],
    "methods.circuits.path_patch": ["path_patch"],
    "methods.senses.rate": ["rate"],
    "methods.generation.sample": ["sample"],
    "methods.behaviour.score": ["score"],
    "methods.senses.similarity": ["similarity"],
    "methods.generation.steer": ["steer"],
    "methods.subspaces.subspace": ["subspace"],
    "methods.behaviour.surprisal": ["surprisal"],
    "methods.patching.sweep": ["sweep"],
    "methods.reading.tokens": ["tokens"],
    "methods.patching.trace": ["trace"],
    "methods.patching.transfer": ["transfer"],
    "methods.behaviour.agreement": ["agreement"],
    "results.base": ["Result"],
    "results.combine": ["combine"],
    "results.compare": ["compare"],
    "results.export": ["save_figure", "to_latex", "to_markdown"],
    "results.opening": ["open_result"],
    "results.report": ["report"],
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
    from interp.edits.options import Add as Add
    from interp.edits.options import Remove as Remove
    from interp.edits.source import Source as Source
    from interp.engine.run import Run as Run
    from interp.errors import InputError as InputError
    from interp.errors import InterpWarning as InterpWarning
    from interp.explorer.app import explore as explore
    from interp.jobs.estimate import estimate as estimate
    from interp.loading import load as load
    from interp.methods.behaviour.agreement import agreement as agreement
    from interp.methods.behaviour.run_probe import run_probe as run_probe
    from interp.methods.behaviour.score import score as score
    from interp.methods.behaviour.surprisal import surprisal as surprisal
    from interp.methods.circuits.check_circuit import check_circuit as check_circuit
    from interp.methods.circuits.circuit import circuit as circuit
    from interp.methods.circuits.logit_attribution import logit_attribution as logit_attribution
    from interp.methods.circuits.path_patch import path_patch as path_patch
    from interp.methods.generation.generate import generate as generate
    from interp.methods.generation.sample import sample as sample
    from interp.methods.generation.steer import steer as steer
    from interp.methods.patching.localize import localize as localize
    from interp.methods.patching.patch import patch as patch
    from interp.methods.patching.sweep import sweep as sweep
    from interp.methods.patching.trace import trace as trace
    from interp.methods.patching.transfer import transfer as transfer
    from interp.methods.reading.attention import attention as attention
    from interp.methods.reading.check import check as check
    from interp.methods.reading.collect import collect as collect
    from interp.methods.reading.logit_lens import logit_lens as logit_lens
    from interp.methods.reading.tokens import tokens as tokens
    from interp.methods.senses.anisotropy import anisotropy as anisotropy
    from interp.methods.senses.rate import rate as rate
    from interp.methods.senses.similarity import similarity as similarity
    from interp.methods.subspaces.linear_probe import linear_probe as linear_probe
    from interp.methods.subspaces.subspace import subspace as subspace
    from interp.model import Model as Model
    from interp.results.base import Result as Result
    from interp.results.combine import combine as combine
    from interp.results.compare import compare as compare
    from interp.results.export import save_figure as save_figure
    from interp.results.export import to_latex as to_latex
    from interp.results.export import to_markdown as to_markdown
    from interp.results.opening import open_result as open_result
    from interp.results.report import report as report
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
