"""The further cells that a sweep of each token needs, so that an anchor's column equals the sweep at that anchor.

`grouping.py` says what an anchor is. Take a pair with the span "place":

    clean    in South Korea
    corrupt  in       Japan

Token by token, "Japan" is patched from "Korea". But at="place:first" patches it from "South". So that token has two
cells: its usual one, which also stands for "place:last", and an anchor cell for "place:first".
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from interp.edits.ablations import FromOtherItems, slots_of
from interp.edits.alignment import Aligned
from interp.edits.patching import Patching
from interp.edits.values import OtherRun
from interp.errors import InputError


class AnchorCell(NamedTuple):
    """A token, and some of its anchors, which all give it the same values, unlike those of its usual cell."""

    position: int
    anchors: list[str]


def find_anchor_cells(patching: Patching, items: Sequence[Aligned]) -> dict[str, list[AnchorCell]]:
    """Give the anchor cells by item id. An item that needs none is left out."""
    if not isinstance(patching.intervention.values, OtherRun | FromOtherItems):
        # A fixed edit is the same, whatever the token is called.
        return {}
    pools = _pools(items, patching.into) if isinstance(patching.intervention.values, FromOtherItems) else None
    cells_by_id = {item.id: _cells_of(patching, item, pools) for item in items}
    return {item_id: cells for item_id, cells in cells_by_id.items() if cells}


def _cells_of(patching: Patching, item: Aligned, pools: Mapping[str, str] | None) -> list[AnchorCell]:
    def partner(at: str, position: int) -> int | None:
        if isinstance(patching.intervention.values, OtherRun):
            return patching.intervention.values.partners(item, at, patching.into).get(position)
        return item.partners(at, patching.into).get(position)

    cells, swept = [], item.positions("each", patching.into)
    for position, anchors in sorted(item.anchors(patching.into).items()):
        if position not in swept:
            continue
        # The values that a token gets depend on its partner and on its pool. Together these are their origin.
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
    """Name each anchor's pool: the tokens, one from every item, that a mean or a resample there draws on.

    A pool is named "each" if the token-by-token sweep has it too, and otherwise after the first anchor that has it.
    An anchor that some item lacks is left out, as a sweep at it would be refused.
    """
    slots = [slots_of(item, "each") for item in items]
    pools: dict[str, str] = {}
    first_anchor_with: dict[tuple[int, ...], str] = {}
    for anchor in dict.fromkeys(anchor for anchors in items[0].anchors(into).values() for anchor in anchors):
        try:
            nodes = tuple(node for item in items for node in item.partners(anchor, into).values())
        except InputError:
            continue
        anchor_slots = {item_slots.get(node) for item_slots, node in zip(slots, nodes, strict=True)}
        is_one_slot = len(anchor_slots) == 1 and None not in anchor_slots
        pools[anchor] = "each" if is_one_slot else first_anchor_with.setdefault(nodes, anchor)
    return pools
