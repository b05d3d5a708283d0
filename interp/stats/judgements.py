"""How well a model's values follow people's: graded ratings, or same-or-different labels."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp.stats.statistics import Statistic, auc, pearson, spearman, with_interval

STATISTICS: dict[str, dict[str, Statistic]] = {
    "human": {"spearman": spearman, "pearson": pearson},
    "same": {"auc": auc},
}


def correlations(values: Float[np.ndarray, "series pair"], pairs: pd.DataFrame) -> pd.DataFrame:
    """A row per series, with intervals that go by word. `n` counts the pairs that have a value and a judgement."""
    present = pd.Series([own.tobytes() for own in ~np.isnan(values)])
    alike = present.groupby(present, sort=False).indices.values()
    return pd.concat([_correlations(values[series], pairs).set_axis(series) for series in alike]).sort_index()


def _correlations(values: Float[np.ndarray, "series pair"], pairs: pd.DataFrame) -> pd.DataFrame:
    """Correlate series that all lack the same pairs."""
    has_value = ~np.isnan(values[0])
    found: dict[str, object] = {"n": has_value.sum()}
    counts = {}
    for column, statistics in reversed(STATISTICS.items()):
        usable = has_value & pairs[column].notna().to_numpy()
        if usable.sum() > 2:
            found["n"] = usable.sum()
            for name, statistic in statistics.items():
                ends = with_interval(
                    statistic, values[:, usable], pairs[column].to_numpy()[usable], pairs["group"][usable]
                )
                found |= dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))
                counts[f"{name}_n"] = usable.sum()
    found |= {name: count for name, count in counts.items() if count != found["n"]}
    return pd.DataFrame(found, index=range(len(values)))


def agreement_by_item(values: pd.Series, pairs: pd.DataFrame, statistic: str, found: float) -> pd.Series:
    """What each item adds to the `statistic` that was `found`: most where both sides put it far out, the same way."""
    people = pairs.set_index("id")["same" if statistic == "auc" else "human"].reindex(values.index).dropna()
    ours, theirs = (own.rank() - own.rank().mean() for own in (values[people.index], people))
    return ours * theirs * (-1 if found < (0.5 if statistic == "auc" else 0) else 1)
