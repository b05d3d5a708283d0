"""The intervals of some summaries, straight from `interp.stats` and without the cost of tables.

Each function takes the columns of one replicate, as arrays, and gives the intervals in each row of its summary.
The test of coverage holds them equal to the real summary.
"""

import numpy as np
import pandas as pd
from scipy import special

from interp.methods.senses import geometry
from interp.stats import intervals
from interp.stats.statistics import accuracy, auc, even_folds, pearson, spearman, with_interval


def _named(name, ends):
    return {f"{name}_low": float(ends[-2]), f"{name}_high": float(ends[-1])}


def _group_numbers(columns):
    return columns["group"].astype(int)


def _group_means(values, groups):
    return np.bincount(groups, values) / np.bincount(groups)


def localize(columns):
    groups = _group_numbers(columns)
    folds = _group_means(columns["fold"], groups).astype(int)
    weights = len(folds) / 2 / np.bincount(folds)[folds]
    values = {name: _group_means(columns[name], groups) for name in ("effect", "random_effect")}
    values["over_random"] = values["effect"] - values["random_effect"]
    row = {}
    for name, means in values.items():
        row |= _named(name, intervals.of_mean(means, weights))
    return [row]


def contrast(columns):
    """Two sources on one target are paired. One source on two targets gets Welch's interval."""
    groups = _group_numbers(columns)

    def effects(source, target):
        rows = (columns["found_on"] == source) & (columns["tried_on"] == target)
        return _group_means(columns["effect"][rows], groups[rows])

    first, second = effects("a", "c"), effects("a", "d")
    variances = np.array([first.var(ddof=1), second.var(ddof=1)]) / len(first)
    freedom = (len(first) - 1) * variances.sum() ** 2 / np.square(variances).sum()
    margin = special.stdtrit(freedom, 0.975) * np.sqrt(variances.sum())
    welch = first.mean() - second.mean() + np.array([-margin, margin])
    return [_named("difference", intervals.of_mean(first - effects("b", "c"))), _named("difference", welch)]


def against_people(columns, value):
    groups = _group_numbers(columns)
    row = _named(value, intervals.of_mean(_group_means(columns[value], groups)))
    for statistic, judgement in ((spearman, "human"), (pearson, "human"), (auc, "same")):
        ends = with_interval(statistic, columns[value], columns[judgement], pd.Series(groups))
        row |= _named(statistic.__name__, ends)
    return [row]


def agreement(columns):
    values, groups = columns["value"], pd.Series(_group_numbers(columns))
    margin = intervals.jackknife_margin(lambda kept: values[kept].mean(), groups)
    mean = _named("mean", (values.mean() - margin, values.mean() + margin))
    return [mean | _named("spearman", with_interval(spearman, values, columns["human"], groups))]


def held_out(columns):
    """For each fold, the setting and the threshold are chosen on the other folds."""
    human, same, vectors = columns["human"], columns["same"], np.stack(columns["vectors"])
    fold_of = even_folds(columns["group"], 5, 0)
    folds = np.array([fold_of[group] for group in columns["group"]])
    for_ratings, for_labels, calls = np.zeros((3, len(folds)))
    for fold in range(5):
        test, train = folds == fold, folds != fold
        cosines = _cosines_of_every_setting(vectors, train)
        for_ratings[test] = _best(spearman, cosines, human, train)[test]
        chosen = _best(auc, cosines, same, train)
        for_labels[test] = chosen[test]
        calls[test] = chosen[test] > _best_threshold(chosen[train], same[train])
    groups, row = pd.Series(_group_numbers(columns)), {}
    for statistic, values, judged in ((spearman, for_ratings, human), (auc, for_labels, same), (accuracy, calls, same)):
        row |= _named(statistic.__name__, with_interval(statistic, values, judged, groups, folds))
    return [row]


def _cosines_of_every_setting(vectors, train):
    """Give a row of cosines for each correction and read-out. The corrections are fitted on the pairs `train`."""
    by_readout = np.concatenate(vectors).transpose(1, 0, 2)
    fitted = train.repeat(2)
    corrected = np.array(
        [geometry.corrected(raw, name, raw[fitted]) for name in geometry.CORRECTIONS for raw in by_readout], float
    )
    units = corrected / np.linalg.norm(corrected, axis=-1, keepdims=True)
    return (units[:, ::2] * units[:, 1::2]).sum(-1)


def _best(statistic, cosines, judgements, train):
    return cosines[np.nan_to_num(statistic(cosines[:, train], judgements[train]), nan=-1).argmax()]


def _best_threshold(values, labels):
    edges = np.r_[-np.inf, np.sort(values), np.inf]
    cuts = (edges[:-1] + edges[1:]) / 2
    return cuts[((values > cuts[:, None]) == labels).sum(1).argmax()]
