"""Which rows of a sweep's table are averaged together, when the items differ in length.

An anchor names the same place in every item, as an `at` that selects one token does. Here "place" is a span:

    The capital of  the          United        Kingdom     is
                    place:first  place:middle  place:last  last
    The capital of  Japan                                  is
                    place:first and place:last             last

The table's column `anchors` lists each token's anchors, as JSON. Items of one shape are averaged by position, and
others by anchor.
"""

import json
from functools import cmp_to_key

import numpy as np
import pandas as pd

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
)
# A token may have several cells with different anchors (see `anchor_cells.py`). Its usual one is `paired_by` this.
BY_POSITION = "position"
TOKEN_CELL = ["id", "position", "anchors"]


def rows_and_keys(table: pd.DataFrame, by_part: bool = False) -> tuple[pd.DataFrame, list[str]]:
    """Give the rows that the default summary averages, and the columns that it goes by.

    With `by_part`, tokens go by their span and by whether they are its first, middle or last.
    """
    keys = ["site", "layer"]
    is_by_token = "span" in table
    if is_by_token and by_part:
        keys += ["span", "part"]
    elif is_by_token and _have_one_shape(table):
        table = by_position(table)
        keys.append("position")
    elif is_by_token:
        table = by_anchor(table)
        keys += ["anchor", "span", "part"]
    if table["unit"].notna().any():
        keys.append("unit")
    return table, keys


def by_position(table: pd.DataFrame) -> pd.DataFrame:
    """Keep only the usual cell of each token, and list all of the token's anchors there."""
    if "paired_by" not in table:
        return table
    anchors = _token_cells(table).groupby(["id", "position"])["anchor"].sum().map(sorted).map(json.dumps)
    usual = table[table["paired_by"].fillna(BY_POSITION) == BY_POSITION]
    return usual.assign(anchors=usual[["id", "position"]].join(anchors, on=["id", "position"])["anchor"])


def by_anchor(table: pd.DataFrame) -> pd.DataFrame:
    """Repeat each row for every `anchor` of its cell, with that anchor's `span` and `part`."""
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


def has_few_groups(summary: pd.DataFrame) -> pd.Series:
    """Whether a row has under half as many groups as the fullest row, or only one of several."""
    most = summary["n"].max()
    return (2 * summary["n"] < most) | ((summary["n"] == 1) & (most > 1))


def largest_first(summary: pd.DataFrame) -> pd.DataFrame:
    """Sort by the size of the effect, whatever its sign. Rows that have few groups come last."""
    return summary.iloc[np.lexsort([-summary["effect"].abs(), has_few_groups(summary)])]
