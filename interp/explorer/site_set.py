"""The set of sites that the user collects by clicking, and where those sites lie in other pairs.

A click gives a position in one pair, such as token 7. In a pair of another length that number means another word, so
it is replaced by an anchor that the token has, such as "last" or "edit:first".
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import interp
from interp.edits.alignment import Aligned
from interp.errors import InputError
from interp.explorer.calls import Calls
from interp.stimuli.pairs import SIDES

AS_CLICKED = "as clicked"


def patched_side(direction: str) -> str:
    return "clean" if direction == "necessity" else "corrupt"


def sites_to_patch(calls: Calls, request: Mapping[str, Any]) -> dict[str, str]:
    """Map each site of the set to the site that is patched in the call's pairs.

    A typed site is patched as it is written. A clicked one goes to the place that it had in the pair of the click.
    """
    settings, patched = request["form"], {}
    if not settings["sites"]:
        raise InputError("The set is empty. Click a cell, a head or a neuron and add it, or type a site.")
    for name in settings["sites"]:
        site, origin = interp.Site.parse(name), request["origins"].get(name)
        if settings["positions"] != AS_CLICKED:
            site = replace(site, at=settings["positions"])
        elif origin and isinstance(site.at, int):
            [clicked_in] = calls.aligned([origin["pair"]])
            side, into = patched_side(origin["direction"]), patched_side(settings["direction"])
            site = replace(site, at=_position_in(site, clicked_in, calls.items, side, into))
        patched[name] = str(site)
    return patched


def _position_in(site: "interp.Site", origin: Aligned, items: Sequence[Aligned], side: str, into: str) -> str | int:
    """Carry a position on one `side` of the `origin` over to the side `into` of all the `items`."""
    position, layout = int(site.at or 0), _token_layout(origin)
    partner = position if side == into else origin.all_partners(side).get(position)
    if partner is not None and all(_token_layout(item) == layout for item in items):
        return partner
    for anchor in origin.anchors(side).get(position, []):
        with suppress(InputError):
            if all(item.partners(anchor, into) for item in items):
                return anchor
    raise InputError(
        f"{site} is a token of the pair that it was collected on, and these pairs have no such place: it is not the "
        "last token, nor at an end of the edit or of a span that they all have. Untick it, or set Positions."
    )


def _token_layout(item: Aligned) -> list[object]:
    # A typed pair has no named spans, which do not change where its tokens lie.
    plain = replace(item, pair=replace(item.pair, spans={}))
    return [(len(item.texts[side].ids), plain.anchors(side)) for side in SIDES]
