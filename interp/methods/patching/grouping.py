"""Which rows of a sweep's table are averaged together, and how.

An anchor names the same place in every item, as an `at` that selects one token does. Here "place" is a span:

    The capital of  the          United        Kingdom     is
                    place:first  place:middle  place:last  last
    The capital of  Japan                                  is
                    place:first and place:last             last

The table's column `anchors` lists each token's anchors, as JSON. Items of one shape are averaged by position, and
others by anchor. An encoder-decoder has two *stacks*, each with positions and anchors of its own.

A sweep of features has rows only for those that are active. An inactive feature's effect of zero counts in every mean,
but nearly all are inactive at any token, so the zeros are only written out for the few cells that need them.
"""

import json
from collections.abc import Sequence
from functools import cmp_to_key

import numpy as np
import pandas as pd

from interp.backend.sites import in_encoder
from interp.stats import intervals
from interp.stats.statistics import means

# Of two anchors that name the same tokens in every item, the earlier one is kept. The user's spans come after "last".
PREFERRED_ANCHORS = (
    "last",
    "utterance:last",
    "edit:last",
    "edit:first",
    "suffix:first",
    "utterance:first",
    "context:last",
    "context:first",
    "closing:last",
)
# A token may have several cells with different anchors (see `grid.AnchorCell`). Its usual one is `paired_by` this.
BY_POSITION = "position"
TOKEN_CELL = ["id", "position", "anchors"]
SITE_COLUMNS = ["site", "layer", "unit"]
# The columns that say which token of which layer a row is about.
TOKEN = ("site", "layer", "scale", "id", "position", "anchors", "anchor", "sentence")
# The values of a feature. The table's others are the same for all features at a token.
EFFECTS = ("effect", "exact_effect")


def rows_and_keys(table: pd.DataFrame, by_part: bool = False) -> tuple[pd.DataFrame, list[str]]:
    """Give the rows that the default summary averages, and the columns that it goes by.

    With `by_part`, tokens go by their span and by whether they are its first, middle or last.
    """
    keys = ["site", "layer"]
    is_by_token = "span" in table
    if is_by_token and by_part:
        keys += ["span", "part"]
    elif is_by_token and all(map(_have_one_shape, stacks(table))):
        table = by_position(table)
        keys.append("position")
    elif is_by_token:
        table = by_anchor(table)
        keys += ["anchor", "span", "part"]
    keys += sentence_columns(table)
    if table["unit"].notna().any():
        keys.append("unit")
    return table, keys


def sentence_columns(table: pd.DataFrame) -> list[str]:
    """Name the columns that number a sweep's sentences. A user's own column "sentence" holds strings."""
    return [
        name for name in ("sentence", "key_sentence") if name in table and pd.api.types.is_integer_dtype(table[name])
    ]


def sentence_texts(rows: pd.DataFrame, name: str) -> pd.Series:
    """Give by number the texts of the column `name`'s sentences, each from the first item that has so many."""
    return rows.dropna(subset=name).drop_duplicates(name).set_index(name)[f"{name}_text"]


def shortened(sentence: str, most: int = 48) -> str:
    return sentence if len(sentence) <= most else sentence[: most - 1].rstrip() + "…"


def is_of_encoder(rows: pd.DataFrame) -> pd.Series:
    return rows["site"].isin([site for site in rows["site"].unique() if in_encoder(site)])


def stacks(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Split the rows into those of an encoder-decoder's encoder and the others, if there are both."""
    of_encoder = is_of_encoder(rows)
    return [rows[of_encoder], rows[~of_encoder]] if of_encoder.nunique() > 1 else [rows]


def first_tokens(cells: pd.DataFrame, table: pd.DataFrame) -> pd.Series:
    """Give the token at each cell's position, from the first of the table's items that has one."""
    tokens = table["token"].groupby([is_of_encoder(table), table["position"]]).first()
    return tokens.reindex(pd.MultiIndex.from_arrays([is_of_encoder(cells), cells["position"]])).set_axis(cells.index)


def by_position(table: pd.DataFrame) -> pd.DataFrame:
    """Keep only the usual cell of each token, and list all of the token's anchors there."""
    if "paired_by" not in table:
        return table
    if len(parts := stacks(table)) > 1:
        return pd.concat(map(by_position, parts)).sort_index()
    anchors = _token_cells(table).groupby(["id", "position"])["anchor"].sum().map(sorted).map(json.dumps)
    usual = table[table["paired_by"].fillna(BY_POSITION) == BY_POSITION]
    return usual.assign(anchors=usual[["id", "position"]].join(anchors, on=["id", "position"])["anchor"])


def by_anchor(table: pd.DataFrame) -> pd.DataFrame:
    """Repeat each row for every `anchor` of its cell, with that anchor's `span` and `part`."""
    if len(parts := stacks(table)) > 1:
        return pd.concat(map(by_anchor, parts), ignore_index=True)
    tokens = _token_cells(table)
    anchored = tokens.explode("anchor").dropna(subset="anchor")
    # An anchor is left out if a preferred one has all of its cells.
    kept: dict[str, set[int]] = {}
    for anchor in sorted(anchored["anchor"].unique(), key=_preference):
        cells = set(anchored.index[anchored["anchor"] == anchor])
        if not any(cells <= preferred for preferred in kept.values()):
            kept[anchor] = cells
    # A token with no anchor is in the middle of its span.
    anchor_counts = tokens["anchor"].map(len).groupby([tokens["id"], tokens["position"]]).transform("sum")
    middles = tokens[anchor_counts == 0]
    labels = pd.concat([anchored[anchored["anchor"].isin(kept)], middles.assign(anchor=middles["span"] + ":middle")])
    names = labels["anchor"].astype("str")
    span_colon_part = names.replace("last", "all:last").str.rpartition(":")
    labels = labels.assign(anchor=names, span=span_colon_part[0], part=span_colon_part[2])
    return table.drop(columns=["span", "part", "anchor"], errors="ignore").merge(labels, on=TOKEN_CELL)


def _token_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Give a row for each cell of a token, with its anchors as a list in the column `anchor`."""
    tokens = table[["id", "position", "span", "anchors"]].drop_duplicates(TOKEN_CELL, ignore_index=True)
    return tokens.assign(anchor=list(map(json.loads, tokens["anchors"])))


def _have_one_shape(table: pd.DataFrame) -> bool:
    """Whether every item has every position, with the same span and anchors there."""
    tokens = _token_cells(by_position(table))
    roles = (tokens["span"] + tokens["anchor"].map(sorted).map(str)).groupby(tokens["position"])
    return bool((roles.size() == tokens["id"].nunique()).all() and (roles.nunique() == 1).all())


def _preference(anchor: str) -> tuple[float, bool]:
    rank = PREFERRED_ANCHORS.index(anchor) if anchor in PREFERRED_ANCHORS else 0.5
    return rank, anchor.endswith(":first")


def in_reading_order(tokens: pd.DataFrame) -> list[str]:
    """Sort the values of the column `anchor`, each before those that follow it in the items that have both."""
    positions = tokens.drop_duplicates(["id", "anchor", "position"]).pivot_table("position", "id", "anchor")
    positions = positions.astype(float)
    share_of_text = positions.div(positions.max(axis=1) + 1, axis=0).mean()

    def compare(first: str, second: str) -> int:
        distance = (positions[first] - positions[second]).mean()
        if pd.isna(distance) or distance == 0:
            distance = share_of_text[first] - share_of_text[second]
        return int(np.sign(distance))

    # The prefix's own tokens, such as a template's, lie all through the spans inside it, so they are put first.
    return sorted(sorted(positions.columns, key=cmp_to_key(compare)), key=lambda name: not name.startswith("prefix:"))


def site_name(row: pd.Series) -> str:
    return ".".join(str(row[key]) for key in SITE_COLUMNS if pd.notna(row.get(key)))


def has_few_groups(summary: pd.DataFrame) -> pd.Series:
    """Whether a row has under half as many groups as the fullest row, or only one of several."""
    most = summary["n"].max()
    return (2 * summary["n"] < most) | ((summary["n"] == 1) & (most > 1))


def largest_first(summary: pd.DataFrame, value: str = "effect") -> pd.DataFrame:
    """Sort by the size of the value, whatever its sign. Rows that have few groups come last."""
    return summary.iloc[np.lexsort([-summary[value].abs(), has_few_groups(summary)])]


def _tokens(rows: pd.DataFrame) -> pd.DataFrame:
    """Give one row for each token in each layer, without the columns of the features."""
    return rows.drop_duplicates(rows.columns.intersection(TOKEN)).drop(columns=["unit", *EFFECTS], errors="ignore")


def with_inactive(rows: pd.DataFrame, cells: pd.DataFrame | None = None) -> pd.DataFrame:
    """Add a row of no effect wherever an item lacks a feature that another has.

    With `cells`, which has `unit` and other columns of the table, only the rows of those cells are given.
    """
    cells = rows[SITE_COLUMNS] if cells is None else cells
    every_row = _tokens(rows).merge(cells.drop_duplicates(), on=list(cells.columns.drop("unit")))
    keys = [name for name in (*TOKEN, "unit") if name in rows]
    values = [name for name in EFFECTS if name in rows]
    filled = every_row.merge(rows[[*keys, *values]], how="left", on=keys)
    filled = filled.assign(**{name: filled[name].mask(filled["effect"].isna(), 0.0) for name in values})
    return filled[rows.columns]


def means_with_inactive(rows: pd.DataFrame, keys: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    """Give what `means` would give for `with_inactive(rows)`. The first of the `values` is "effect"."""
    keys, token_keys = list(keys), [key for key in keys if key != "unit"]
    tokens, features = _tokens(rows), rows[SITE_COLUMNS].drop_duplicates()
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
