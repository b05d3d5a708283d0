"""Which items of two results are the same item.

An id that the user gave says so. An id that is only a row's number does not, and such items are matched by their texts.
"""

import json
from collections import defaultdict, deque

import pandas as pd

from interp.errors import InputError, warn
from interp.stimuli.items import Record, item_key


def records_of(items: pd.DataFrame) -> dict[str, Record]:
    """Read a result's table of items, by id."""
    return dict(zip(items["id"], map(json.loads, items["record"]), strict=True))


def numbered_in(items: pd.DataFrame) -> set[str]:
    """Give the ids that are only rows' numbers."""
    return set(items["id"][items["numbered"]])


def matched(first_items: pd.DataFrame, second_items: pd.DataFrame) -> dict[str, str]:
    """Map the ids of the second result's items to those of the first. An item with no match is left out."""
    first, second = records_of(first_items), records_of(second_items)
    numbered_first, numbered_second = numbered_in(first_items), numbered_in(second_items)
    shared_ids = [id for id in second if id in first]

    # First come the ids that the user gave.
    matches = {id: id for id in shared_ids if id not in numbered_first and id not in numbered_second}
    # An item's pairs in other conditions, whose spans are regions, are meant to have other texts.
    without_regions = [id for id in matches if not any(column.endswith(".clean_at") for column in first[id])]
    if unlike := [id for id in without_regions if _clean_text(first[id]) != _clean_text(second[id])]:
        warn(
            f'{len(unlike)} items, such as "{unlike[0]}", are matched by their ids but have other texts in each result.'
        )

    # Then come the items that have the same texts, starting with those that also have the same number.
    matches |= {id: id for id in shared_ids if id not in matches and item_key(first[id]) == item_key(second[id])}
    free_ids: dict[str, deque[str]] = defaultdict(deque)
    for id in first:
        if id not in matches:
            free_ids[item_key(first[id])].append(id)
    for id in second:
        twins = free_ids[item_key(second[id])]
        if id not in matches and twins and (id in numbered_second or twins[0] in numbered_first):
            matches[id] = twins.popleft()

    # Last come an item and its variant, such as its control, which have the same row and the same clean text.
    unmatched = {id for twins in free_ids.values() for id in twins} - set(matches)
    variants = [id for id in shared_ids if id in unmatched and _clean_text(first[id]) == _clean_text(second[id])]
    if not_controls := [id for id in variants if "control" not in {*first[id], *second[id]}]:
        warn(
            f"{len(not_controls)} items, such as row {not_controls[0]}, are matched by their row and clean text alone."
        )
    return matches | {id: id for id in variants}


def require_matched(first_items: pd.DataFrame, second_items: pd.DataFrame) -> dict[str, str]:
    matches = matched(first_items, second_items)
    if not matches:
        raise InputError(
            "The two results have no item in common. Rows without ids are matched by their texts: "
            "to match different texts, give both files an id column."
        )
    return matches


def _clean_text(record: Record) -> str:
    """A pair of sentences that share a word has `first` and `second` in place of `clean`."""
    return item_key(record, ("clean", "first", "second"))
