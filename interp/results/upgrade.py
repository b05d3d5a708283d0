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


def _complete_first_circuits(tables: Tables, meta: Meta) -> None:
    """The first release had one way to find a circuit. It measured no KL, and did not record the model's shape."""
    if meta["probe"] != "circuit" or "level" in meta["arguments"]:
        return
    meta["arguments"] |= {"method": "integrated", "level": "edge", "at": [], "updates": None}
    if "group" in tables["table"]:
        # A column of the input that has one of these names is renamed, as it would be today.
        table = tables["table"].rename(columns={"kl": "input_kl", "random_kl": "input_random_kl"})
        for name in ("kl", "random_kl"):
            table.insert(table.columns.get_loc("group"), name, float("nan"))
        tables["table"], meta["unmeasured"] = table, ["kl", "random_kl"]
    if "edges" in tables:
        senders, receivers = tables["edges"]["sender"], tables["edges"]["receiver"]
        meta["heads"] = receivers[receivers.str.startswith("q.0.")].nunique()
        meta["key_heads"] = receivers[receivers.str.startswith("k.0.")].nunique()
        meta["parallel"] = not ((senders == "head.0.0") & (receivers == "mlp.0")).any()


def _add_signed_curve(tables: Tables, meta: Meta) -> None:
    """Circuits were measured only by the size of their scores, which gives no CPR. A learned order has no signs."""
    if "curve" in tables and meta["probe"] in ("circuit", "check_circuit") and "signed_effect" not in tables["curve"]:
        is_learned = meta["arguments"].get("method") == "learned"
        curve = tables["curve"]
        tables["curve"] = curve.assign(signed_effect=curve["effect"] if is_learned else float("nan"))


# Each step replaces entries of `tables` and `meta`. It sees results of every probe and of every older release, and
# also unfinished ones, whose "table" may have no rows and no column but "id".
STEPS: tuple[Callable[[Tables, Meta], None], ...] = (_mark_numbered_ids, _complete_first_circuits, _add_signed_curve)
