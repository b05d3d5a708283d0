"""95% intervals that keep their coverage with few groups. Each function gives the low end and the high end.

A *series* is one of many quantities whose intervals are worked out at once, such as the correlations of all layers.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Bool, Float

BOOTSTRAPS = 5_000
# More groups than this are left out of a jackknife several at a time.
MOST_BLOCKS = 200
# With fewer groups, no interval of a correlation or an AUC holds.
FEWEST_GROUPS = 4
# The jackknife of a correlation or an AUC varies more than a mean's, so it gets this share of the degrees of freedom.
# With all of them, the interval of 8 groups of 7 rows covers only 92%.
FREEDOM = 2 / 3
# Each fold's classifier is fitted on the other folds, so the folds' verdicts are not independent. On random labels,
# the accuracy's variance is about this many times what independent verdicts would give.
CROSS_VALIDATED = 1.5
# The 97.5th percentile of the normal distribution.
NORMAL = 1.959963984540054
NONE = (np.nan, np.nan)

Groups = Float[np.ndarray, " group"]
Series = Float[np.ndarray, "*series"]
# It takes a mask of the rows to keep, and gives a statistic of them.
OfRows = Callable[[Bool[np.ndarray, " row"]], Series]


def student(groups: int | np.ndarray | pd.Series) -> float | np.ndarray:
    """Say how many standard errors lie between a mean of so many groups and each end of its interval."""
    # `stdtrit` is `scipy.stats.t.ppf` without its overhead. Many cells share a few counts, so each is done once.
    counts, which = np.unique(np.asarray(groups, float), return_inverse=True)
    return scipy.special.stdtrit(counts - 1, 0.975)[which]


def of_mean(values: Groups, weights: Groups | None = None) -> tuple[float, float]:
    """Give Student's interval. The `weights` average 1.

    With weights, the variance is the larger of two estimates: one takes all groups to vary alike, and one does not.
    """
    count = len(values)
    if count < 2:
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
    standard_error = margin / scipy.stats.t.ppf(0.975, freedom)
    return float(2 * scipy.stats.t.sf(abs(mean - baseline) / standard_error, freedom))


def by_bootstrap(values: Groups, weights: Groups | None = None, seed: int = 0) -> tuple[float, float]:
    """Give the percentile interval of the mean. It is too narrow for few groups, but reproduces published figures."""
    if len(values) < 2:
        return NONE
    if weights is not None:
        mean = (values * weights).mean()
        values = (values - mean) * weights + mean
    drawn = scipy.stats.bootstrap((values,), np.mean, n_resamples=BOOTSTRAPS, batch=250, method="percentile", rng=seed)
    return float(drawn.confidence_interval.low), float(drawn.confidence_interval.high)


def of_share(share: Series, count: Series) -> tuple[Series, Series]:
    """Give Clopper and Pearson's interval for `count` independent trials. It and the hits need not be whole numbers."""
    hits, misses = share * count, (1 - share) * count
    low = np.where(hits == 0, 0, scipy.special.betaincinv(hits, misses + 1, 0.025))
    return low, np.where(misses == 0, 1, scipy.special.betaincinv(hits + 1, misses, 0.975))


def of_cross_validated_share(share: Series, error: Series, groups: Series) -> tuple[Series, Series]:
    """Give the interval of a classifier's held-out accuracy, from its standard `error` over the groups.

    It counts as many trials as that error implies, and at least one for each group.
    """
    # Groups that all score alike show no spread, so we add that of one group which is off by a half.
    variance = np.square(error * student(groups) / NORMAL) + np.square(0.5 / groups)
    trials = np.maximum(_implied_trials(share, variance, groups), groups)
    return of_share(np.where(groups > 1, share, np.nan), trials / CROSS_VALIDATED)


def _implied_trials(share: Series, variance: Series, groups: int | Series) -> Series:
    """Say how many independent trials would give a share this variance."""
    # The nearer a share is to an end, the less its spread shows; the added term is that of one odd group in all.
    return (share * (1 - share) + 1 / groups**2) / (variance + 1 / groups**3)


def of_ratios(
    above: Float[np.ndarray, " group *series"], below: Groups, errors: float | np.ndarray
) -> tuple[Series, Series]:
    """Give Fieller's intervals for ratios of two means, reaching so many standard `errors` to each side.

    An interval holds each r for which the mean of `above - r * below` may be zero. Its ends solve a quadratic equation,
    which is written for r minus the ratio, so that nothing cancels where the ratio is all but exact.
    """
    count, ratio = len(below), above.mean(0) / below.mean()
    scale = errors**2 / count / (count - 1)
    deviations, residuals = below - below.mean(), above - np.multiply.outer(below, ratio)
    variance = np.square(residuals).sum(0) * scale
    covariance = np.tensordot(deviations, residuals, 1) * scale
    # This is positive only if the interval of the mean `below` leaves out zero. Otherwise the interval has no ends.
    clearance = below.mean() ** 2 - deviations @ deviations * scale
    if clearance <= 0:
        return ratio * np.nan, ratio * np.nan
    root = np.sqrt(covariance**2 + clearance * variance)
    return ratio + (-covariance - root) / clearance, ratio + (-covariance + root) / clearance


def jackknife_margin(statistic: OfRows, groups: pd.Series, freedom: float = 1) -> Series:
    """Give half the width of a t interval, from how the statistic moves as each group is left out.

    `freedom` is the share of a mean's degrees of freedom that the statistic is given.
    """
    blocks = pd.factorize(groups, sort=True)[0] % MOST_BLOCKS
    count = blocks.max() + 1
    if count < 2:
        return statistic(blocks == 0) * np.nan
    without_each = np.stack([statistic(blocks != block) for block in range(count)])
    return scipy.special.stdtrit(freedom * (count - 1), 0.975) * np.sqrt((count - 1) * without_each.var(0))


def of_correlation(statistic: OfRows, groups: pd.Series, parts: int = 1) -> tuple[Series, Series]:
    """Give a jackknife interval on Fisher's z, which is no narrower than that of independent rows.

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
    # A perfect correlation is an end of its own interval, if it has one.
    has_interval = ~np.isnan(margin)
    return np.where(has_interval & (value <= -most), -1, low), np.where(has_interval & (value >= most), 1, high)


def of_clustered_share(
    statistic: OfRows, groups: pd.Series, most_trials: float, crossed: bool = False
) -> tuple[Series, Series]:
    """Give Korn and Graubard's (1998) interval: that of a share of as many trials as its jackknife implies.

    Rows are `crossed` where each was judged by a rule fitted on the others. Then row A helps to judge row B, and B
    helps to judge A. A jackknife of the verdicts cannot see that, and it at most doubles the variance.
    """
    share = statistic(np.ones(len(groups), bool))
    if groups.nunique() < FEWEST_GROUPS:
        return share * np.nan, share * np.nan
    variance = np.square(jackknife_margin(statistic, groups, FREEDOM) / NORMAL)
    trials = _implied_trials(share, variance, groups.nunique())
    return of_share(share, np.minimum(trials, most_trials) / (2 if crossed else 1))
