"""How well a model's values follow people's: graded ratings, or same-or-different labels."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp.results.statistics import Statistic, auc, pearson, spearman, with_interval

STATISTICS: dict[str, dict[str, Statistic]] = {
    "human": {"spearman": spearman, "pearson": pearson},
    "same": {"auc": auc},
}


def correlations(values: Float[np.ndarray, "series pair"], pairs: pd.DataFrame) -> pd.DataFrame:
    """A row per series, with intervals that resample words. Pairs that lack a value or a judgement are left out."""
    has_value = ~np.isnan(values).all(0)
    found: dict[str, object] = {"n": np.full(len(values), has_value.sum())}
    for column, statistics in reversed(STATISTICS.items()):
        usable = has_value & pairs[column].notna().to_numpy()
        if usable.sum() > 2:
            found["n"] = usable.sum()
            for name, statistic in statistics.items():
                ends = with_interval(
                    statistic, values[:, usable], pairs[column].to_numpy()[usable], pairs["group"][usable]
                )
                found |= dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))
    return pd.DataFrame(found, index=range(len(values)))
