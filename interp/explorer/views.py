"""What each card asks of the public API, and how it shows the answer.

Each call is recorded as code, so that the Python that a card shows is the Python that ran.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from dash import html

import interp
from interp.edits.alignment import Aligned
from interp.errors import InputError
from interp.explorer import widgets
from interp.explorer.work_queue import ProgressReport
from interp.methods.inputs import as_pairs, runner_and_items
from interp.methods.patching.sweep_result import KEPT_OF_START, LONGEST_START
from interp.model import Model, runner_of
from interp.plots import theme
from interp.results.base import FEATURES
from interp.results.edit_words import effect_unit
from interp.results.report import Table, extremes
from interp.results.text import number
from interp.stimuli.items import Record
from interp.stimuli.pairs import SIDES

# The bases that the explorer was given, by layer. The key None stands for any layer.
Bases = Mapping[int | None, Any]
_TAKE_ONE_PAIR = ("attention", "logit_lens")
AS_CLICKED = "as clicked"
Request = Mapping[str, Any]
TOP_NEURONS = 12
NEXT_TOKENS = 5
# How many tokens the lens shows before and after the one that was clicked.
LENS_BEFORE, LENS_AFTER = 11, 2
INSIDE_A_CELL = ("heads", "neurons", "lens")
# A token with this many bits of surprisal, or more, gets the darkest shade.
DARKEST_BITS = 20


class Calls:
    """`calls("sweep", ...)` is `interp.sweep(model, pairs, ...)`, with arguments that are plain values."""

    def __init__(self, model: Model, records: Sequence[Record], progress: ProgressReport, bases: Bases) -> None:
        self.bases = bases
        self.model, self._records, self._progress = model, records, progress
        self._pairs = as_pairs(list(records))
        self._lines: list[str] = []
        self._load_options: dict[str, Any] = {}
        # The result of the last call.
        self.result: Any = None

    @cached_property
    def items(self) -> list[Aligned]:
        return runner_and_items(self.model, list(self._records))[1]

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
    passed = {name: value for name, value in options.items() if value is not None}
    named = ["basis=basis" if name == "basis" else f"{name}={value!r}" for name, value in passed.items()]
    return f"interp.{function}({', '.join([*arguments, *named])})"


def _patched_side(direction: str) -> str:
    return "clean" if direction == "necessity" else "corrupt"


def _sites_to_patch(calls: Calls, request: Request) -> dict[str, str]:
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
            _, [clicked_in] = runner_and_items(calls.model, [origin["pair"]])
            side, into = _patched_side(origin["direction"]), _patched_side(settings["direction"])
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


@dataclass(frozen=True)
class View:
    """`pick` is the site that is selected before any click."""

    finding: str
    figure: go.Figure | None = None
    body: list[Any] = field(default_factory=list)
    pick: str | None = None


def tokens(calls: Calls, request: Request) -> View:
    aligned = calls("tokens", into="aligned").table
    scored = calls("score", surprisal=True)
    start = _count_folded(calls.items[0])
    rows, folded, spans = [], [], []
    if start:
        folded.append(html.Td(f"{start} shared tokens", className="gap", title="".join(aligned["token_clean"][:start])))
        spans.append(html.Td())
    for side in dict.fromkeys(scored.tokens["side"]):
        bits = scored.tokens[scored.tokens["side"] == side].set_index("position")["surprisal"]
        positions = aligned[f"position_{side}"]
        # The answer's tokens have no position in the text, and are scored as those that follow it.
        answer = (aligned["spans"] == "answer") & aligned[f"token_{side}"].notna()
        values = positions.mask(answer, positions.max() + answer.cumsum()).map(bits)
        cells = map(_token_cell, aligned[f"token_{side}"], positions, values, aligned["spans"])
        rows.append(html.Tr([html.Th(side), *folded, *list(cells)[start:]], className=side))
    names = aligned["spans"][start:]
    for _, stretch in names.groupby((names != names.shift()).cumsum()):
        spans.append(html.Td(stretch.iloc[0], colSpan=len(stretch), className="span"))
    table = html.Table(html.Tbody([*rows, html.Tr([html.Th(), *spans])]), className="tokens")
    key = "A column holds two partners, with the position above and the surprisal in bits below."
    return View(scored.finding(), body=[html.Div(table, className="figure"), html.P(key, className="note")])


def _count_folded(item: Aligned) -> int:
    """Count how many of the tokens before the edit are shown as one."""
    has_edit = item.texts["clean"].ids != item.texts["corrupt"].ids
    return item.prefix - KEPT_OF_START if has_edit and item.prefix > LONGEST_START else 0


def _options(request: Request) -> dict[str, str]:
    return {name: request["form"][name] for name in ("direction", "metric")}


def _clicked_position(calls: Calls, request: Request) -> int:
    """Give the position in the clean text of the token that was clicked. For all tokens at once, it is the last."""
    item, at = calls.items[0], request["at"]
    if not isinstance(at, int):
        return item.last("clean")
    return at if _patched_side(request["patched"]) == "clean" else item.partners(at, "corrupt")[at]


def _token_cell(token: str, position: int, bits: float, spans: str) -> html.Td:
    if pd.isna(token):
        return html.Td(className="gap")
    lines = [
        html.Small("" if pd.isna(position) else str(int(position))),
        html.Bdi(theme.visible(token)),
        html.Small("" if pd.isna(bits) else f"{bits:.1f}", className="bits"),
    ]
    shade = theme.colour(4, 0 if pd.isna(bits) else round(0.8 * min(bits / DARKEST_BITS, 1), 3))
    kind = "edit" if "edit" in spans.split(", ") else ""
    return html.Td(lines, style={"background": shade}, className=kind, title=repr(token))


def sweep(calls: Calls, request: Request) -> View:
    site, method = request["form"]["site"], request["form"]["method"]
    result = calls("sweep", site, at="all" if site == "head" else "each", method=method, **_options(request))
    figure = _without_title(result.draw_panels(fold_start=True))
    return View(result.finding(), figure.update_layout(meta={"site": site}))


def heads(calls: Calls, request: Request) -> View:
    result = calls("sweep", "head", layers=request["layer"], at=request["at"], **_options(request))
    return _unit_bars(result, result.table, "effect", request)


def neurons(calls: Calls, request: Request) -> View:
    """Show a layer's neurons, or in a mixture its experts."""
    layer = request["layer"]
    site = "expert" if layer in runner_of(calls.model).network.layers_with("expert") else "neuron"
    result = calls("sweep", site, layers=layer, at=request["at"], method="attribution", **_options(request))
    top = result.table.sort_values("effect", key=abs, ascending=False, kind="stable")[:TOP_NEURONS]
    return _unit_bars(result, top, "estimated effect", {**request, "unit": None})


def features(calls: Calls, request: Request) -> View:
    site, layer = request["site"], request["layer"]
    # A layer's input is the output of the one before, and a basis may be for either name.
    twins = {"resid_pre": ("resid_post", layer - 1), "resid_post": ("resid_pre", layer + 1)}
    for name, index in ((site, layer), twins.get(site, (site, layer))):
        basis = calls.bases.get(index, calls.bases.get(None))
        if basis is not None and (None not in calls.bases or getattr(basis, "layer", None) in (None, index)):
            options = {"method": "attribution", "verify": TOP_NEURONS, "basis": basis, **_options(request)}
            result = calls("sweep", name, layers=index, at=request["at"], **options)
            table = result.verification()[["layer", "unit", "effect", "exact_effect"]].merge(result.features)
            table = table.sort_values("effect", key=abs, ascending=False)
            return View(result.finding(), body=[widgets.table(Table.from_frame(FEATURES, table))])
    known = (getattr(basis, "hook", None) if at is None else f"layer {at}" for at, basis in calls.bases.items())
    raise InputError(f"There is no basis for {site}.{layer}. Click a cell of {', '.join(map(str, known))}.")


def _unit_bars(result: Any, rows: pd.DataFrame, value: str, request: Request) -> View:
    """Draw a bar for each unit. The one that was asked for is selected, or else the largest."""
    site, effects = rows["site"].iloc[0], rows["effect"]
    value = f"{value} ({effect_unit(result.arguments)})"
    colours = [theme.colour(int(effect < 0)) for effect in effects]
    figure = go.Figure(go.Bar(x=list(map(str, rows["unit"])), y=list(effects), marker_color=colours))
    figure.update_traces(hovertemplate=f"{site} %{{x}}: %{{y:.4g}}<extra></extra>")
    figure.update_layout(template=theme.template(), height=220, hovermode="x", margin={"t": 10, "b": 10, "r": 10})
    figure.update_xaxes(title=f"{site} of layer {request['layer']}", type="category").update_yaxes(title=value)
    figure.update_layout(meta={"site": site, "layer": request["layer"], "at": request["at"]})
    unit = rows["unit"][effects.abs().idxmax()] if request["unit"] is None else request["unit"]
    return View(result.finding(), figure, pick=f"{site}.{request['layer']}.{unit}@{request['at']}")


def attention(calls: Calls, request: Request) -> View:
    at = _clicked_position(calls, request)
    result = calls("attention", request["layer"], request["unit"], at=at)
    return View(result.finding(), _without_title(result.draw_from(min(_count_folded(calls.items[0]), at))))


def lens(calls: Calls, request: Request) -> View:
    at = _clicked_position(calls, request)
    result = calls("logit_lens", at=at)
    figure = result.draw_between(max(at - LENS_BEFORE, 0), at + LENS_AFTER)
    return View(result.finding(), _without_title(figure).update_layout(width=None))


def _patch_set(calls: Calls, request: Request, **options: Any) -> tuple[Any, list[html.P]]:
    """Patch the set. Give the result, and a note on each clicked site that lies elsewhere in these pairs."""
    sites = _sites_to_patch(calls, request)
    result = calls("patch", list(dict.fromkeys(sites.values())), **options, **_options(request))
    notes = [
        html.P(f"{name} is patched as {site}, which is the place of the token that you clicked.", className="note")
        for name, site in sites.items()
        if site != name and request["form"]["positions"] == AS_CLICKED
    ]
    return result, notes


def joint(calls: Calls, request: Request) -> View:
    result, notes = _patch_set(calls, request, next_tokens=NEXT_TOKENS)
    row = result.table.iloc[0]
    runs = []
    for run, top in result.next_tokens.groupby("run", sort=False):
        lines = [html.H3(run), html.B(number(row[f"metric_{run}"]))]
        for token, probability in zip(top["token"], top["probability"], strict=True):
            bar = {"background": f"linear-gradient(to right, {theme.colour(0, 0.25)} {probability:.1%}, transparent 0)"}
            lines.append(html.P([html.Bdi(theme.visible(token)), html.Span(f"{probability:.1%}")], style=bar))
        runs.append(html.Div(lines, className=run))
    key = f"The metric in each run, in {effect_unit(result.arguments)}, and its likeliest next tokens."
    return View(result.finding(), body=[*notes, html.Div(runs, className="runs"), html.P(key, className="note")])


def rest(calls: Calls, request: Request) -> View:
    result, notes = _patch_set(calls, request)
    notes.append(html.P("Every pair that this tab has shown is left out, with its group.", className="note"))
    tables = map(widgets.table, [Table.from_frame("Summary", result.summary()), *extremes(result.items())])
    return View(result.finding(), _without_title(result.figure()), [*notes, *tables])


def _without_title(figure: go.Figure) -> go.Figure:
    """Take off the figure's title, since the card has a heading already."""
    return figure.update_layout(title_text="", margin={"t": 28, "b": 10}, height=figure.layout.height - 90)


# Each card's heading and the function that makes its view, in the page's order.
CARDS: dict[str, tuple[str, Callable[[Calls, Request], View]]] = {
    "tokens": ("Tokens and surprisal", tokens),
    "sweep": ("Sweep: click a cell to look inside", sweep),
    "heads": ("The layer's heads", heads),
    "neurons": ("Its top neurons or experts, estimated", neurons),
    "features": ("Its top features", features),
    "attention": ("The head's attention in the clean text", attention),
    "lens": ("Logit lens on the clean text", lens),
    "joint": ("The set, patched together", joint),
    "rest": ("The set on the rest of the file", rest),
}
