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
SPOKEN = {"last": "the last token", "suffix:first": "the token after the edit"}


def _tokens(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each token that was swept, with its anchors as a list."""
    tokens = table.drop_duplicates(["id", "position"])
    if "anchors" in table.loc[:, :"group"] and tokens["anchors"].notna().all():
        anchors = list(map(json.loads, tokens["anchors"]))
    else:
        # Results from before anchors were recorded know only each token's span.
        lasts = tokens["position"] == tokens.groupby("id")["position"].transform("max")
        spans = tokens.groupby(["id", "span"])["position"]
        ends = {
            "last": tokens["part"] == "last",
            "first": (tokens["part"] != "middle") & (tokens["position"] == spans.transform("min")),
        }
        anchors = [
            ["last"] * bool(last)
            + [f"{span}:{end}" for end, holds in zip(ends, both, strict=True) if holds and _is_anchor(span, end)]
            for last, span, *both in zip(lasts, tokens["span"], *ends.values(), strict=True)
        ]
    return tokens[["id", "position", "span"]].assign(anchor=anchors)


def _is_anchor(span: str, end: str) -> bool:
    return span != "prefix" and (span, end) != ("suffix", "last")


def are_alike(table: pd.DataFrame) -> bool:
    """Whether a position is the same place in every item."""
    tokens = _tokens(table)
    kinds = (tokens["span"] + tokens["anchor"].map(str)).groupby(tokens["position"]).agg(["size", "nunique"])
    return bool((kinds["size"] == tokens["id"].nunique()).all() and (kinds["nunique"] == 1).all())


def anchored(table: pd.DataFrame) -> pd.DataFrame:
    """Each row once for every `anchor` of its token, and with that anchor's `span` and `part`.

    A token that has none is in the middle of its span. An anchor that adds no token to an earlier one's is left out.
    """
    tokens = _tokens(table)
    held = tokens.explode("anchor").dropna(subset="anchor")
    kept: dict[str, set[int]] = {}
    for anchor in sorted(held["anchor"].unique(), key=_priority):
        own = set(held.index[held["anchor"] == anchor])
        if not any(own <= other for other in kept.values()):
            kept[anchor] = own
    middles = tokens.drop(held.index.unique())
    places = pd.concat([held[held["anchor"].isin(kept)], middles.assign(anchor=middles["span"] + ":middle")])
    names = places["anchor"].astype("str")
    parts = names.replace("last", "all:last").str.rpartition(":")
    places = places.assign(anchor=names, span=parts[0], part=parts[2])
    return table.drop(columns=["span", "part", "anchor"], errors="ignore").merge(places, on=["id", "position"])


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


def spoken(span: str, part: str) -> str:
    if (anchor := "last" if span == "all" else f"{span}:{part}") in SPOKEN:
        return SPOKEN[anchor]
    name = f"the {span}" if span in ("edit", "utterance", "context", "prefix", "suffix") else span
    return f"an average token inside {name}" if part == "middle" else f"the {part} token of {name}"
