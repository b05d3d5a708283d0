"""Which items of two results are the same item. An id says so only if someone gave it."""

import json
from collections import defaultdict, deque

import pandas as pd

from interp.errors import InputError, warn
from interp.stimuli.items import Record, item_key


def records_of(items: pd.DataFrame) -> dict[str, Record]:
    return dict(zip(items["id"], map(json.loads, items["record"]), strict=True))


def numbered_in(items: pd.DataFrame) -> set[str]:
    """The ids that are only rows' numbers."""
    return set(items["id"][items["numbered"]])


def matched(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, str]:
    """Map ids in the item table `second` to those in `first`. Items with no match are not in it."""
    ours, theirs = records_of(first), records_of(second)
    numbered = numbered_in(first), numbered_in(second)
    found = {name: name for name in theirs if name in ours and name not in numbered[0] and name not in numbered[1]}
    # An item's pairs in other conditions, whose spans are regions, are meant to have other texts.
    plain = [name for name in found if not any(column.endswith(".clean_at") for column in ours[name])]
    if unlike := [name for name in plain if _opening(ours[name]) != _opening(theirs[name])]:
        warn(
            f'{len(unlike)} items, such as "{unlike[0]}", are matched by their ids but have other texts in each result.'
        )
    # Of several items with the same texts, those with the same number go together first.
    found |= {n: n for n in theirs if n in ours and n not in found and item_key(ours[n]) == item_key(theirs[n])}
    free: dict[str, deque[str]] = defaultdict(deque)
    for name in (name for name in ours if name not in found):
        free[item_key(ours[name])].append(name)
    for name in (name for name in theirs if name not in found):
        twins = free[item_key(theirs[name])]
        if twins and (name in numbered[1] or twins[0] in numbered[0]):
            found[name] = twins.popleft()
    # An item and its variant, such as its control, have the same row and the same clean text.
    spare = {name for twins in free.values() for name in twins} - set(found)
    variants = [name for name in theirs if name in spare and _opening(ours[name]) == _opening(theirs[name])]
    if unasked := [name for name in variants if "control" not in {*ours[name], *theirs[name]}]:
        warn(f"{len(unasked)} items, such as row {unasked[0]}, are matched by their row and clean text alone.")
    return found | {name: name for name in variants}


def require_matched(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, str]:
    if not (found := matched(first, second)):
        raise InputError(
            "The two results have no item in common. Rows without ids are matched by their texts: "
            "to match different texts, give both files an id column."
        )
    return found


def _opening(record: Record) -> str:
    return item_key(record, ("clean", "first", "second"))
