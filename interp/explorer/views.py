"""What each card asks of the API, and how it shows the answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from dash import html

from interp.edits.alignment import Aligned
from interp.errors import InputError
from interp.explorer import parts
from interp.explorer.calls import Calls
from interp.explorer.sets import AS_CLICKED, patched_side, placed
from interp.methods.patching.sweep_panels import KEPT_OF_START, LONGEST_START
from interp.model import runner_of
from interp.plots import theme
from interp.results.base import FEATURES
from interp.results.edit_words import effect_unit
from interp.results.report import Table, extremes
from interp.results.text import number

Request = Mapping[str, Any]
TOP_NEURONS = 12
NEXT_TOKENS = 5
# The lens shows so many tokens around the one that was clicked.
LENS_BEFORE, LENS_AFTER = 11, 2
INSIDE_A_CELL = ("heads", "neurons", "lens")
# A token with so many bits of surprisal, or more, gets the darkest shade.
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
    rows, start = [], _folded(calls.items[0])
    folded = [html.Td(f"{start} shared tokens", className="gap", title="".join(aligned["token_clean"][:start]))] * bool(
        start
    )
    for side in dict.fromkeys(scored.tokens["side"]):
        bits = scored.tokens[scored.tokens["side"] == side].set_index("position")["surprisal"]
        positions = aligned[f"position_{side}"]
        # The answer's tokens have no position in the text, and are scored as those that follow it.
        answer = (aligned["spans"] == "answer") & aligned[f"token_{side}"].notna()
        values = positions.mask(answer, positions.max() + answer.cumsum()).map(bits)
        cells = map(_token, aligned[f"token_{side}"], positions, values, aligned["spans"])
        rows.append(html.Tr([html.Th(side), *folded, *list(cells)[start:]], className=side))
    names = aligned["spans"][start:]
    stretches = names.groupby((names != names.shift()).cumsum())
    spans = [
        *[html.Td()] * bool(start),
        *(html.Td(own.iloc[0], colSpan=len(own), className="span") for _, own in stretches),
    ]
    strip = html.Div(
        html.Table(html.Tbody([*rows, html.Tr([html.Th(), *spans])]), className="tokens"), className="figure"
    )
    key = html.P(
        "A column holds two partners, with the position above and the surprisal in bits below.", className="note"
    )
    return View(scored.finding(), body=[strip, key])


def _folded(item: Aligned) -> int:
    """How many of the tokens before the edit are shown as one."""
    has_edit = item.texts["clean"].ids != item.texts["corrupt"].ids
    return item.prefix - KEPT_OF_START if has_edit and item.prefix > LONGEST_START else 0


def _options(request: Request) -> dict[str, str]:
    return {name: request["form"][name] for name in ("direction", "metric")}


def _clicked(calls: Calls, request: Request) -> int:
    """The position in the clean text of the token that was clicked. For all tokens at once, it is the last."""
    item, at = calls.items[0], request["at"]
    if not isinstance(at, int):
        return item.last("clean")
    return at if patched_side(request["patched"]) == "clean" else item.partners(at, "corrupt")[at]


def _token(token: str, position: int, bits: float, spans: str) -> html.Td:
    if pd.isna(token):
        return html.Td(className="gap")
    lines = [
        html.Small("" if pd.isna(position) else str(int(position))),
        html.Bdi(theme.visible(token)),
        html.Small("" if pd.isna(bits) else f"{bits:.1f}", className="bits"),
    ]
    shade = theme.colour(4, 0 if pd.isna(bits) else round(0.8 * min(bits / DARKEST_BITS, 1), 3))
    return html.Td(
        lines, style={"background": shade}, className="edit" * ("edit" in spans.split(", ")), title=repr(token)
    )


def sweep(calls: Calls, request: Request) -> View:
    site, method = request["form"]["site"], request["form"]["method"]
    result = calls("sweep", site, at="all" if site == "head" else "each", method=method, **_options(request))
    return View(result.finding(), _fitted(result.draw_panels(fold_start=True)).update_layout(meta={"site": site}))


def heads(calls: Calls, request: Request) -> View:
    result = calls("sweep", "head", layers=request["layer"], at=request["at"], **_options(request))
    return _units(result, result.table, "effect", request)


def neurons(calls: Calls, request: Request) -> View:
    """Show a layer's neurons, or in a mixture its experts."""
    layer = request["layer"]
    site = "expert" if layer in runner_of(calls.model).network.layers_with("expert") else "neuron"
    result = calls("sweep", site, layers=layer, at=request["at"], method="attribution", **_options(request))
    top = result.table.sort_values("effect", key=abs, ascending=False, kind="stable")[:TOP_NEURONS]
    return _units(result, top, "estimated effect", {**request, "unit": None})


def features(calls: Calls, request: Request) -> View:
    site, layer = request["site"], request["layer"]
    # A layer's input is the output of the one before, and a basis may be for either name.
    twins = {"resid_pre": ("resid_post", layer - 1), "resid_post": ("resid_pre", layer + 1)}
    for name, own in ((site, layer), twins.get(site, (site, layer))):
        basis = calls.bases.get(own, calls.bases.get(None))
        if basis is not None and (None not in calls.bases or getattr(basis, "layer", None) in (None, own)):
            options = {"method": "attribution", "verify": TOP_NEURONS, "basis": basis, **_options(request)}
            result = calls("sweep", name, layers=own, at=request["at"], **options)
            table = result.verification()[["layer", "unit", "effect", "exact_effect"]].merge(result.features)
            return View(
                result.finding(),
                body=[parts.table(Table.from_frame(FEATURES, table.sort_values("effect", key=abs, ascending=False)))],
            )
    known = (getattr(own, "hook", None) if at is None else f"layer {at}" for at, own in calls.bases.items())
    raise InputError(f"There is no basis for {site}.{layer}. Click a cell of {', '.join(map(str, known))}.")


def _units(result: Any, rows: pd.DataFrame, value: str, request: Request) -> View:
    """A bar for each unit. The one that was asked for is selected, or else the largest."""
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
    result = calls("attention", request["layer"], request["unit"], at=(at := _clicked(calls, request)))
    return View(result.finding(), _fitted(result.draw_from(min(_folded(calls.items[0]), at))))


def lens(calls: Calls, request: Request) -> View:
    result = calls("logit_lens", at=(at := _clicked(calls, request)))
    return View(
        result.finding(),
        _fitted(result.draw_between(max(at - LENS_BEFORE, 0), at + LENS_AFTER)).update_layout(width=None),
    )


def _patch_set(calls: Calls, request: Request, **options: Any) -> tuple[Any, list[html.P]]:
    """Patch the set. Give the result, and a note on each clicked site that lies elsewhere in these pairs."""
    sites = placed(calls, request)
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
            [html.H3(run), html.B(number(row[f"metric_{run}"])), *map(_next_token, own["token"], own["probability"])],
            className=run,
        )
        for run, own in result.next_tokens.groupby("run", sort=False)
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
        parts.table(shown) for shown in (Table.from_frame("Summary", result.summary()), *extremes(result.items()))
    ]
    return View(result.finding(), _fitted(result.figure()), [*notes, *tables])


def _fitted(figure: go.Figure) -> go.Figure:
    """The card has a heading already."""
    return figure.update_layout(title_text="", margin={"t": 28, "b": 10}, height=figure.layout.height - 90)


# In the page's order, each with its heading.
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
