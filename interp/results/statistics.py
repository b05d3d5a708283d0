"""Means, intervals and tests. The unit is always the group, since its rows are not independent."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

FLIPS = 20_000
BOOTSTRAPS = 5_000

Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]


def group_means(table: pd.DataFrame, keys: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    by = list(dict.fromkeys([*keys, "group"]))
    return table.groupby(by, dropna=False, sort=False)[list(values)].mean().reset_index()


def means(table: pd.DataFrame, keys: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    """By `keys`: the number of groups `n`, and each value's mean over groups with its 95% t interval."""
    groups = group_means(table, keys, values).assign(everything=0)
    cells = groups.groupby(list(keys) or "everything", dropna=False, sort=False)
    summary = pd.DataFrame({"n": cells.size()})
    for value in values:
        mean, counts = cells[value].mean(), cells[value].count()
        margin = cells[value].sem() * counts.map({n: stats.t.ppf(0.975, n - 1) for n in counts.unique()})
        summary[value], summary[f"{value}_low"], summary[f"{value}_high"] = mean, mean - margin, mean + margin
    return summary.reset_index(drop=not keys)


def bootstrap_interval(values: Float[np.ndarray, " group"], seed: int = 0) -> tuple[float, float]:
    """The 95% percentile interval of the mean."""
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return np.nan, np.nan
    found = stats.bootstrap((values,), np.mean, n_resamples=BOOTSTRAPS, batch=250, method="percentile", rng=seed)
    return float(found.confidence_interval.low), float(found.confidence_interval.high)


def sign_flip_p(differences: Float[np.ndarray, " group"], seed: int = 0) -> float:
    """One-sided: how often random signs give a mean as high as this one."""
    differences = differences[~np.isnan(differences)]
    if not len(differences):
        return np.nan
    random = np.random.default_rng(seed)
    # Flipping leaves the mean as high exactly when what was flipped sums to zero or less.
    count = sum(
        np.count_nonzero(random.integers(0, 2, (1000, len(differences)), dtype=bool) @ differences <= 0)
        for _ in range(FLIPS // 1000)
    )
    return (count + 1) / (FLIPS + 1)


def wilcoxon_p(differences: pd.Series, alternative: str = "two-sided") -> float:
    differences = differences.dropna()
    if not differences.any():
        return 1.0 if len(differences) else np.nan
    return float(stats.wilcoxon(differences, alternative=alternative).pvalue)


def bonferroni(p: pd.Series) -> pd.Series:
    return (p * p.count()).clip(upper=1)


def resampled_rows(groups: pd.Series, count: int, seed: int = 0) -> list[np.ndarray]:
    """Row numbers of `count` bootstrap samples, each drawing whole groups."""
    members = list(pd.Series(range(len(groups))).groupby(groups.to_numpy()).indices.values())
    draws = np.random.default_rng(seed).integers(len(members), size=(count, len(members)))
    return [np.concatenate([members[group] for group in draw]) for draw in draws]


def pearson(x: Float[np.ndarray, "*series row"], y: Float[np.ndarray, " row"]) -> Float[np.ndarray, "*series"]:
    """NaN, without a warning, where either side is constant."""
    x, y = x - x.mean(-1, keepdims=True), y - y.mean()
    spread = np.sqrt((x * x).sum(-1) * (y @ y))
    return (x @ y) / np.where(spread > 1e-12, spread, np.nan)


def _ranks(x: Float[np.ndarray, "*series row"]) -> Float[np.ndarray, "*series row"]:
    if x.ndim > 1:
        return stats.rankdata(x, axis=-1)
    # The same, without scipy's overhead, which a bootstrap would pay thousands of times.
    ordered = np.sort(x)
    return (np.searchsorted(ordered, x, "left") + np.searchsorted(ordered, x, "right") + 1) / 2


def spearman(x: Float[np.ndarray, "*series row"], y: Float[np.ndarray, " row"]) -> Float[np.ndarray, "*series"]:
    return pearson(_ranks(x), _ranks(y))


def auc(x: Float[np.ndarray, "*series row"], labels: Float[np.ndarray, " row"]) -> Float[np.ndarray, "*series"]:
    """The chance that a row labelled 1 has a higher value than one labelled 0."""
    ones, zeros = labels.sum(), len(labels) - labels.sum()
    return (_ranks(x) @ labels - ones * (ones + 1) / 2) / (ones * zeros or np.nan)


def with_interval(statistic: Statistic, x: np.ndarray, y: np.ndarray, groups: pd.Series) -> np.ndarray:
    """The statistic and the ends of its 95% interval from 1,000 resamples of groups, on the first axis."""
    value = statistic(x, y)
    if groups.nunique() < 2:
        return np.stack([value, value * np.nan, value * np.nan])
    draws = np.stack([statistic(x[..., rows], y[rows]) for rows in resampled_rows(groups, 1000)])
    ends = pd.DataFrame(draws.reshape(len(draws), -1)).quantile([0.025, 0.975]).to_numpy()
    return np.stack([value, *ends.reshape(2, *np.shape(value))])
