"""Results whose findings pick the best of several rows, drawn at random. A `size` of 0 is pure noise.

What is fitted or chosen on the other folds is really fitted or chosen here, since that is what ties the folds together.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

from interp import Result
from interp.methods.subspaces.linear_probe import stratified_folds
from interp.stats.picking import TRAINED_ON_OTHER_FOLDS, largest_column
from interp.stats.statistics import sign_flip_p_of_picked
from tests.stats.simulated_summaries import meta_of, result

GROUPS, LAYERS, WIDTH = 32, 6, 12
# Padded, so that the groups' names sort as their numbers do.
NAMES = np.array([f"{group:02}" for group in range(GROUPS)])
FOLDS = np.arange(GROUPS) % 2
RECORD = {"id": "0", "clean": "a", "corrupt": "b", "answer": "c", "foil": "d"}
ITEMS = {"items": pd.DataFrame({"id": ["0"], "record": [json.dumps(RECORD)]})}
PATCH = {"replace_with": "pair", "at": "last", "sites": ["resid_post"], "metric": None}


@dataclass
class Experiment:
    # A row for each group, and a column for each row of the summary.
    values: np.ndarray
    # The p that the finding should rest on, worked out from the values alone.
    p: float
    # A result takes many times as long as its p, so it is made only when it is asked for.
    make_result: Callable[[], Result]


def by_layer(name, values, **columns):
    """Make a long table of `values`, which have a row for each group and a column for each layer."""
    group, layer = np.indices(values.shape).reshape(2, -1)
    labels = {"id": NAMES[group], "site": "resid_post", "layer": layer, "fold": FOLDS[group]}
    return pd.DataFrame(labels | {name: values.ravel(), **columns, "group": labels["id"]})


def in_one_layer(random, size, layers=LAYERS):
    values = random.normal(size=(GROUPS, layers))
    values[:, 2] += size
    return values


def compare(random, size=0.0):
    difference = in_one_layer(random, size)

    def make_result():
        table = by_layer("difference", difference, first=0.0, second=difference.ravel(), measure="effect")
        sources = {name: meta_of("sweep", {"model": name}, **PATCH) for name in ("first", "second")}
        facts = {"sources": sources}
        compared = result("compare", table, ITEMS, facts, keys=["site", "layer"])
        compared.meta["arguments"]["probe"] = "sweep"
        return compared

    return Experiment(difference, largest_column(difference).p, make_result)


def _result_of_run_probe(values):
    return result("run_probe", by_layer("x", values), function="mine:0", values=["x"], by=["layer"])


def run_probe(random, size=0.0):
    values = in_one_layer(random, size)
    return Experiment(values, largest_column(values).p, partial(_result_of_run_probe, values))


def run_probe_of_shares(random, size=0.0):
    values = (in_one_layer(random, 2 * size) > 0).astype(float)
    p = largest_column(values - values.mean(1, keepdims=True), sign=1).p
    return Experiment(values, p, partial(_result_of_run_probe, values))


def subspace(random, size=0.0, method="das"):
    """On a linear model, patching a direction gives the product of its parts of the difference and the gradient."""
    effects = np.zeros((GROUPS, LAYERS))
    for layer in range(LAYERS):
        gradient, differences = random.normal(size=WIDTH), random.normal(size=(GROUPS, WIDTH))
        if layer == 2:
            differences += size * gradient
        for test in (FOLDS == 0, FOLDS == 1):
            direction = differences[~test].mean(0)
            if method == "das":
                # This direction has the largest effect on the training items.
                direction = direction / np.linalg.norm(direction) + gradient / np.linalg.norm(gradient)
            direction /= np.linalg.norm(direction)
            effects[test, layer] = differences[test] @ direction * (gradient @ direction)

    def make_result():
        controls = dict.fromkeys(("whole_effect", "random_effect", "control_effect"), 0.0)
        table = by_layer("effect", effects, at="last", flipped=np.nan, **controls)
        return result("subspace", table, ITEMS, method=method, rank=1)

    inflation = TRAINED_ON_OTHER_FOLDS if method == "das" else 1
    return Experiment(effects, largest_column(effects, 1, inflation).p, make_result)


def subspace_of_means(random, size=0.0):
    return subspace(random, size, method="mean")


def _top_layers_held_out(random, size, k_values, **columns):
    """Give the rows of a table of `localize`: each group at the layers that were best on the other fold."""
    effects, rows = in_one_layer(random, size, layers=12), []
    orders = [np.argsort(-effects[fold != FOLDS].mean(0)) for fold in (0, 1)]
    for name, fold, by_layer in zip(NAMES, FOLDS, effects, strict=True):
        for k in k_values:
            top, rest = np.split(orders[fold], [k])
            control = np.mean([by_layer[random.choice(rest, k, replace=False)].sum() for _ in range(4)])
            labels = {"id": name, "group": name, "fold": fold, "k": k, "site": "resid_post", "direction": "necessity"}
            sites = [f"resid_post.{layer}" for layer in top]
            rows.append(labels | columns | {"sites": sites, "effect": by_layer[top].sum(), "random_effect": control})
    return rows


def _over_random(rows):
    return np.array([row["effect"] - row["random_effect"] for row in rows])


def _best_setting(probe, rows, over_random):
    """The better fold counts if both agree on the sign, and else the worse."""
    picked = over_random.mean(0).argmax()
    folds = [over_random[fold == FOLDS] for fold in (0, 1)]
    by_fold = [min(2 * sign_flip_p_of_picked(values, picked), 1) for values in folds]
    p = min(by_fold) if all(values[:, picked].mean() > 0 for values in folds) else max(by_fold)
    return Experiment(over_random, p, lambda: result(probe, pd.DataFrame(rows), ITEMS, **PATCH))


def localize(random, size=0.0):
    rows = _top_layers_held_out(random, size, [1, 3])
    return _best_setting("localize", rows, _over_random(rows).reshape(GROUPS, 2))


def transfer(random, size=0.0):
    rows = [row for name in "bc" for row in _top_layers_held_out(random, size, [1], found_on="a", tried_on=name)]
    return _best_setting("transfer", rows, _over_random(rows).reshape(2, GROUPS).T)


def held_out_predictions(activations, labels, folds):
    """Fit the usual classifier for each layer and fold by Newton's method, far faster than scikit-learn starts up."""
    predicted = np.zeros(activations.shape[:2], int)
    penalty = np.diag([1.0] * WIDTH + [0.0])
    for fold in np.unique(folds):
        train = folds != fold
        centred = activations - activations[:, train].mean(1, keepdims=True)
        scaled = centred / centred[:, train].std((1, 2), keepdims=True)
        features = np.dstack([scaled, np.ones(predicted.shape)])
        known, weights = features[:, train], np.zeros((len(features), WIDTH + 1, 1))
        for _ in range(6):
            chance = expit(known @ weights)
            gradient = known.mT @ (chance - labels[train, None]) + penalty @ weights
            weights -= np.linalg.solve(known.mT @ (known * chance * (1 - chance)) + penalty, gradient)
        predicted[:, ~train] = (features[:, ~train] @ weights)[..., 0] > 0
    return predicted


def labelled_activations(random, size=0.0, paired=False):
    """Give activations, and each row's label, group and fold. Neighbouring layers are alike, as are a pair's sides."""
    groups = np.tile(np.arange(GROUPS), 2 if paired else 1)
    labels = np.repeat([0, 1], GROUPS) if paired else random.permutation(GROUPS) % 2
    common, by_group = random.normal(size=(len(labels), WIDTH)), random.normal(size=(GROUPS, WIDTH))
    if paired:
        common += 2 * by_group[groups]
    activations = common + random.normal(size=(4, *common.shape))
    activations[2] += 2 * size * labels[:, None]
    return activations, labels, groups, stratified_folds(labels, groups.astype(str), 5, 0)


def linear_probe(random, size=0.0, paired=False):
    activations, labels, groups, folds = labelled_activations(random, size, paired)
    correct = (held_out_predictions(activations, labels, folds) == labels).astype(float)
    accuracies = correct.reshape(4, -1, GROUPS).mean(1).T

    def make_result():
        rows = pd.DataFrame({"id": NAMES[groups], "group": NAMES[groups], "label": labels.astype(str)})
        table = pd.concat([rows.assign(layer=layer, correct=correct[layer]) for layer in range(4)], ignore_index=True)
        return result("linear_probe", table.assign(site="resid_post", control_correct=0.5), label="label", at="last")

    return Experiment(accuracies, largest_column(accuracies - 0.5, 1, TRAINED_ON_OTHER_FOLDS).p, make_result)


def linear_probe_of_pairs(random, size=0.0):
    return linear_probe(random, size, paired=True)
