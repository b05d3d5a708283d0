"""Words for results that are ranked by their leading values, and a test of the one that comes out highest.

Of five results of pure noise, the highest often looks convincing alone. So its p is multiplied by their number.
"""

import pandas as pd
from scipy import stats

from interp.results.base import Result


def p_of_highest(result: Result, count: int) -> tuple[float, float]:
    """Give the p of a result's claim: alone, and as the highest of `count` results. Both are NaN if it makes none."""
    p = result._test_of_finding.p
    if not pd.isna(p):
        return p, min(p * count, 1.0)
    claim, (_, row) = result._claim(), result._ranking_value()
    if claim is None or pd.isna(row.get(f"{claim[0]}_low")):
        return float("nan"), float("nan")
    value, nothing = claim
    alone = _p_from_interval(row, value, nothing, row.get("n", result.table["group"].nunique()))
    # Picking the highest favours only values above nothing, which half of the two-sided p stands for.
    return alone, min(alone / 2 * count, 1.0) if row[value] > nothing else alone


def _p_from_interval(row: pd.Series, value: str, nothing: float, groups: int) -> float:
    """Read the 95% interval as Student's, on the side that faces `nothing`."""
    if row[value] == nothing:
        return 1.0
    margin = abs(row[value] - row[f"{value}_low" if row[value] > nothing else f"{value}_high"])
    if margin == 0:
        return 0.0
    freedom = max(groups - 1, 1)
    error = margin / stats.t.ppf(0.975, freedom)
    return float(2 * stats.t.sf(abs(row[value] - nothing) / error, freedom))
