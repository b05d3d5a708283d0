"""A set of sites on other pairs than those it was collected on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import interp
from interp.errors import InputError
from interp.explorer.calls import Calls, Record
from interp.interventions.alignment import Aligned
from interp.stimuli.pairs import SIDES, Pair

AS_CLICKED = "as clicked"


def patched_side(direction: str) -> str:
    return "clean" if direction == "necessity" else "corrupt"


def placed(calls: Calls, request: Mapping[str, Any]) -> list[str]:
    """The sites, each at the place in the call's pairs that it had in the pair that it was collected on."""
    settings, found = request["form"], []
    if not settings["sites"]:
        raise InputError("The set is empty. Click a cell, a head or a neuron and add it, or type a site.")
    for name in settings["sites"]:
        site = interp.Site.parse(name)
        if settings["positions"] != AS_CLICKED:
            site = replace(site, at=settings["positions"])
        elif isinstance(site.at, int):
            origin = request["origins"].get(name) or {"pair": request["pair"], "direction": settings["direction"]}
            sides = map(patched_side, (origin["direction"], settings["direction"]))
            site = replace(site, at=_carried(site, calls.aligned([origin["pair"]])[0], calls.items, *sides))
        found.append(str(site))
    return list(dict.fromkeys(found))


def _carried(site: "interp.Site", origin: Aligned, items: Sequence[Aligned], side: str, into: str) -> str | int:
    position, shape = int(site.at or 0), _shape(origin)
    partner = position if side == into else origin.all_partners(side).get(position)
    if partner is not None and all(_shape(item) == shape for item in items):
        return partner
    for anchor in origin.anchors(side).get(position, []):
        with suppress(InputError):
            if all(item.partners(anchor, into) for item in items):
                return anchor
    raise InputError(
        f"{site} is a token of the pair that it was collected on, and these pairs have no such place: it is not the "
        "last token, nor at an end of the edit or of a span that they all have. Untick it, or set Positions."
    )


def _shape(item: Aligned) -> list[object]:
    # A typed pair has no named spans, which do not change where its tokens lie.
    plain = replace(item, pair=replace(item.pair, spans={}))
    return [(len(item.texts[side].ids), plain.anchors(side)) for side in SIDES]


def unseen(pairs: Sequence[Pair], seen: Sequence[Record]) -> list[Record]:
    """The pairs outside the group of every pair that was looked at, as it is in the file or edited."""
    texts = [{own["clean"], own["corrupt"]} for own in seen]
    ids = {own["id"] for own in seen}
    groups = {pair.group for pair in pairs if pair.id in ids or {pair.clean, pair.corrupt} in texts}
    if not (others := [pair.record() for pair in pairs if pair.group not in groups]):
        raise InputError("You have looked at a pair of every group in the file, so none is left to test on.")
    return list(others)
