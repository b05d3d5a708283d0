"""Columns of a sweep that are the same place in every item, whatever the items' lengths."""

import json
from functools import cmp_to_key

import pandas as pd

# From the most telling anchor to the least, after "last" and the user's own spans.
ORDER = (
    "utterance:last",
    "edit:last",
    "edit:first",
    "suffix:first",
    "utterance:first",
    "context:last",
    "context:first",
)
# A token may have several cells, which then have different anchors. `paired_by` says which is the usual one.
CELL_OF_TOKEN = ["id", "position", "anchors"]
BY_POSITION = "position"


def _tokens(table: pd.DataFrame) -> pd.DataFrame:
    """Give a row for each cell of a token, with its anchors as a list in the column `anchor`."""
    tokens = table[["id", "position", "span", "anchors"]].drop_duplicates(CELL_OF_TOKEN, ignore_index=True)
    return tokens.assign(anchor=list(map(json.loads, tokens["anchors"])))


def by_position(table: pd.DataFrame) -> pd.DataFrame:
    """Keep one cell of each token, the usual one, and list all of the token's anchors there."""
    if "paired_by" not in table:
        return table
    anchors = _tokens(table).groupby(["id", "position"])["anchor"].sum().map(sorted).map(json.dumps)
    usual = table[table["paired_by"].fillna(BY_POSITION) == BY_POSITION]
    return usual.assign(anchors=usual[["id", "position"]].join(anchors, on=["id", "position"])["anchor"])


def are_alike(table: pd.DataFrame) -> bool:
    """Whether a position is the same place in every item."""
    tokens = _tokens(by_position(table))
    names = tokens["span"] + tokens["anchor"].map(sorted).map(str)
    kinds = names.groupby(tokens["position"]).agg(["size", "nunique"])
    return bool((kinds["size"] == tokens["id"].nunique()).all() and (kinds["nunique"] == 1).all())


def anchored(table: pd.DataFrame) -> pd.DataFrame:
    """Give each row once for every `anchor` of its cell, and with that anchor's `span` and `part`.

    A token that has none is in the middle of its span. An anchor that adds no cell to an earlier one's is left out.
    """
    tokens = _tokens(table)
    held = tokens.explode("anchor").dropna(subset="anchor")
    kept: dict[str, set[int]] = {}
    for anchor in sorted(held["anchor"].unique(), key=_priority):
        cells = set(held.index[held["anchor"] == anchor])
        if not any(cells <= earlier for earlier in kept.values()):
            kept[anchor] = cells
    anchor_counts = tokens["anchor"].map(len).groupby([tokens["id"], tokens["position"]]).transform("sum")
    middles = tokens[anchor_counts == 0]
    places = pd.concat([held[held["anchor"].isin(kept)], middles.assign(anchor=middles["span"] + ":middle")])
    names = places["anchor"].astype("str")
    parts = names.replace("last", "all:last").str.rpartition(":")
    places = places.assign(anchor=names, span=parts[0], part=parts[2])
    return table.drop(columns=["span", "part", "anchor"], errors="ignore").merge(places, on=CELL_OF_TOKEN)


def _priority(anchor: str) -> tuple[int, bool]:
    return (-2 if anchor == "last" else ORDER.index(anchor) if anchor in ORDER else -1), anchor.endswith(":first")


def in_reading_order(rows: pd.DataFrame, key: str) -> list[str]:
    """The values of `key`, each before those that follow it in the items that have both."""
    places = rows.drop_duplicates(["id", key, "position"]).pivot_table("position", "id", key).astype(float)
    shares = places.div(places.max(axis=1) + 1, axis=0).mean()

    def compared(first: str, second: str) -> int:
        lead = (places[first] - places[second]).mean()
        lead = shares[first] - shares[second] if pd.isna(lead) or not lead else lead
        return int(lead > 0) - int(lead < 0)

    # The prefix's own tokens, such as a template's, lie all through the spans that it holds.
    return sorted(sorted(places.columns, key=cmp_to_key(compared)), key=lambda name: not name.startswith("prefix:"))


def in_cells(table: pd.DataFrame, by_part: bool = False) -> tuple[pd.DataFrame, list[str]]:
    """Give the rows, and the columns that tell their cells apart.

    Items of one shape share positions, and others anchors.
    """
    keys = ["site", "layer"]
    if "span" in table and by_part:
        keys += ["span", "part"]
    elif "span" in table and are_alike(table):
        table, keys = by_position(table), [*keys, "position"]
    elif "span" in table:
        table, keys = anchored(table), [*keys, "anchor", "span", "part"]
    return table, [*keys, "unit"] if table["unit"].notna().any() else keys
