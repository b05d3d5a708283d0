"""Call the public API and record each call as code, so that the Python that a card shows is the Python that ran."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import interp
from interp.edits.alignment import Aligned
from interp.errors import InputError
from interp.explorer.work_queue import ProgressReport
from interp.methods.inputs import as_pairs, runner_and_items
from interp.stimuli.items import Record
from interp.stimuli.pairs import SIDES

_TAKE_ONE_PAIR = ("attention", "logit_lens")
AS_CLICKED = "as clicked"


class Calls:
    """`calls("sweep", ...)` is `interp.sweep(model, pairs, ...)`, with arguments that are plain values."""

    def __init__(
        self,
        model: "interp.Model",
        records: Sequence[Record],
        progress: ProgressReport,
        bases: Mapping[int | None, Any],
    ) -> None:
        self.bases = bases
        self.model, self._records, self._progress = model, records, progress
        self._pairs = as_pairs(list(records))
        self._lines: list[str] = []
        self._load_options: dict[str, Any] = {}
        # The result of the last call.
        self.result: Any = None

    @cached_property
    def items(self) -> list[Aligned]:
        return self.aligned(self._records)

    def aligned(self, records: Sequence[Record]) -> list[Aligned]:
        return runner_and_items(self.model, list(records))[1]

    def __call__(self, probe: str, *arguments: object, into: str = "result", **options: object) -> Any:
        name, pairs = ("pairs[0]", self._pairs[0]) if probe in _TAKE_ONE_PAIR else ("pairs", self._pairs)
        self._lines.append(f"{into} = {_call_as_code(probe, ['model', name, *map(repr, arguments)], options)}")
        if probe == "tokens":
            return interp.tokens(self.model, pairs)
        result = getattr(interp, probe)(self.model, pairs, *arguments, **options, progress=self._progress)
        self._load_options = {key: result.meta[key] for key in ("revision", "dtype", "bos", "chat")}
        self.result = result
        return result

    def python(self) -> str:
        """Write the calls so far as a script that runs by itself."""
        lines = [
            "import interp\n",
            f"model = {_call_as_code('load', [repr(self.model.name)], self._load_options)}",
            "pairs = interp.read_pairs([",
            *(f"    {record!r}," for record in self._records),
            "])",
        ]
        if self.result.provenance.bases:
            lines.insert(2, "basis = ...  # the one that the explorer was given")
        if edits := self.result.provenance.edits:
            lines.insert(2, f"# The explored model was edited at {len(edits)} sites. Edit this one likewise.")
        return "\n".join([*lines, *self._lines, "print(result)"])


def _call_as_code(function: str, arguments: list[str], options: Mapping[str, object]) -> str:
    named = [
        f"{name}={name if name == 'basis' else repr(value)}" for name, value in options.items() if value is not None
    ]
    return f"interp.{function}({', '.join([*arguments, *named])})"


def patched_side(direction: str) -> str:
    return "clean" if direction == "necessity" else "corrupt"


def sites_to_patch(calls: Calls, request: Mapping[str, Any]) -> dict[str, str]:
    """Map each site of the set to the site that is patched in the call's pairs.

    A typed site is patched as it is written. A click gave a position in one pair, such as token 7. In a pair of
    another length that is another word, so it is replaced by one of the token's anchors, such as "edit:first".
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
