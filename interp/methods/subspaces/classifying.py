"""Classifiers on activations, held out by group and beside shuffled labels."""

from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from interp.errors import InputError
from interp.seeds import stream


class OneScale(TransformerMixin, BaseEstimator):
    """Centres activations and scales them as a whole. Scaling each coordinate would turn the probe's direction."""

    def fit(self, x: Float[np.ndarray, "row width"], labels: object = None) -> Self:
        self.mean_, self.scale_ = x.mean(0, dtype=float), float(np.sqrt(x.var(0, dtype=float).mean())) or 1.0
        return self

    def transform(self, x: Float[np.ndarray, "row width"]) -> Float[np.ndarray, "row width"]:
        return (x - self.mean_) / self.scale_


def usual_estimator() -> Any:
    return make_pipeline(OneScale(), LogisticRegression(max_iter=2000))


def stratified_folds(labels: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Groups with the same labels are dealt out evenly, as an uneven split drives accuracy below chance."""
    kinds = pd.Series(labels).groupby(groups).agg(lambda own: repr(sorted(own)))
    if len(kinds) < folds:
        raise InputError(f"{folds} folds need at least {folds} groups, but there are {len(kinds)}.")
    order = sorted(kinds.index, key=lambda group: (kinds[group], stream(seed, "order", group).random()))
    dealt = {group: index % folds for index, group in enumerate(order)}
    return np.array([dealt[group] for group in groups])


def shuffled(labels: np.ndarray, groups: np.ndarray, folds: np.ndarray, seed: int) -> np.ndarray:
    """A group of one label gets that of another such group of its fold, and a mixed group its own in another order."""
    random, found = stream(seed, "labels"), labels.copy()
    members = list(pd.Series(labels).groupby(groups).indices.values())
    for rows in (rows for rows in members if len(set(labels[rows])) > 1):
        found[rows] = random.permutation(labels[rows])
    for fold in np.unique(folds):
        pure = [rows for rows in members if folds[rows[0]] == fold and len(set(labels[rows])) == 1]
        for rows, other in zip(pure, random.permutation(len(pure)), strict=True):
            found[rows] = labels[pure[other][0]]
    return found


def fitted(estimator: Any, x: Float[np.ndarray, "row width"], labels: np.ndarray, seed: int) -> Any:
    own = clone(estimator)
    unseeded = [name for name, value in own.get_params().items() if name.endswith("random_state") and value is None]
    return own.set_params(**dict.fromkeys(unseeded, seed % 2**32)).fit(x, labels)


def held_out_predictions(
    estimator: Any, x: Float[np.ndarray, "row width"], labels: np.ndarray, folds: np.ndarray, seed: int
) -> np.ndarray:
    found = labels.copy()
    for fold in np.unique(folds):
        train = folds != fold
        has_two = len(set(labels[train])) > 1
        found[~train] = (
            fitted(estimator, x[train], labels[train], seed).predict(x[~train]) if has_two else labels[train][0]
        )
    return found


def directions_of(classifier: Any, x: Float[np.ndarray, "row width"]) -> Float[np.ndarray, "rank width"] | None:
    """An orthonormal basis of all that it reads, in the activations' own space, if its decisions are linear."""
    if not hasattr(classifier, "decision_function"):
        return None
    middle, step = x.mean(0, dtype=float), float(x.std()) or 1.0

    def decided(rows: np.ndarray) -> np.ndarray:
        return classifier.decision_function(rows).reshape(len(rows), -1)

    steps = (step * np.eye(min(512, len(middle) - start), len(middle), start) for start in range(0, len(middle), 512))
    weights = (np.concatenate([decided(middle + own) for own in steps]) - (base := decided(middle[None]))) / step
    found = decided(x.astype(float))
    if not np.allclose((x - middle) @ weights + base, found, atol=1e-3 * np.abs(found).max()) or not weights.any():
        return None
    if weights.shape[1] == 1:
        return weights.T / np.linalg.norm(weights)
    # Only the differences between the classes' scores decide.
    _, sizes, directions = np.linalg.svd((weights - weights.mean(1, keepdims=True)).T, full_matrices=False)
    return directions[sizes > 1e-6 * sizes[0]]
