"""The collected sites, patched together: in the item of the form, or in the others of the file."""

import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dash import html

import interp
from interp.edits.alignment import Aligned
from interp.errors import InputError
from interp.explorer import widgets
from interp.explorer.calls import Calls, Request, View, with_an_answer
from interp.methods.inputs import runner_and_items
from interp.results.report import Table, extremes
from interp.stimuli.pairs import SIDES

AS_CLICKED = "as clicked"
NEXT_TOKENS = 5
EMPTY = "The set is empty. Click a box of the graph, a cell or a bar, and press Add. Or type a site."


def joint(calls: Calls, request: Request) -> View:
    result, notes = _patch_set(calls, request, next_tokens=NEXT_TOKENS)
    runs = ["clean", "patched"] if calls.pairs[0].single else ["clean", "corrupt", "patched"]
    key = widgets.note("The metric in each run, and its likeliest next tokens.")
    return View(result.finding(), body=[*notes, widgets.next_tokens(result, runs), key])


def rest(calls: Calls, request: Request) -> View:
    result, notes = _patch_set(calls, request)
    notes.append(widgets.note("Every pair that this tab has shown is left out, with its group."))
    tables = map(widgets.table, [Table.from_frame("Summary", result.summary()), *extremes(result.items())])
    example = textwrap.shorten(calls.pairs[0].clean, 60, placeholder=" …")
    heading = f'The set on the other items, such as "{example}"'
    return View(result.finding(), widgets.without_title(result.figure()), [*notes, *tables], heading=heading)


def _patch_set(calls: Calls, request: Request, **options: Any) -> tuple[Any, list[html.P]]:
    """Patch the set. Give the result, and a note on each clicked site that lies elsewhere in these pairs."""
    sites = _sites_to_patch(calls, request)
    result = calls("patch", list(dict.fromkeys(sites.values())), **options, **calls.edit_options(request["form"]))
    notes = [
        widgets.note(f"{name} is patched as {site}, which is the place of the token that you clicked.")
        for name, site in sites.items()
        if str(site.at) != name.partition("@")[2] and site.at is not None and request["form"]["positions"] == AS_CLICKED
    ]
    return result, notes


def _sites_to_patch(calls: Calls, request: Request) -> dict[str, "interp.Site"]:
    """Map each site of the set to the site that is patched in the call's pairs.

    A typed site is patched as it is written. A click gave a position in one pair, such as token 7. In a pair of
    another length that is another word, so it is replaced by one of the token's anchors, such as "edit:first".
    """
    settings, patched = request["form"], {}
    if not settings["sites"]:
        raise InputError(EMPTY)
    for name in settings["sites"]:
        site, origin = calls.subject.site(name), request["origins"].get(name)
        if settings["positions"] != AS_CLICKED:
            site = replace(site, at=settings["positions"])
        elif origin and isinstance(site.at, int):
            record = with_an_answer(calls.model, origin["pair"]) if origin.get("has_answer") else origin["pair"]
            _, [clicked_in] = runner_and_items(calls.model, [record])
            side = "clean" if origin["direction"] == "necessity" or clicked_in.pair.single else "corrupt"
            texts = clicked_in.at_site(site.name), [item.at_site(site.name) for item in calls.items]
            site = replace(site, at=_position_in(site, *texts, side, calls.patched_side(settings)))
        patched[name] = site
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
