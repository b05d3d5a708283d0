"""What each card asks of the API, and how it shows the answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go
from dash import html

from interp.edits.alignment import Aligned
from interp.errors import InputError
from interp.explorer import widgets
from interp.explorer.calls import AS_CLICKED, Calls, patched_side, sites_to_patch
from interp.methods.patching.sweep_result import KEPT_OF_START, LONGEST_START
from interp.model import runner_of
from interp.plots import theme
from interp.results.base import FEATURES
from interp.results.edit_words import effect_unit
from interp.results.report import Table, extremes
from interp.results.text import number

Request = Mapping[str, Any]
TOP_NEURONS = 12
NEXT_TOKENS = 5
# How many tokens the lens shows before and after the one that was clicked.
LENS_BEFORE, LENS_AFTER = 11, 2
INSIDE_A_CELL = ("heads", "neurons", "lens")
# A token with this many bits of surprisal, or more, gets the darkest shade.
DARKEST_BITS = 20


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
    key = html.P(
        "A column holds two partners, with the position above and the surprisal in bits below.", className="note"
    )
    return View(scored.finding(), body=[html.Div(table, className="figure"), key])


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
    return at if patched_side(request["patched"]) == "clean" else item.partners(at, "corrupt")[at]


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
    return View(
        result.finding(), _without_title(result.draw_panels(fold_start=True)).update_layout(meta={"site": site})
    )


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
            return View(
                result.finding(),
                body=[widgets.table(Table.from_frame(FEATURES, table.sort_values("effect", key=abs, ascending=False)))],
            )
    known = (getattr(basis, "hook", None) if at is None else f"layer {at}" for at, basis in calls.bases.items())
    raise InputError(f"There is no basis for {site}.{layer}. Click a cell of {', '.join(map(str, known))}.")


def _unit_bars(result: Any, rows: pd.DataFrame, value: str, request: Request) -> View:
    """Draw a bar for each unit. The one that was asked for is selected, or else the largest."""
    site, effects = rows["site"].iloc[0], rows["effect"]
    value = f"{value} ({effect_unit(result.arguments)})"
    bars = go.Bar(
        x=list(map(str, rows["unit"])), y=list(effects), hovertemplate=f"{site} %{{x}}: %{{y:.4g}}<extra></extra>"
    )
    bars.update(marker_color=[theme.colour(int(effect < 0)) for effect in effects])
    figure = go.Figure(
        bars, {"template": theme.template(), "height": 220, "hovermode": "x", "margin": {"t": 10, "b": 10, "r": 10}}
    )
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
    sites = sites_to_patch(calls, request)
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
    runs = [
        html.Div(
            [html.H3(run), html.B(number(row[f"metric_{run}"])), *map(_next_token, top["token"], top["probability"])],
            className=run,
        )
        for run, top in result.next_tokens.groupby("run", sort=False)
    ]
    key = f"The metric in each run, in {effect_unit(result.arguments)}, and its likeliest next tokens."
    return View(result.finding(), body=[*notes, html.Div(runs, className="runs"), html.P(key, className="note")])


def _next_token(token: str, probability: float) -> html.P:
    bar = f"linear-gradient(to right, {theme.colour(0, 0.25)} {probability:.1%}, transparent 0)"
    return html.P([html.Bdi(theme.visible(token)), html.Span(f"{probability:.1%}")], style={"background": bar})


def rest(calls: Calls, request: Request) -> View:
    result, notes = _patch_set(calls, request)
    notes.append(html.P("Every pair that this tab has shown is left out, with its group.", className="note"))
    tables = [
        widgets.table(shown) for shown in (Table.from_frame("Summary", result.summary()), *extremes(result.items()))
    ]
    return View(result.finding(), _without_title(result.figure()), [*notes, *tables])


def _without_title(figure: go.Figure) -> go.Figure:
    """Take off the figure's title, since the card has a heading already."""
    return figure.update_layout(title_text="", margin={"t": 28, "b": 10}, height=figure.layout.height - 90)


class Card(NamedTuple):
    heading: str
    make_view: Callable[[Calls, Request], View]


# In the page's order.
CARDS = {
    "tokens": Card("Tokens and surprisal", tokens),
    "sweep": Card("Sweep: click a cell to look inside", sweep),
    "heads": Card("The layer's heads", heads),
    "neurons": Card("Its top neurons or experts, estimated", neurons),
    "features": Card("Its top features", features),
    "attention": Card("The head's attention in the clean text", attention),
    "lens": Card("Logit lens on the clean text", lens),
    "joint": Card("The set, patched together", joint),
    "rest": Card("The set on the rest of the file", rest),
}
