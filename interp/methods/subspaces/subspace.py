"""Do a few directions of a site carry the difference?"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from interp.arguments import Idle, checked, listed, only_with
from interp.backend.sites import as_at
from interp.edits.alignment import Aligned
from interp.edits.options import At
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, require_choice, require_count, warn
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.holding_out import warn_of_twins
from interp.methods.inputs import PairSource, column_of, pairs_of, prepare
from interp.methods.marking import mark_edit
from interp.methods.patching.grid_stage import patching_chunks
from interp.methods.subspaces.fittings import FITTINGS
from interp.methods.subspaces.interchange import CLEAN_INTO_CORRUPT, Fitter, Interchanges
from interp.methods.subspaces.subspace_result import SubspaceResult
from interp.model import Model
from interp.results import arrays
from interp.results.files import ARRAYS, Tables
from interp.stats.folds import stable_folds

MOST_EPOCHS = 100_000
# For a dry run: about how many steps a loss takes to settle.
USUAL_STEPS = 40


@checked(
    **dict.fromkeys(("epochs", "batch_size", "learning_rate"), only_with("method", "das")),
    label=Idle(lambda call: call["method"] in ("das", "pca"), "the method does not depend on which side is which"),
)
def subspace(
    model: Model,
    pairs: PairSource,
    sites: str | Iterable[str] = "resid_post",
    *,
    at: At | Iterable[At] = "last",
    layers: int | Iterable[int] | None = None,
    method: str = "das",
    rank: int = 1,
    label: str | None = None,
    folds: int = 2,
    epochs: int | None = None,
    batch_size: int = 16,
    learning_rate: float = 5e-3,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> SubspaceResult:
    """Fit a subspace at each site on some groups, and patch it, clean into corrupt, on the others.

    Beside it go the whole site, a random subspace, and the same fitting with the answers replaced by unrelated tokens.

    Args:
        at: one place or several, each with subspaces of its own.
        method: "das" learns the subspace; "mean" is the difference of means, "probe" a logistic regression's
            weights, and "pca" the top components of the differences.
        label: for "mean" and "probe", a column with the clean side's class, where that is not always the same.
        epochs: of "das". By default it goes on until the loss settles.
    """
    runner, items = prepare(model, pairs)
    ats = listed("at", list(map(as_at, listed("at", at))))
    chosen = [replace(site, at=own) for own in ats for site in sites_in_layers(runner, sites, layers)]
    require_choice("method", method, FITTINGS)
    require_count(
        "rank",
        rank,
        most=1 if method in ("mean", "probe") else min(math.prod(runner.network.shape(own)) for own in chosen),
    )
    require_count("folds", folds, least=2)
    require_count("epochs", 1 if epochs is None else epochs, most=MOST_EPOCHS)
    require_count("batch_size", batch_size)
    if "each" in ats or any(site.name == "pattern" for site in chosen):
        raise InputError('A subspace needs a site of fixed size, and places such as at=["subject:last", "last"].')
    if not 0 < learning_rate <= 1:
        raise InputError(f"learning_rate must be above 0 and at most 1, not {learning_rate}.")
    interchanges = Interchanges(chosen, rank, seed)
    interchanges.check(runner, items)
    fold_of = stable_folds((item.pair.group for item in items), folds, seed)
    warn_of_twins(items, fold_of)
    fitting = Fitter(
        interchanges, FITTINGS[method], _of_second_class(items, label, method), epochs, batch_size, learning_rate
    )

    def work(job: Job) -> Tables:
        if not job.finished:
            task = partial(_fit, fitting=fitting, items=items, fold_of=fold_of)
            batches = math.ceil(len(items) / batch_size)
            share = (
                1 / (folds * (epochs * batches if epochs else max(USUAL_STEPS, 2 * batches)) / 2)
                if method == "das"
                else 1
            )
            trial = partial(task, fitting=replace(fitting, epochs=1), items=items[: 2 * batch_size], fold_of=fold_of)
            job.map(
                "fit",
                task,
                [[fold] for fold in (*range(folds), None)],
                (trial, min(share, 1)),
                partial(_baselines, fitting=fitting, items=items),
            )
        job.arrays = arrays.in_memory(job.arrays or {})
        task = partial(interchanges.held_out_effects, bases=job.arrays, fold_of=fold_of)
        return job.map("table", task, patching_chunks(items, lambda item: 4 * len(chosen)))

    arguments = {"sites": chosen, "method": method, "rank": rank, "label": label, "folds": folds, "seed": seed}
    arguments |= {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    cells = 4 * len(items) * len(chosen)
    shown = mark_edit(runner, items[0], CLEAN_INTO_CORRUPT, chosen, "last")
    return run_job(
        SubspaceResult, "subspace", runner, pairs_of(items), arguments, cells, work, job, [ARRAYS], shown=shown
    )


def _of_second_class(items: Sequence[Aligned], label: str | None, method: str) -> frozenset[str]:
    if label is None:
        both = {frozenset((pair.answers, pair.foils)) for pair in pairs_of(items) if pair.foils}
        if method in ("mean", "probe") and len(both) == 1 and len({pair.answers for pair in pairs_of(items)}) == 2:
            warn(
                "Answer and foil change places among the pairs, so their differences cancel. Give label=, such as "
                '"answer".'
            )
        return frozenset()
    values = column_of(pairs_of(items), label)
    if len(classes := sorted(set(values))) > 2:
        raise InputError(
            f'The column "{label}" has {len(classes)} values. It must say which of two classes the clean side is.'
        )
    return frozenset(item.id for item, value in zip(items, values, strict=True) if value != classes[0])


def _baselines(runner: Runner, folds: Sequence[int | None], fitting: Fitter, items: Sequence[Aligned]) -> Tables:
    """A folder is checked by these, as training again would take as long as the job."""
    cells = [cell for target in fitting.interchanges.targets(runner, items[:2]) for cell in target.baselines()]
    return {"baselines": pd.DataFrame({"metric": runner.measure(cells)})}


def _fit(
    runner: Runner, folds: Sequence[int | None], fitting: Fitter, items: Sequence[Aligned], fold_of: Mapping[str, int]
) -> Tables:
    found: dict[str, np.ndarray] = {}
    for fold in folds:
        train = [item for item in items if fold_of[item.pair.group] != fold]
        found |= fitting.fit(runner, train or items, fold)
    return _baselines(runner, folds, fitting, items) | {ARRAYS: arrays.packed(found)}
