"""The job of `subspace`: fit the bases without each fold and on all items, then measure them on the held-out items."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from interp.arguments import listed
from interp.backend.sites import as_at
from interp.edits.alignment import Aligned
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, require_count, warn
from interp.jobs.job import Job, Stage, Stages
from interp.methods.holding_out import warn_of_twins
from interp.methods.inputs import column_of, pairs_of, runner_and_items
from interp.methods.marking import mark_edit
from interp.methods.patching.grid_job import patching_chunks
from interp.methods.subspaces.fittings import FITTINGS
from interp.methods.subspaces.interchange import CELLS_PER_SITE, CLEAN_INTO_CORRUPT, Fitter, Interchanges
from interp.methods.subspaces.options import FitSubspace
from interp.results import arrays
from interp.results.base import Result
from interp.results.files import ARRAYS, Tables
from interp.stats.folds import stable_folds
from interp.stimuli.pairs import Pair

# A dry run times a few steps of training, and supposes that a loss takes the usual number of them to settle.
TRIAL_STEPS, USUAL_STEPS = 2, 40


class SubspaceJob(Job):
    other_tables = (ARRAYS,)

    def __init__(self, options: FitSubspace) -> None:
        runner, self.items = runner_and_items(options.model, options.pairs)
        super().__init__(runner, pairs := pairs_of(self.items))
        self.options, fitting = options, FITTINGS[options.method]
        ats = dict.fromkeys(map(as_at, listed("at", options.at)))
        sites = sites_in_layers(runner, options.sites, options.layers)
        self.sites = [replace(site, at=at) for at in ats for site in sites]
        narrowest = min(math.prod(runner.network.shape(site)) for site in sites)
        require_count("rank", options.rank, most=1 if fitting.separates_classes else narrowest)
        if "each" in ats or any(site.name == "pattern" for site in sites):
            raise InputError('A subspace needs a site of fixed size, and places such as at=["subject:last", "last"].')
        if not 0 < options.learning_rate <= 1:
            raise InputError(f"learning_rate must be above 0 and at most 1, not {options.learning_rate}.")
        self.interchanges = Interchanges(self.sites, options.rank, options.seed)
        self.interchanges.check(runner, self.items)
        self.fold_of = stable_folds((pair.group for pair in pairs), options.folds, options.seed)
        warn_of_twins(self.items, self.fold_of)
        if options.label is None and fitting.separates_classes:
            _warn_if_differences_cancel(pairs)
        reversed_ids = frozenset() if options.label is None else _ids_of_second_class(pairs, options.label)
        self.fitter = Fitter(
            self.interchanges, fitting, reversed_ids, options.epochs, options.batch_size, options.learning_rate
        )

        self.cells = CELLS_PER_SITE * len(self.sites) * len(self.items)
        self.arguments = {"sites": self.sites}
        self.marked_item = mark_edit(runner, self.items[0], CLEAN_INTO_CORRUPT, self.sites, "last")

    def stages(self) -> Stages:
        options = self.options
        task = partial(_fit, fitter=self.fitter, items=self.items, fold_of=self.fold_of)
        steps_per_epoch = math.ceil(len(self.items) / options.batch_size)
        steps = options.epochs * steps_per_epoch if options.epochs else max(USUAL_STEPS, 2 * steps_per_epoch)
        yield Stage(
            "fit",
            task,
            # Each chunk is a fold to leave out. With None, the bases are fitted on all the items.
            [[fold] for fold in (*range(options.folds), None)],
            check=partial(_unpatched_metrics, fitter=self.fitter, items=self.items),
            trial=partial(
                task, fitter=replace(self.fitter, epochs=1), items=self.items[: TRIAL_STEPS * options.batch_size]
            ),
            trial_share=min(TRIAL_STEPS / (options.folds * steps), 1) if self.fitter.fitting.is_trained else 1,
        )
        self.arrays = bases = arrays.in_memory(self.arrays or {})
        return (yield self._held_out_stage(bases))

    def _held_out_stage(self, bases: Mapping[str, np.ndarray]) -> Stage:
        task = partial(self.interchanges.held_out_effects, bases=bases, fold_of=self.fold_of)
        return Stage("table", task, patching_chunks(self.items, lambda item: CELLS_PER_SITE * len(self.sites)))

    def stages_to_recheck(self, finished: Result) -> list[Stage]:
        return [self._held_out_stage(arrays.in_memory(finished.arrays))]


def _warn_if_differences_cancel(pairs: Sequence[Pair]) -> None:
    contrasts = {frozenset((pair.answers, pair.foils)) for pair in pairs if pair.foils}
    if len(contrasts) == 1 and len({pair.answers for pair in pairs}) == 2:
        warn(
            'Answer and foil change places among the pairs, so their differences cancel. Give label=, such as "answer".'
        )


def _ids_of_second_class(pairs: Sequence[Pair], label: str) -> frozenset[str]:
    values = column_of(pairs, label)
    classes = sorted(set(values))
    if len(classes) > 2:
        raise InputError(
            f'The column "{label}" has {len(classes)} values. It must say which of two classes the clean side is.'
        )
    return frozenset(pair.id for pair, value in zip(pairs, values, strict=True) if value != classes[0])


def _fit(
    runner: Runner, folds: Sequence[int | None], fitter: Fitter, items: Sequence[Aligned], fold_of: Mapping[str, int]
) -> Tables:
    bases: dict[str, np.ndarray] = {}
    for fold in folds:
        # The few items of a dry run may all be in the fold.
        training_items = [item for item in items if fold_of[item.pair.group] != fold] or items
        bases |= fitter.fit(runner, training_items, fold)
    return _unpatched_metrics(runner, folds, fitter, items) | {ARRAYS: arrays.packed(bases)}


def _unpatched_metrics(runner: Runner, folds: Sequence[int | None], fitter: Fitter, items: Sequence[Aligned]) -> Tables:
    """Saved bases are checked by these few numbers, as training them again would take as long as the job."""
    cells = [cell for target in fitter.interchanges.targets(runner, items[:2]) for cell in target.baselines()]
    return {"baselines": pd.DataFrame({"metric": runner.measure(cells)})}
