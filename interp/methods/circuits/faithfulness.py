"""Effects as shares of the *gap*, which is the whole model's metric minus the empty circuit's."""

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float

from interp.stats import intervals

# MIB, the Mechanistic Interpretability Benchmark, measures circuits that have these shares of a model's members.
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# Values, the low ends of their intervals, and the high ends.
WithInterval = Float[np.ndarray, "3 *cell"]


def effects_and_gaps(rows: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, Float[np.ndarray, " group"]]:
    """Give each group's mean `effect`, with a column for each combination of `keys`, and its mean `gap`."""
    effects = rows.groupby(["group", *keys])["effect"].mean().unstack(keys)
    return effects, rows.groupby("group")["gap"].mean().to_numpy()


def shares_of_gap(
    effects: Float[np.ndarray, " group *cell"], gaps: Float[np.ndarray, " group"], comparisons: int = 1
) -> WithInterval:
    """Divide the mean effects by the mean gap. All is NaN if that gap may be zero.

    The intervals are Fieller's, widened by Bonferroni's rule for a value that is picked from so many `comparisons`.
    """
    shares = np.full((3, *effects.shape[1:]), np.nan)
    low, high = intervals.of_mean(gaps)
    if low <= 0 <= high or abs(gaps.mean()) <= 1e-6:
        return shares
    shares[0] = effects.mean(0) / gaps.mean()
    if len(gaps) > 1:
        shares[1:] = intervals.of_ratios(effects, gaps, scipy.stats.t.isf(0.025 / comparisons, len(gaps) - 1))
    return shares


def absolute(shares: WithInterval) -> WithInterval:
    value, low, high = shares
    return np.stack([np.abs(value), np.maximum(np.maximum(low, -high), 0), np.maximum(high, -low)])


def mib_areas(curve: pd.DataFrame) -> pd.DataFrame:
    """Give the two areas of `WithCircuit.areas`, as trapezoids over the `share` of the members that a circuit has."""
    by_size, gaps = effects_and_gaps(curve, ["share"])
    by_sign, _ = effects_and_gaps(curve.assign(effect=curve["signed_effect"]), ["share"])
    x = by_size.columns.to_numpy(float)
    cpr = shares_of_gap(np.trapezoid(by_sign.to_numpy(), x), gaps)
    cmd = np.trapezoid(absolute(shares_of_gap(by_size.to_numpy() - gaps[:, None], gaps, len(x))), x)
    value, low, high = np.transpose([cpr, cmd])
    return pd.DataFrame({"area": ["CPR", "CMD"], "n": len(gaps), "value": value, "value_low": low, "value_high": high})
