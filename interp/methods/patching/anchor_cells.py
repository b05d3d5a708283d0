"""The further cells that a sweep of each token needs, so that an anchor's column equals the sweep at that anchor.

Token by token, "Japan" is patched from the "Korea" of "South Korea". At "place:first" it is patched from "South". So
that one token has two cells: its usual one, which also stands for "place:last", and one for "place:first".
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from interp.edits.ablations import slots_of
from interp.edits.alignment import Aligned
from interp.edits.patching import Patching
from interp.edits.replacements import FromOthers, FromRun
from interp.errors import InputError


class AnchorCell(NamedTuple):
    """A token, and those of its anchors that all give it other values than its usual cell has."""

    position: int
    anchors: list[str]


def find_anchor_cells(patching: Patching, items: Sequence[Aligned]) -> dict[str, list[AnchorCell]]:
    """Give the further cells by item id. An item that needs none is left out."""
    if not isinstance(patching.replacement, FromRun | FromOthers):
        # A fixed edit is the same, whatever the token is called.
        return {}
    pools = _pools(items, patching.into) if isinstance(patching.replacement, FromOthers) else None
    found = {item.id: _cells_of(patching, item, pools) for item in items}
    return {name: cells for name, cells in found.items() if cells}


def _cells_of(patching: Patching, item: Aligned, pools: Mapping[str, str] | None) -> list[AnchorCell]:
    def partner(at: str, position: int) -> int | None:
        if isinstance(patching.replacement, FromRun):
            return patching.replacement.partners(item, at, patching.into).get(position)
        return item.partners(at, patching.into).get(position)

    cells, swept = [], item.positions("each", patching.into)
    for position, anchors in sorted(item.anchors(patching.into).items()):
        if position not in swept:
            continue
        # Anchors with the same origin give the token the same values.
        by_origin: dict[Hashable, list[str]] = {}
        for anchor in anchors:
            if pools is not None and anchor not in pools:
                continue
            try:
                origin = (partner(anchor, position), "each" if pools is None else pools[anchor])
            except InputError:
                # The span is empty in the other text, so there is no sweep at this anchor to agree with.
                continue
            if origin != (partner("each", position), "each"):
                by_origin.setdefault(origin, []).append(anchor)
        cells += [AnchorCell(position, names) for names in by_origin.values()]
    return cells


def _pools(items: Sequence[Aligned], into: str) -> dict[str, str]:
    """A mean or a resample draws on a token of every item. Give each anchor the first `at` that draws on the same.

    An anchor that some item lacks is left out, as a sweep at it would be refused.
    """
    slots = [slots_of(item, "each") for item in items]
    names = dict.fromkeys(anchor for anchors in items[0].anchors(into).values() for anchor in anchors)
    pools: dict[str, str] = {}
    first_with: dict[tuple[int, ...], str] = {}
    for anchor in names:
        try:
            nodes = tuple(node for item in items for node in item.partners(anchor, into).values())
        except InputError:
            continue
        used = {item_slots.get(node) for item_slots, node in zip(slots, nodes, strict=True)}
        is_one_slot = len(used) == 1 and None not in used
        pools[anchor] = "each" if is_one_slot else first_with.setdefault(nodes, anchor)
    return pools
