"""Results whose findings pick the best of several rows, drawn at random. A `size` of 0 is pure noise.

What is fitted or chosen on the other folds is really fitted or chosen here, since that is what ties the folds together.
"""

import json

import numpy as np
import pandas as pd

from interp.methods.subspaces import classifying
from tests.stats.simulated_summaries import result

LAYERS, WIDTH = 6, 12
RECORD = {"id": "0", "clean": "a", "corrupt": "b", "answer": "c", "foil": "d"}
ITEMS = {"items": pd.DataFrame({"id": ["0"], "record": [json.dumps(RECORD)]})}
PATCH = {"replace_with": "pair", "at": "last", "sites": ["resid_post"], "metric": None}


def by_layer(name, values, **columns):
    """A long table of `values`, which have a row for each group and a column for each layer."""
    group, layer = np.indices(values.shape).reshape(2, -1)
    labels = {"id": group.astype(str), "site": "resid_post", "layer": layer, "fold": group % 2}
    return pd.DataFrame(labels | {name: values.ravel(), **columns, "group": labels["id"]})


def in_one_layer(random, groups, size, layers=LAYERS):
    return random.normal(size=(groups, layers)) + size * (np.arange(layers) == 2)


def compare(random, groups, size=0.0):
    difference = in_one_layer(random, groups, size)
    table = by_layer("difference", difference, first=0.0, second=difference.ravel(), measure="effect")
    source = {"probe": "sweep", "model": "a", "arguments": PATCH}
    facts = {"sources": {"first": source, "second": source | {"model": "b"}}}
    compared = result("compare", table, ITEMS, facts, keys=["site", "layer"])
    compared.meta["arguments"]["probe"] = "sweep"
    return compared


def run_probe(random, groups, size=0.0):
    table = by_layer("x", in_one_layer(random, groups, size))
    return result("run_probe", table, function="mine:0", values=["x"], by=["layer"])


def run_probe_of_shares(random, groups, size=0.0):
    table = by_layer("x", 1.0 * (in_one_layer(random, groups, 2 * size) > 0))
    return result("run_probe", table, function="mine:0", values=["x"], by=["layer"])


def subspace(random, groups, size=0.0, method="das"):
    """On a linear model, patching a direction gives the product of its parts of the difference and the gradient."""
    effects, folds = np.zeros((groups, LAYERS)), np.arange(groups) % 2
    for layer in range(LAYERS):
        gradient = random.normal(size=WIDTH)
        differences = random.normal(size=(groups, WIDTH)) + size * (layer == 2) * gradient
        for fold in (0, 1):
            direction = differences[folds != fold].mean(0)
            if method == "das":
                # This direction has the largest effect on the training items.
                direction = direction / np.linalg.norm(direction) + gradient / np.linalg.norm(gradient)
            direction /= np.linalg.norm(direction)
            effects[folds == fold, layer] = differences[folds == fold] @ direction * (gradient @ direction)
    controls = dict.fromkeys(("whole_effect", "random_effect", "control_effect"), 0.0)
    table = by_layer("effect", effects, at="last", flipped=np.nan, **controls)
    return result("subspace", table, ITEMS, method=method, rank=1)


def subspace_of_means(random, groups, size=0.0):
    return subspace(random, groups, size, method="mean")


def _held_out(random, groups, size, ks):
    effects, folds, rows = in_one_layer(random, groups, size, layers=12), np.arange(groups) % 2, []
    for group, fold in enumerate(folds):
        order = np.argsort(-effects[folds != fold].mean(0))
        for k in ks:
            controls = [effects[group, random.choice(order[k:], k, replace=False)].sum() for _ in range(4)]
            sites = [f"resid_post.{layer}" for layer in order[:k]]
            rows.append((str(group), str(group), fold, k, sites, effects[group, order[:k]].sum(), np.mean(controls)))
    table = pd.DataFrame(rows, columns=["id", "group", "fold", "k", "sites", "effect", "random_effect"])
    return table.assign(site="resid_post", direction="necessity")


def localize(random, groups, size=0.0):
    return result("localize", _held_out(random, groups, size, ks=(1, 3)), ITEMS, **PATCH)


def transfer(random, groups, size=0.0):
    tables = [_held_out(random, groups, size, ks=(1,)).assign(found_on="a", tried_on=name) for name in "bc"]
    return result("transfer", pd.concat(tables, ignore_index=True), ITEMS, **PATCH)


def linear_probe(random, groups, size=0.0, paired=False):
    """Neighbouring layers are alike, and so are the two sides of a pair."""
    owners = np.tile(np.arange(groups), 2 if paired else 1)
    labels = np.repeat([0, 1], groups) if paired else random.permutation(groups) % 2
    shared = random.normal(size=(len(labels), WIDTH)) + random.normal(size=(groups, WIDTH))[owners] * 2 * paired
    folds, tables = classifying.stratified_folds(labels, owners.astype(str), 5, 0), []
    for layer in range(4):
        activations = shared + random.normal(size=shared.shape) + 2 * size * (layer == 2) * labels[:, None]
        predicted = classifying.held_out_predictions(classifying.default_classifier(), activations, labels, folds, 0)
        columns = {"id": owners.astype(str), "group": owners.astype(str), "label": labels.astype(str)}
        tables.append(pd.DataFrame(columns).assign(layer=layer, correct=1.0 * (predicted == labels)))
    table = pd.concat(tables, ignore_index=True).assign(site="resid_post", control_correct=0.5)
    return result("linear_probe", table, label="label", at="last")


def linear_probe_of_pairs(random, groups, size=0.0):
    return linear_probe(random, groups, size, paired=True)
