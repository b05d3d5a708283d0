"""95% intervals that keep their coverage with few groups. Each gives its low and its high end."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import stats

BOOTSTRAPS = 5_000
# More groups than this are left out of a jackknife several at a time.
MOST_BLOCKS = 200
# With fewer groups, no interval of a correlation or an AUC holds.
FEWEST_GROUPS = 4
# Their jackknives vary more than a mean's: with all its degrees of freedom, 8 groups of 7 rows cover only 92%.
FREEDOM = 2 / 3
# Each fold's classifier is fitted on the other folds, so the folds' verdicts are not independent. On random labels,
# the accuracy's variance is about this many times what independent verdicts would give.
CROSS_VALIDATED = 1.5
NORMAL = stats.norm.ppf(0.975)
NONE = (np.nan, np.nan)

Groups = Float[np.ndarray, " group"]
Series = Float[np.ndarray, "*series"]
# A statistic of the rows that are kept.
OfRows = Callable[[Bool[np.ndarray, " row"]], Series]


def student(groups: int | np.ndarray | pd.Series) -> float | np.ndarray:
    """How many standard errors lie between a mean of so many groups and each end."""
    if isinstance(groups, pd.Series):
        return groups.map({count: student(count) for count in groups.unique()}).to_numpy(float)
    return stats.t.ppf(0.975, groups - 1)


def of_mean(values: Groups, weights: Groups | None = None) -> tuple[float, float]:
    """A t interval. `weights` average 1, and the groups are taken to vary alike unless they show otherwise."""
    if (count := len(values)) < 2:
        return NONE
    weights = np.ones(count) if weights is None else weights
    mean = (values * weights).mean()
    variance = max(values.var(ddof=1) * np.square(weights).mean(), ((values - mean) * weights).var(ddof=1))
    margin = student(count) * np.sqrt(variance / count)
    return mean - margin, mean + margin


def implied_p(mean: float, low: float, high: float, baseline: float, groups: int) -> float:
    """Give the two-sided p against `baseline` that an interval implies, if its nearer end is read as Student's."""
    if mean == baseline:
        return 1.0
    margin = abs(mean - (low if mean > baseline else high))
    if margin == 0:
        return 0.0
    freedom = max(groups - 1, 1)
    standard_error = margin / stats.t.ppf(0.975, freedom)
    return float(2 * stats.t.sf(abs(mean - baseline) / standard_error, freedom))


def by_bootstrap(values: Groups, weights: Groups | None = None, seed: int = 0) -> tuple[float, float]:
    """The percentile interval of the mean, which is too narrow for few groups. It is here to reproduce others'."""
    if len(values) < 2:
        return NONE
    if weights is not None:
        values = (values - (mean := (values * weights).mean())) * weights + mean
    found = stats.bootstrap((values,), np.mean, n_resamples=BOOTSTRAPS, batch=250, method="percentile", rng=seed)
    return float(found.confidence_interval.low), float(found.confidence_interval.high)


def of_share(share: Series, count: Series) -> tuple[Series, Series]:
    """Clopper and Pearson's, for `share` of `count` independent trials. Neither need make a whole number."""
    hits, misses = share * count, (1 - share) * count
    low = np.where(hits == 0, 0, stats.beta.ppf(0.025, hits, misses + 1))
    return low, np.where(misses == 0, 1, stats.beta.ppf(0.975, hits + 1, misses))


def of_cross_validated_share(share: Series, error: Series, groups: Series) -> tuple[Series, Series]:
    """Give the interval of a classifier's held-out accuracy, from its standard `error` over the groups.

    It counts as many trials as that error implies, and at least one for each group.
    """
    # Groups that all score alike show no spread, so we add that of one group which is off by a half.
    variance = np.square(error * student(groups) / NORMAL) + np.square(0.5 / groups)
    trials = np.maximum(_implied_trials(share, variance, groups), groups)
    return of_share(np.where(groups > 1, share, np.nan), trials / CROSS_VALIDATED)


def _implied_trials(share: Series, variance: Series, groups: int | Series) -> Series:
    # The nearer a share is to an end, the less its spread shows; the added term is that of one odd group in all.
    return (share * (1 - share) + 1 / groups**2) / (variance + 1 / groups**3)


def of_ratio(above: Groups, below: Groups) -> tuple[float, float]:
    """Fieller's, for the ratio of two means. It has no ends where the mean `below` may be zero."""
    if len(above) < 2:
        return NONE
    low, high = of_ratios(above, below, student(len(above)))
    return float(low), float(high)


def of_ratios(
    above: Float[np.ndarray, " group *series"], below: Groups, errors: float | np.ndarray
) -> tuple[Series, Series]:
    """Give the intervals of many ratios at once, so many standard errors wide."""
    count, ratio = len(below), above.mean(0) / below.mean()
    scale, spread = errors**2 / count / (count - 1), below - below.mean()
    # Taken about the ratio, so that nothing cancels where it is all but exact.
    left = above - np.multiply.outer(below, ratio)
    rest, both = np.square(left).sum(0) * scale, np.tensordot(spread, left, 1) * scale
    if (clear := below.mean() ** 2 - spread @ spread * scale) <= 0:
        return ratio * np.nan, ratio * np.nan
    root = np.sqrt(both**2 + clear * rest)
    return ratio + (-both - root) / clear, ratio + (-both + root) / clear


def jackknife_margin(statistic: OfRows, groups: pd.Series, freedom: float = 1) -> Series:
    """Half the width of a t interval, from how the statistic moves as each group is left out.

    `freedom` is the share of a mean's degrees of freedom that the statistic is given.
    """
    blocks = pd.factorize(groups, sort=True)[0] % MOST_BLOCKS
    if (count := blocks.max() + 1) < 2:
        return statistic(blocks == 0) * np.nan
    found = np.stack([statistic(blocks != block) for block in range(count)])
    return stats.t.ppf(0.975, freedom * (count - 1)) * np.sqrt((count - 1) * found.var(0))


def of_correlation(statistic: OfRows, groups: pd.Series, parts: int = 1) -> tuple[Series, Series]:
    """A jackknife on Fisher's z, and no narrower than independent rows would give.

    The statistic may be a mean over several `parts` of the rows.
    """
    value, rows = statistic(np.ones(len(groups), bool)), len(groups)
    if groups.nunique() < FEWEST_GROUPS:
        return value * np.nan, value * np.nan
    # A few rows often agree perfectly, which would lie at infinity.
    most = 1 - 1 / rows**2

    def fisher(correlation: Series) -> Series:
        return np.arctanh(np.clip(correlation, -most, most))

    # Bonett and Wright's (2000) variance for Spearman's, which is a little above that for Pearson's.
    least = NORMAL * np.sqrt((1 + value**2 / 2) / max(rows - 3 * parts, 1))
    margin = np.maximum(jackknife_margin(lambda kept: fisher(statistic(kept)), groups, FREEDOM), least)
    low, high = np.tanh(fisher(value) - margin), np.tanh(fisher(value) + margin)
    return np.where(value <= -most, -1 + 0 * low, low), np.where(value >= most, 1 + 0 * high, high)


def of_clustered_share(
    statistic: OfRows, groups: pd.Series, most_trials: float, crossed: bool = False
) -> tuple[Series, Series]:
    """Korn and Graubard's (1998): that of a share of as many trials as its jackknife implies.

    Rows are `crossed` where each was judged by a rule fitted on the others. Each two then bear on each other both
    ways, which no jackknife of the verdicts sees, and which at most doubles the variance.
    """
    share = statistic(np.ones(len(groups), bool))
    if groups.nunique() < FEWEST_GROUPS:
        return share * np.nan, share * np.nan
    variance = np.square(jackknife_margin(statistic, groups, FREEDOM) / NORMAL)
    trials = _implied_trials(share, variance, groups.nunique())
    low, high = of_share(share, np.minimum(trials, most_trials) / (1 + crossed))
    return low, high
