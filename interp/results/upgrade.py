"""Bringing what an older release saved up to today's form. No other file knows about older forms.

This happens in memory when a result is opened. Its folder is left as it is.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from interp.results import stacking
from interp.results.files import FORMAT_REVISION, Tables

Meta = dict[str, Any]


def is_older(meta: Meta) -> bool:
    return meta.get("format_revision", 0) < FORMAT_REVISION


def upgraded(tables: Tables, meta: Meta) -> tuple[Tables, Meta]:
    """Give a saved result's tables and meta as today's interp would have saved them."""
    if not is_older(meta):
        return tables, meta
    tables, meta = dict(tables), deepcopy(meta)
    if meta["probe"] == "combine":
        _upgrade_parts(tables, meta)
    for step in STEPS:
        step(tables, meta)
    return tables, meta | {"format_revision": FORMAT_REVISION}


def _upgrade_parts(tables: Tables, meta: Meta) -> None:
    parts = []
    for number, (labels, name) in enumerate(zip(meta["arguments"]["parts"], meta["sources"], strict=True)):
        part_tables, meta["sources"][name] = upgraded(stacking.of_part(tables, number), meta["sources"][name])
        parts.append((labels, part_tables))
    tables |= stacking.gathered(parts)


def _mark_numbered_ids(tables: Tables, meta: Meta) -> None:
    """Where it was not recorded which ids are only rows' numbers, all that look like one count."""
    items = tables["items"]
    if "numbered" not in items:
        tables["items"] = items.assign(numbered=items["id"].str.match(r"[1-9]\d*($|/)"))


# Each step replaces entries of `tables` and `meta`. It sees results of every probe and of every older release, and
# also unfinished ones, whose "table" may have no rows and no column but "id".
STEPS: tuple[Callable[[Tables, Meta], None], ...] = (_mark_numbered_ids,)
