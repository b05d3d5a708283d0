"""Shares of the gap, with intervals that allow for their being the largest or the smallest of several."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from interp.stats import intervals

# Of a model's edges or nodes, as in MIB.
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# A value, and the low and the high end of its interval.
Ends = Float[np.ndarray, "3 *cell"]


def by_group(rows: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, Float[np.ndarray, " group"]]:
    """The mean `effect` of each group in each cell, and each group's mean `gap`."""
    effects = rows.groupby(["group", *keys])["effect"].mean().unstack(keys)
    return effects, rows.groupby("group")["gap"].mean().to_numpy()


def shares(effects: Float[np.ndarray, " group *cell"], gaps: Float[np.ndarray, " group"], family: int = 1) -> Ends:
    """Fieller's intervals, widened by Bonferroni's rule for a `family`. All is NaN if the gap may be zero."""
    count, gap = len(gaps), gaps.mean()
    low, high = intervals.of_mean(gaps)
    if low <= 0 <= high or abs(gap) <= 1e-6:
        return np.full((3, *effects.shape[1:]), np.nan)
    if count < 2:
        return np.stack([effects[0] / gap, *[effects[0] * np.nan] * 2])
    return np.stack(
        [effects.mean(0) / gap, *intervals.of_ratios(effects, gaps, stats.t.isf(0.025 / family, count - 1))]
    )


def sizes_of(ends: Ends) -> Ends:
    """The absolute values."""
    value, low, high = ends
    return np.stack([np.abs(value), np.maximum(np.maximum(low, -high), 0), np.maximum(high, -low)])


def areas(rows: pd.DataFrame) -> pd.DataFrame:
    """Give MIB's two areas, as trapezoids over the `share` of the members that a circuit has.

    CPR is the area under the faithfulness of the most helpful members. CMD is the area between 1 and the faithfulness
    of the members with the largest scores, whatever their sign.
    """
    effects, gaps = by_group(rows, ["share"])
    helpful, _ = by_group(rows.assign(effect=rows["signed_effect"]), ["share"])
    x = effects.columns.to_numpy(float)
    distances = sizes_of(shares(effects.to_numpy() - gaps[:, None], gaps, len(x)))
    found = [shares(np.trapezoid(helpful.to_numpy(), x), gaps), np.trapezoid(distances, x)]
    table = pd.DataFrame(found, columns=["value", "value_low", "value_high"])
    return table.assign(area=["CPR", "CMD"], n=len(gaps))[["area", "n", *table.columns]]
