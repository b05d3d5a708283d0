"""How well a model's values follow people's: graded ratings, or same-or-different labels."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp.stats.statistics import Statistic, auc, pearson, spearman, with_interval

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
