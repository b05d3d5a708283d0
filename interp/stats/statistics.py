"""Means, correlations, tests and folds. The unit is always the group, since its rows are not independent."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float

from interp.errors import InputError
from interp.seeds import stream
from interp.stats import intervals

FLIPS = 20_000
# Up to so many differences, scipy's Wilcoxon test tries every choice of signs, which with ties takes it a second.
MOST_ENUMERATED = 13

Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]


def group_means(table: pd.DataFrame, keys: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    by = list(dict.fromkeys([*keys, "group"]))
    return table.groupby(by, dropna=False, sort=False)[list(values)].mean().reset_index()


def columns_of_means(values: Sequence[str]) -> list[str]:
    """List the columns that a summary of these values may have, besides its keys."""
    return ["n", *(f"{value}{ending}" for value in values for ending in ("", "_low", "_high", "_n"))]


def require_distinct(columns: Sequence[str]) -> None:
    """Refuse a summary in which one column would overwrite another of the same name."""
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(
            f'A summary has a column "{repeated[0]}" of its own, so it cannot also show yours. Rename that column.'
        )


def means(
    table: pd.DataFrame, keys: Sequence[str], values: Sequence[str], shares: Collection[str] = ()
) -> pd.DataFrame:
    """Give each value's mean over the groups, with its interval, in a row for each combination of `keys`.

    `n` counts the groups that have a value. Where one value `x` is a mean of fewer, the column `x_n` counts those.
    The values named in `shares` lie between 0 and 1, and get the interval of a share.
    """
    require_distinct([*keys, *columns_of_means(values)])
    groups = group_means(table, keys, values)
    cells = groups.groupby(list(keys) or np.zeros(len(groups)), dropna=False, sort=False)[list(values)]
    counts, averages, errors = cells.count(), cells.mean(), cells.sem()
    # The columns are arrays until the end, since pandas takes longer to align a small column than to compute it.
    columns = {"n": counts.to_numpy(int).max(axis=1)}
    for value in values:
        mean, count = averages[value].values, counts[value].to_numpy(int)
        if value in shares:
            low, high = intervals.of_share(np.where(count > 1, mean, np.nan), count)
        else:
            margin = errors[value].values * intervals.student(count)
            low, high = mean - margin, mean + margin
        columns |= {value: mean, f"{value}_low": low, f"{value}_high": high}
    return with_counts(pd.DataFrame(columns, counts.index), counts).reset_index(drop=not keys)


def with_counts(summary: pd.DataFrame, counts: pd.DataFrame) -> pd.DataFrame:
    """Add the column `x_n` for each value `x` that is somewhere a mean of fewer groups than `n`."""
    sizes = counts.to_numpy(int)
    has_fewer = ((sizes > 0) & (sizes < summary["n"].to_numpy()[:, None])).any(axis=0)
    return summary.assign(**{f"{name}_n": counts[name] for name in counts.columns[has_fewer]})


def sign_flip_p(differences: Float[np.ndarray, " group"], seed: int = 0) -> float:
    """Give a one-sided p: how often random signs give a mean as high as this one."""
    differences = differences[~np.isnan(differences)]
    if not len(differences):
        return np.nan
    # Flipping leaves the mean as high exactly when what was flipped sums to zero or less.
    return _share_of_flips(differences, 0, seed)


def sign_flip_p_of_picked(differences: Float[np.ndarray, "group setting"], picked: int, seed: int = 0) -> float:
    """Do the same for one of several settings: how often random signs give any of them a mean as high as it has.

    A group has one sign in all settings, so settings that move together count as one (Westfall and Young 1993).
    """
    counts = (~np.isnan(differences)).sum(0)
    if not counts[picked]:
        return np.nan
    shares = np.nan_to_num(differences[:, counts > 0]) / counts[counts > 0]
    totals = shares.sum(0)
    # Flipping some groups lowers a setting's mean by twice their shares. It may fall by its lead over the picked one.
    lead = totals - totals[np.count_nonzero(counts[:picked])]
    return _share_of_flips(shares, lead / 2, seed)


def _share_of_flips(values: Float[np.ndarray, " group *setting"], limit: float | np.ndarray, seed: int) -> float:
    """Say how often a random choice of the groups sums to `limit` or less, in any setting."""
    random, count = np.random.default_rng(seed), 0
    for _ in range(FLIPS // 1000):
        flipped = random.integers(0, 2, (1000, len(values)), dtype=bool)
        count += int((flipped @ values <= limit).reshape(1000, -1).any(1).sum())
    return (count + 1) / (FLIPS + 1)


def wilcoxon_p(differences: pd.Series, alternative: str = "two-sided") -> float:
    differences = differences.dropna()
    if not differences.any():
        return 1.0 if len(differences) else np.nan
    if len(differences) > MOST_ENUMERATED:
        return float(scipy.stats.wilcoxon(differences, alternative=alternative).pvalue)
    nonzero = differences[differences != 0].to_numpy(float)
    ranks = _ranks(np.abs(nonzero))
    # The sum of the positive differences' ranks, under every choice of signs.
    sums = np.zeros(1)
    for rank in ranks:
        sums = np.concatenate([sums, sums + rank])
    observed = ranks[nonzero > 0].sum()
    greater, less = float(np.mean(sums >= observed)), float(np.mean(sums <= observed))
    return {"greater": greater, "less": less, "two-sided": min(2 * min(greater, less), 1.0)}[alternative]


def bonferroni(p: pd.Series) -> pd.Series:
    return (p * p.count()).clip(upper=1)


def pearson(x: Float[np.ndarray, "*series row"], y: Float[np.ndarray, " row"]) -> Float[np.ndarray, "*series"]:
    """It is NaN, without a warning, where either side is constant."""
    x, y = x - x.mean(-1, keepdims=True), y - y.mean()
    spread = np.sqrt((x * x).sum(-1) * (y @ y))
    return (x @ y) / np.where(spread > 1e-12, spread, np.nan)


def _ranks(x: Float[np.ndarray, "*series row"]) -> Float[np.ndarray, "*series row"]:
    if x.ndim > 1:
        return scipy.stats.rankdata(x, axis=-1)
    # The same, without scipy's overhead, which a jackknife would pay hundreds of times.
    ordered = np.sort(x)
    return (np.searchsorted(ordered, x, "left") + np.searchsorted(ordered, x, "right") + 1) / 2


def spearman(x: Float[np.ndarray, "*series row"], y: Float[np.ndarray, " row"]) -> Float[np.ndarray, "*series"]:
    return pearson(_ranks(x), _ranks(y))


def auc(x: Float[np.ndarray, "*series row"], labels: Float[np.ndarray, " row"]) -> Float[np.ndarray, "*series"]:
    """Give the probability that a row labelled 1 has a higher value than one labelled 0."""
    ones, zeros = labels.sum(), len(labels) - labels.sum()
    return (_ranks(x) @ labels - ones * (ones + 1) / 2) / (ones * zeros or np.nan)


def accuracy(calls: Float[np.ndarray, " row"], labels: Float[np.ndarray, " row"]) -> Float[np.ndarray, ""]:
    return (calls == labels).mean()


def with_interval(
    statistic: Statistic, x: np.ndarray, y: np.ndarray, groups: pd.Series, folds: np.ndarray | None = None
) -> np.ndarray:
    """Give a correlation, an AUC or an accuracy, and the two ends of its interval, along the first axis.

    With `folds`, the statistic is taken in each fold where it is defined, and these are averaged.
    """
    parts = [np.ones(len(y), bool)] if folds is None else [folds == fold for fold in np.unique(folds)]

    def of_rows(kept: np.ndarray) -> np.ndarray:
        masks = [part & kept for part in parts]
        by_fold = np.array([statistic(x[..., rows], y[rows]) for rows in masks if rows.any()])
        counts = (~np.isnan(by_fold)).sum(0)
        return np.nansum(by_fold, 0) / np.where(counts, counts, np.nan)

    if statistic in (spearman, pearson):
        ends = intervals.of_correlation(of_rows, groups, len(parts))
    else:
        trials = 2 * min(y.sum(), len(y) - y.sum()) if statistic is auc else len(y)
        ends = intervals.of_clustered_share(of_rows, groups, trials, crossed=statistic is accuracy)
    return np.stack([of_rows(np.ones(len(y), bool)), *ends])


# By the column that holds people's judgement.
STATISTICS: dict[str, dict[str, Statistic]] = {
    "human": {"spearman": spearman, "pearson": pearson},
    "same": {"auc": auc},
}


def correlations(values: Float[np.ndarray, "series pair"], pairs: pd.DataFrame) -> pd.DataFrame:
    """Give a row for each series, with intervals by word. `n` counts the pairs that have a value and a judgement."""
    masks = pd.Series([has_value.tobytes() for has_value in ~np.isnan(values)])
    alike = masks.groupby(masks, sort=False).indices.values()
    return pd.concat([_correlations(values[series], pairs).set_axis(series) for series in alike]).sort_index()


def _correlations(values: Float[np.ndarray, "series pair"], pairs: pd.DataFrame) -> pd.DataFrame:
    """Correlate series that all lack the same pairs."""
    has_value = ~np.isnan(values[0])
    columns: dict[str, object] = {"n": has_value.sum()}
    counts = {}
    for column, statistics in reversed(STATISTICS.items()):
        usable = has_value & pairs[column].notna().to_numpy()
        if usable.sum() > 2:
            columns["n"] = usable.sum()
            for name, statistic in statistics.items():
                ends = with_interval(
                    statistic, values[:, usable], pairs[column].to_numpy()[usable], pairs["group"][usable]
                )
                columns |= dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))
                counts[f"{name}_n"] = usable.sum()
    columns |= {name: count for name, count in counts.items() if count != columns["n"]}
    return pd.DataFrame(columns, index=range(len(values)))


def agreement_by_item(values: pd.Series, pairs: pd.DataFrame, statistic: str, overall: float) -> pd.Series:
    """Say how much each item adds to the `overall` value of a statistic.

    An item adds most to a positive correlation if the model and the people both rank it very high, or both very low.
    """
    people = pairs.set_index("id")["same" if statistic == "auc" else "human"].reindex(values.index).dropna()
    model_ranks, people_ranks = values[people.index].rank(), people.rank()
    agreement = (model_ranks - model_ranks.mean()) * (people_ranks - people_ranks.mean())
    chance = 0.5 if statistic == "auc" else 0
    return -agreement if overall < chance else agreement


def fold_by_name(group: str, folds: int, seed: int) -> int:
    return int(stream(seed, "fold", group).integers(folds))


def even_folds(groups: Iterable[str], folds: int, seed: int) -> dict[str, int]:
    """Give each group a fold, so that the folds differ in size by one group at most."""
    shuffled = sorted(set(groups), key=lambda group: stream(seed, "order", group).random())
    if len(shuffled) < folds:
        raise InputError(f"{folds} folds need at least {folds} groups, but there are {len(shuffled)}.")
    return {group: index % folds for index, group in enumerate(shuffled)}


def stable_folds(groups: Iterable[str], folds: int, seed: int) -> dict[str, int]:
    """Give each group the fold that follows from its name, which is the same in every set of items that has it.

    With few groups, that may leave a fold with under half its share. Then the groups are spread evenly instead.
    """
    fold_of = {group: fold_by_name(group, folds, seed) for group in groups}
    sizes = Counter(fold_of.values())
    if all(2 * folds * sizes[fold] >= max(len(fold_of), 1) for fold in range(folds)):
        return fold_of
    return even_folds(fold_of, folds, seed)
