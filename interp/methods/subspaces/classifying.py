"""The classifiers of a linear probe: their folds, their shuffled labels, and the directions that they read."""

from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from interp.errors import InputError
from interp.seeds import stream

Rows = Float[np.ndarray, "row width"]
COORDINATES_AT_ONCE = 512


class OneScale(TransformerMixin, BaseEstimator):
    """Centres activations and scales them as a whole. Scaling each coordinate would turn the probe's direction."""

    def fit(self, activations: Rows, labels: object = None) -> Self:
        self.mean_ = activations.mean(0, dtype=float)
        self.scale_ = float(np.sqrt(activations.var(0, dtype=float).mean())) or 1.0
        return self

    def transform(self, activations: Rows) -> Rows:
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


def fit_copy(classifier: BaseEstimator, activations: Rows, labels: np.ndarray, seed: int) -> BaseEstimator:
    """Fit a copy of the classifier, with `seed` for every random state that the user has not set."""
    copy = clone(classifier)
    unseeded = [name for name, value in copy.get_params().items() if name.endswith("random_state") and value is None]
    return copy.set_params(**dict.fromkeys(unseeded, seed % 2**32)).fit(activations, labels)


def held_out_predictions(
    classifier: BaseEstimator, activations: Rows, labels: np.ndarray, folds: np.ndarray, seed: int
) -> np.ndarray:
    predictions = labels.copy()
    for fold in np.unique(folds):
        train, test = folds != fold, folds == fold
        if len(set(labels[train])) > 1:
            predictions[test] = fit_copy(classifier, activations[train], labels[train], seed).predict(activations[test])
        else:
            predictions[test] = labels[train][0]
    return predictions


def directions_read(classifier: BaseEstimator, activations: Rows) -> Float[np.ndarray, "rank width"] | None:
    """Give an orthonormal basis of what a fitted classifier reads, or None if its decisions are not linear.

    A pipeline may transform the activations first. So the weights are not looked up, but measured, by moving one
    coordinate of the mean activation at a time.
    """
    if not hasattr(classifier, "decision_function"):
        return None

    def scores(rows: Rows) -> Float[np.ndarray, "row label"]:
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
