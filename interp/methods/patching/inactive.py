"""Means over a sweep of features, whose table has rows only for the features that are active.

A feature that is inactive at a token has no effect there. Its zero counts in every mean, but nearly all features are
inactive at any token, so the zeros are only written out for the few cells that need them.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from interp.stats import intervals
from interp.stats.statistics import means

FEATURE = ["site", "layer", "unit"]
# The columns that say which token of which layer a row is about.
TOKEN = ("site", "layer", "scale", "id", "position", "anchors", "anchor")
# The values of a feature. The table's others are the same for all features at a token.
EFFECTS = ("effect", "exact_effect")


def _token_columns(rows: pd.DataFrame) -> list[str]:
    return [name for name in TOKEN if name in rows]


def _tokens(rows: pd.DataFrame) -> pd.DataFrame:
    """Give one row for each token in each layer, without the columns of the features."""
    return rows.drop_duplicates(_token_columns(rows)).drop(columns=["unit", *EFFECTS], errors="ignore")


def with_inactive(rows: pd.DataFrame, cells: pd.DataFrame | None = None) -> pd.DataFrame:
    """Add a row of no effect wherever an item lacks a feature that another has.

    With `cells`, which has `unit` and other columns of the table, only the rows of those cells are given.
    """
    cells = rows[FEATURE] if cells is None else cells
    every_row = _tokens(rows).merge(cells.drop_duplicates(), on=list(cells.columns.drop("unit")))
    keys, values = [*_token_columns(rows), "unit"], [name for name in EFFECTS if name in rows]
    filled = every_row.merge(rows[[*keys, *values]], how="left", on=keys)
    filled = filled.assign(**{name: filled[name].mask(filled["effect"].isna(), 0.0) for name in values})
    return filled[rows.columns]


def means_with_inactive(rows: pd.DataFrame, keys: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    """Give what `means` would give for `with_inactive(rows)`. The first of the `values` is "effect"."""
    keys, token_keys = list(keys), [key for key in keys if key != "unit"]
    tokens, features = _tokens(rows), rows[FEATURE].drop_duplicates()
    # With a stand-in for the effect, this gives `n` and the values that all features share.
    summary = means(tokens.assign(effect=0.0), token_keys, values)
    if "unit" in keys:
        layers = tokens[list(dict.fromkeys([*token_keys, "site", "layer"]))].drop_duplicates()
        summary = layers.merge(features, on=["site", "layer"])[keys].drop_duplicates().merge(summary, on=token_keys)
        tokens = tokens.assign(row_count=1)
    else:
        counts = features.groupby(["site", "layer"]).size().rename("row_count")
        tokens = tokens.drop(columns="row_count", errors="ignore").join(counts, on=["site", "layer"])

    # A group's mean is the sum of its active rows, divided by how many rows it would have with the inactive ones.
    groups = _sums(rows, [*keys, "group"], ["effect"]).merge(_sums(tokens, [*token_keys, "group"], ["row_count"]))
    effects = groups["effect"].astype(float) / groups["row_count"]
    totals = _sums(groups.assign(effect=effects, square=effects**2), keys, ["effect", "square"])
    totals = summary[keys].merge(totals, how="left", on=keys)[["effect", "square"]].fillna(0)

    # Student's interval, from the sum of the groups' means and of their squares. A group with no row adds 0 to both.
    n = summary["n"]
    mean = totals["effect"] / n
    variance = (totals["square"] - n * mean**2).clip(lower=0) / (n - 1).where(n > 1)
    margin = np.sqrt(variance / n) * intervals.student(n)
    return summary.assign(effect=mean, effect_low=mean - margin, effect_high=mean + margin)


def _sums(rows: pd.DataFrame, keys: list[str], values: list[str]) -> pd.DataFrame:
    return rows.groupby(list(dict.fromkeys(keys)), dropna=False, sort=False)[values].sum().reset_index()
