"""Words for results that are ranked by their leading values, and a test of the one that comes out highest.

Of five results of pure noise, the highest often looks convincing alone. So its p is multiplied by their number.
"""

import pandas as pd
from scipy import stats

from interp.results import edit_words
from interp.results.base import Result

# What a sentence calls a leading value. Any other goes by its column's name.
NAMES = {
    "spearman": "Spearman correlation",
    "auc": "AUC",
    "norm": "mean vector length",
    "cosine": "mean cosine",
    "changed": "the share of changed texts",
    "recovery": "the share of the gap that is recovered",
    "weight": "attention weight",
    "kl": "KL divergence",
    "logp": "log-probability",
}
UNITS = {
    "logp": edit_words.SUMMED,
    "delta_sum": edit_words.SUMMED,
    "margin": edit_words.SUMMED,
    "delta": edit_words.PER_TOKEN,
    "advantage": edit_words.PER_TOKEN,
    "kl": edit_words.PER_TOKEN,
    "surprisal": "bits summed over tokens",
}
# These values describe a result, and claim no effect.
DESCRIPTIVE = ("norm", "cosine", "changed", "weight", "probability", "kl", "logp", "surprisal", "rating")


def name_of(result: Result, value: str) -> str:
    return value if result.meta["probe"] == "run_probe" else NAMES.get(value, value)


def unit_of(result: Result, value: str) -> str:
    if result.meta["probe"] == "run_probe":
        return ""
    arguments = result._arguments
    if result.meta["probe"] == "compare":
        value, arguments = result._lead["measure"], result.meta["sources"]["first"]["arguments"]
    if value != "effect":
        return UNITS.get(value, "")
    if result.meta["probe"] != "logit_attribution":
        # A probe that takes no metric uses the default one.
        arguments = {"metric": None} | arguments
    return edit_words.unit_in_words(arguments, result._records())


def p_of_highest(result: Result, count: int) -> tuple[float, float]:
    """Give the p of a result's claim: alone, and as the highest of `count` results. Both are NaN if it makes none."""
    pick = getattr(result, "_pick", None)
    if pick is not None and not pd.isna(pick.p):
        return pick.p, min(pick.p * count, 1.0)
    value, row = result._headline()
    probe = result.meta["probe"]
    if probe == "score":
        # Scores are ranked by their accuracy, but the finding is about the mean.
        value = result._measure
    if probe == "surprisal" or (value in DESCRIPTIVE and probe != "run_probe") or pd.isna(row.get(f"{value}_low")):
        return float("nan"), float("nan")
    nothing = 0.5 if value in ("accuracy", "auc") and probe != "run_probe" else 0.0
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
