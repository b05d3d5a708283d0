"""Can a label be read off the activations?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from interp.arguments import checked
from interp.backend.sites import as_at
from interp.edits.alignment import Aligned, require_both_sides
from interp.edits.options import At
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, require_count
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.holding_out import warn_of_twins
from interp.methods.inputs import PairSource, as_items, column_of, with_columns
from interp.methods.marking import mark_read
from interp.methods.reading.activations import ActivationReader
from interp.methods.subspaces import classifying
from interp.methods.subspaces.linear_probe_result import ProbeResult
from interp.model import Model, runner_of
from interp.results.files import ARRAYS, Tables
from interp.stimuli.pairs import SIDES

USUAL_FOLDS = 5


@checked()
def linear_probe(
    model: Model,
    items: PairSource,
    sites: str | Iterable[str] = "resid_post",
    *,
    label: str | None = None,
    at: At = "last",
    layers: int | Iterable[int] | None = None,
    estimator: Any = None,
    folds: int | None = None,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> ProbeResult:
    """Fit a classifier at each site on some groups, and test it on the others, beside one on shuffled labels.

    Args:
        label: the column to predict, from the clean side. Without one, the probe tells clean from corrupt.
        at: the tokens to read. Of several, the mean is taken.
        estimator: a classifier of scikit-learn. By default a logistic regression, on activations scaled as a whole.
        folds: by default 5, or as many as there are groups.
    """
    runner, pairs = runner_of(model, masked=True), as_items(items)
    estimator = classifying.default_classifier() if estimator is None else estimator
    if isinstance(estimator, type) or not hasattr(estimator, "__sklearn_tags__") or not is_classifier(estimator):
        raise InputError("estimator must be a classifier of scikit-learn, such as RidgeClassifier().")
    if label is None:
        require_both_sides(pairs, "a probe without label=")
    sides = SIDES if label is None else SIDES[:1]
    readings = [
        ActivationReader(sites_in_layers(runner, sites, layers), as_at(at), side, pooled=True) for side in sides
    ]
    read, *_ = (reading.tokenise(runner, pairs) for reading in readings)
    labels = np.array(np.repeat(sides, len(pairs)).tolist() if label is None else column_of(pairs, label), dtype=object)
    groups = np.array([pair.group for pair in pairs] * len(sides), dtype=object)
    count = min(USUAL_FOLDS, max(len(set(groups)), 2)) if folds is None else folds
    require_count("folds", count, least=2)
    fold_of = classifying.stratified_folds(labels, groups, count, seed)
    _require_learnable(labels, fold_of, label)
    warn_of_twins(read, dict(zip(groups, fold_of, strict=True)))

    def work(job: Job) -> Tables:
        vectors, norms = [], []
        for number, reading in enumerate(readings):
            task = partial(_vectors, reading=reading)
            norms.append(
                job.map(f"vectors-{number}", task, reading.chunks(runner, read), (task, 1 / len(sides)))["norms"]
            )
            vectors.append(job.arrays or {})
        if job.finished:
            return job.finished
        control, frames, job.arrays = classifying.shuffle_labels(labels, groups, fold_of, seed), [], (bases := {})
        for site in readings[0].sites:
            x = np.concatenate([own[str(site)] for own in vectors]).reshape(len(labels), -1)
            predicted, guessed = (
                classifying.held_out_predictions(estimator, x, own, fold_of, seed) for own in (labels, control)
            )
            frame = {
                "index": np.tile(range(len(pairs)), len(sides)),
                "site": site.name,
                "layer": site.layer,
                "fold": fold_of,
            }
            frame |= {"label": labels, "predicted": predicted}
            frames.append(
                pd.DataFrame(frame).assign(
                    correct=1.0 * (predicted == labels), control_correct=1.0 * (guessed == control)
                )
            )
            if (basis := classifying.directions_read(classifying.fit_copy(estimator, x, labels, seed), x)) is not None:
                bases[str(site)] = basis.astype(np.float32)
        table = (
            pd.concat(frames)
            .astype({"label": "str", "predicted": "str"})
            .sort_values("index", kind="stable", ignore_index=True)
        )
        return {"table": with_columns(table, pairs), "norms": pd.concat(norms, ignore_index=True)}

    chosen = readings[0].sites
    arguments = {"sites": chosen, "at": readings[0].at, "label": label, "folds": count, "seed": seed}
    arguments["estimator"] = " ".join(repr(estimator).split())
    shown = mark_read(runner, read[0], {reading.side: reading.positions(read[0]) for reading in readings})
    return run_job(
        ProbeResult,
        "linear_probe",
        runner,
        pairs,
        arguments,
        len(labels) * len(chosen),
        work,
        job,
        ["norms", ARRAYS],
        shown=shown,
    )


def _require_learnable(labels: np.ndarray, folds: np.ndarray, label: str | None) -> None:
    if len(classes := sorted(set(labels))) < 2:
        raise InputError(f'The column "{label}" has only the value "{classes[0]}", so there is nothing to tell apart.')
    if lone := [name for name in classes if len(set(folds[labels == name])) < 2]:
        raise InputError(
            f'The label "{lone[0]}" is in one fold only, so no probe that is tested on it has seen it. '
            "Give each label at least two groups."
        )


def _vectors(runner: Runner, items: Sequence[Aligned], reading: ActivationReader) -> Tables:
    tables = reading.tables(runner, items)
    tables["norms"].insert(1, "side", reading.side)
    return {name: tables[name] for name in ("norms", ARRAYS)}
