"""The job of `linear_probe`: collect the activations, then fit and test a classifier at each site."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, TransformerMixin, clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned, require_both_sides
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages
from interp.methods.inputs import as_items, column_of, warn_of_twins, with_columns
from interp.methods.marking import mark_read
from interp.methods.reading.jobs import ActivationReader
from interp.methods.subspaces.options import LinearProbe
from interp.model import runner_of
from interp.results.base import Result
from interp.results.files import ARRAYS, Tables
from interp.seeds import stream
from interp.stimuli.pairs import SIDES

USUAL_FOLDS = 5
Samples = Float[np.ndarray, "row width"]
COORDINATES_AT_ONCE = 512


class LinearProbeJob(Job):
    """The classifiers get a row for each item's clean side. Without a label, the corrupt sides' rows follow."""

    other_tables = ("norms", ARRAYS)

    def __init__(self, options: LinearProbe) -> None:
        runner, self.pairs = runner_of(options.model), as_items(options.items)
        super().__init__(runner, self.pairs)
        self.seed = options.seed
        self.classifier = default_classifier() if options.estimator is None else options.estimator
        is_estimator = hasattr(self.classifier, "__sklearn_tags__") and not isinstance(self.classifier, type)
        if not is_estimator or not is_classifier(self.classifier):
            raise InputError("estimator must be a classifier of scikit-learn, such as RidgeClassifier().")
        if options.label is None:
            require_both_sides(self.pairs, "a probe without label=")
            sides, labels = list(SIDES), [side for side in SIDES for _ in self.pairs]
        else:
            sides, labels = ["clean"], column_of(self.pairs, options.label)
        self.sites, self.at = sites_in_layers(runner, options.sites, options.layers), as_at(options.at)
        self.readers = [ActivationReader(self.sites, self.at, side, pooled=True) for side in sides]
        # Each reader checks the positions on its own side. The items that they give are the same.
        for reader in self.readers:
            self.items = reader.tokenise(runner, self.pairs)
        self.labels = np.array(labels, dtype=object)
        self.groups = np.array([pair.group for _ in sides for pair in self.pairs], dtype=object)
        fold_count = options.folds or min(USUAL_FOLDS, max(len(set(self.groups)), 2))
        self.folds = stratified_folds(self.labels, self.groups, fold_count, self.seed)
        _require_learnable(self.labels, self.folds, options.label)
        warn_of_twins(self.items, dict(zip(self.groups, self.folds, strict=True)))
        self.cells = len(self.labels) * len(self.sites)
        estimator = " ".join(repr(self.classifier).split())
        self.arguments = {"sites": self.sites, "at": self.at, "folds": fold_count, "estimator": estimator}
        first = self.items[0]
        self.marked_item = mark_read(runner, first, {reader.side: reader.positions(first) for reader in self.readers})

    def _stage_by_side(self) -> Iterator[Stage]:
        for number, reader in enumerate(self.readers):
            task, chunks = partial(_read_vectors, reader=reader), reader.chunks(self.runner, self.items)
            yield Stage(f"vectors-{number}", task, chunks, trial_share=1 / len(self.readers))

    def stages(self) -> Stages:
        vectors, norms = [], []
        for stage in self._stage_by_side():
            norms.append((yield stage)["norms"])
            vectors.append(self.arrays or {})
        shuffled = shuffle_labels(self.labels, self.groups, self.folds, self.seed)
        tables, bases = [], {}
        for site in self.sites:
            activations = np.concatenate([of_side[str(site)] for of_side in vectors]).reshape(len(self.labels), -1)
            tables.append(self._test_site(site, activations, shuffled))
            basis = directions_read(fit_copy(self.classifier, activations, self.labels, self.seed), activations)
            if basis is not None:
                bases[str(site)] = basis.astype(np.float32)
        self.arrays = bases
        table = pd.concat(tables).sort_values("index", kind="stable", ignore_index=True)
        return {"table": with_columns(table, self.pairs), "norms": pd.concat(norms, ignore_index=True)}

    def _test_site(self, site: Site, activations: Samples, shuffled: np.ndarray) -> pd.DataFrame:
        predict = partial(held_out_predictions, self.classifier, activations, folds=self.folds, seed=self.seed)
        predicted = predict(self.labels)
        columns = {
            "index": np.tile(range(len(self.pairs)), len(self.readers)),
            "site": site.name,
            "layer": site.layer,
            "fold": self.folds,
            "label": pd.array(self.labels, dtype="str"),
            "predicted": pd.array(predicted, dtype="str"),
            "correct": (predicted == self.labels).astype(float),
            "control_correct": (predict(shuffled) == shuffled).astype(float),
        }
        return pd.DataFrame(columns)

    def stages_to_recheck(self, finished: Result) -> Iterator[Stage]:
        return self._stage_by_side()


def _require_learnable(labels: np.ndarray, folds: np.ndarray, label: str | None) -> None:
    classes = sorted(set(labels))
    if len(classes) < 2:
        raise InputError(f'The column "{label}" has only the value "{classes[0]}", so there is nothing to tell apart.')
    for name in classes:
        if len(set(folds[labels == name])) < 2:
            raise InputError(
                f'The label "{name}" is in one fold only, so no probe that is tested on it has seen it. '
                "Give each label at least two groups."
            )


def _read_vectors(runner: Runner, items: Sequence[Aligned], reader: ActivationReader) -> Tables:
    """Give the vectors, and their norms, by which a saved folder is checked."""
    tables = reader.tables(runner, items)
    tables["norms"].insert(1, "side", reader.side)
    return {name: tables[name] for name in ("norms", ARRAYS)}


class OneScale(TransformerMixin, BaseEstimator):
    """Centres activations and scales them as a whole. Scaling each coordinate would turn the probe's direction."""

    def fit(self, activations: Samples, labels: object = None) -> Self:
        self.mean_ = activations.mean(0, dtype=float)
        self.scale_ = float(np.sqrt(activations.var(0, dtype=float).mean())) or 1.0
        return self

    def transform(self, activations: Samples) -> Samples:
        return (activations - self.mean_) / self.scale_


def default_classifier() -> BaseEstimator:
    return make_pipeline(OneScale(), LogisticRegression(max_iter=2000))


def stratified_folds(labels: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Give each row its group's fold.

    Groups with the same labels are spread evenly over the folds, as an uneven split drives accuracy below chance.
    """
    strata = pd.Series(labels).groupby(groups).agg(lambda group_labels: repr(sorted(group_labels)))
    if len(strata) < folds:
        raise InputError(f"{folds} folds need at least {folds} groups, but there are {len(strata)}.")
    order = sorted(strata.index, key=lambda group: (strata[group], stream(seed, "order", group).random()))
    fold_of = {group: index % folds for index, group in enumerate(order)}
    return np.array([fold_of[group] for group in groups])


def shuffle_labels(labels: np.ndarray, groups: np.ndarray, folds: np.ndarray, seed: int) -> np.ndarray:
    """Shuffle the labels within each group that has several, and among a fold's groups that have only one."""
    random, shuffled = stream(seed, "labels"), labels.copy()
    pure_groups = []
    for rows in pd.Series(labels).groupby(groups).indices.values():
        if len(set(labels[rows])) > 1:
            shuffled[rows] = random.permutation(labels[rows])
        else:
            pure_groups.append(rows)
    for fold in np.unique(folds):
        in_fold = [rows for rows in pure_groups if folds[rows[0]] == fold]
        for rows, donor in zip(in_fold, random.permutation(len(in_fold)), strict=True):
            shuffled[rows] = labels[in_fold[donor][0]]
    return shuffled


def fit_copy(classifier: BaseEstimator, activations: Samples, labels: np.ndarray, seed: int) -> BaseEstimator:
    """Fit a copy of the classifier, with `seed` for every random state that the user has not set."""
    copy = clone(classifier)
    unseeded = [name for name, value in copy.get_params().items() if name.endswith("random_state") and value is None]
    return copy.set_params(**dict.fromkeys(unseeded, seed % 2**32)).fit(activations, labels)


def held_out_predictions(
    classifier: BaseEstimator, activations: Samples, labels: np.ndarray, folds: np.ndarray, seed: int
) -> np.ndarray:
    predictions = labels.copy()
    for fold in np.unique(folds):
        train, test = folds != fold, folds == fold
        if len(set(labels[train])) > 1:
            predictions[test] = fit_copy(classifier, activations[train], labels[train], seed).predict(activations[test])
        else:
            predictions[test] = labels[train][0]
    return predictions


def directions_read(classifier: BaseEstimator, activations: Samples) -> Float[np.ndarray, "rank width"] | None:
    """Give an orthonormal basis of what a fitted classifier reads, or None if its decisions are not linear.

    A pipeline may transform the activations first. So the weights are not looked up, but measured, by moving one
    coordinate of the mean activation at a time.
    """
    if not hasattr(classifier, "decision_function"):
        return None

    def scores(rows: Samples) -> Float[np.ndarray, "row label"]:
        return classifier.decision_function(rows).reshape(len(rows), -1)

    mean, step, width = activations.mean(0, dtype=float), float(activations.std()) or 1.0, activations.shape[1]
    at_mean = scores(mean[None])
    moved = [
        scores(mean + step * np.eye(min(COORDINATES_AT_ONCE, width - start), width, start))
        for start in range(0, width, COORDINATES_AT_ONCE)
    ]
    weights = (np.concatenate(moved) - at_mean) / step
    actual = scores(activations.astype(float))
    is_linear = np.allclose((activations - mean) @ weights + at_mean, actual, atol=1e-3 * np.abs(actual).max())
    if not is_linear or not weights.any():
        return None
    if weights.shape[1] == 1:
        return weights.T / np.linalg.norm(weights)
    # Only the differences between the labels' scores decide.
    _, sizes, directions = np.linalg.svd((weights - weights.mean(1, keepdims=True)).T, full_matrices=False)
    return directions[sizes > 1e-6 * sizes[0]]
