"""What each card asks of the API, and how it shows the answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from dash import html

from interp.explorer import parts
from interp.explorer.calls import Calls
from interp.results import theme
from interp.results.effects import effect_unit
from interp.results.report import Table, extremes
from interp.results.text import number
from interp.stimuli.pairs import SIDES

Request = Mapping[str, Any]
TOP_NEURONS = 12
NEXT_TOKENS = 5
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
    rows = []
    for side in SIDES:
        bits = scored.tokens[scored.tokens["side"] == side].set_index("position")["surprisal"]
        positions = aligned[f"position_{side}"]
        # The answer's tokens have no position in the text, and are scored as those that follow it.
        answer = (aligned["spans"] == "answer") & aligned[f"token_{side}"].notna()
        values = positions.mask(answer, positions.max() + answer.cumsum()).map(bits)
        cells = map(_token, aligned[f"token_{side}"], positions, values, aligned["spans"])
        rows.append(html.Tr([html.Th(side), *cells], className=side))
    stretches = aligned["spans"].groupby((aligned["spans"] != aligned["spans"].shift()).cumsum())
    spans = [html.Td(names.iloc[0], colSpan=len(names), className="span") for _, names in stretches]
    strip = html.Div(
        html.Table(html.Tbody([*rows, html.Tr([html.Th(), *spans])]), className="tokens"), className="figure"
    )
    key = html.P(
        "A column holds two partners, with the position above and the surprisal in bits below.", className="note"
    )
    gaps = scored.table[scored.table["span"].isin(["answer", "foil", "followup", "full"])]
    listed = ", ".join(f"{span} {number(gap)}" for span, gap in zip(gaps["span"], gaps["delta_sum"], strict=True))
    return View(f"Log-probability in nats, clean minus corrupt: {listed}.", body=[strip, key])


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
    at = "all" if request["site"] == "head" else "each"
    result = calls("sweep", request["site"], at=at, method=request["method"], **request["options"])
    return View(result.finding(), _fitted(result.figure()))


def heads(calls: Calls, request: Request) -> View:
    result = calls("sweep", "head", layers=request["layer"], at=request["at"], **request["options"])
    return _units(result, result.table, "effect", request)


def neurons(calls: Calls, request: Request) -> View:
    options = {"method": "attribution", **request["options"]}
    result = calls("sweep", "neuron", layers=request["layer"], at=request["at"], **options)
    top = result.table.sort_values("effect", key=abs, ascending=False, kind="stable")[:TOP_NEURONS]
    return _units(result, top, "estimated effect", {**request, "unit": None})


def _units(result: Any, rows: pd.DataFrame, value: str, request: Request) -> View:
    """A bar for each unit. The one that was asked for is selected, or else the largest."""
    site, effects = rows["site"].iloc[0], rows["effect"]
    value = f"{value} ({effect_unit(result.meta['arguments'])})"
    bars = go.Bar(
        x=list(map(str, rows["unit"])), y=list(effects), hovertemplate=f"{site} %{{x}}: %{{y:.4g}}<extra></extra>"
    )
    bars.update(marker_color=[theme.colour(int(effect < 0)) for effect in effects])
    figure = go.Figure(
        bars, {"template": theme.TEMPLATE, "height": 220, "hovermode": "x", "margin": {"t": 10, "b": 10, "r": 10}}
    )
    figure.update_xaxes(title=f"{site} of layer {request['layer']}", type="category").update_yaxes(title=value)
    unit = rows["unit"][effects.abs().idxmax()] if request["unit"] is None else request["unit"]
    return View(result.finding(), figure, pick=f"{site}.{request['layer']}.{unit}@{request['at']}")


def attention(calls: Calls, request: Request) -> View:
    result = calls("attention", request["layer"], request["unit"])
    return View(result.finding(), _fitted(result.figure()))


def lens(calls: Calls, request: Request) -> View:
    result = calls("logit_lens")
    return View(result.finding(), _fitted(result.figure()))


def joint(calls: Calls, request: Request) -> View:
    result = calls("patch", request["sites"], next_tokens=NEXT_TOKENS, **request["options"])
    row = result.table.iloc[0]
    runs = [
        html.Div(
            [html.H3(run), html.B(number(row[f"metric_{run}"])), *map(_next_token, own["token"], own["probability"])],
            className=run,
        )
        for run, own in result.next_tokens.groupby("run", sort=False)
    ]
    key = f"The metric in each run, in {effect_unit(result.meta['arguments'])}, and its likeliest next tokens."
    return View(result.finding(), body=[html.Div(runs, className="runs"), html.P(key, className="note")])


def _next_token(token: str, probability: float) -> html.P:
    bar = f"linear-gradient(to right, {theme.colour(0, 0.25)} {probability:.1%}, transparent 0)"
    return html.P([html.Bdi(theme.visible(token)), html.Span(f"{probability:.1%}")], style={"background": bar})


def rest(calls: Calls, request: Request) -> View:
    result = calls("patch", request["sites"], **request["options"])
    body = [parts.table(shown) for shown in (Table.of("Summary", result.summary()), *extremes(result.items()))]
    if any(site.rpartition("@")[2].isdecimal() for site in request["sites"]):
        caution = "A position means the same only in pairs of one shape. Otherwise, set Positions to a span."
        body.insert(0, parts.message(caution, "caution"))
    return View(result.finding(), _fitted(result.figure()), body)


def _fitted(figure: go.Figure) -> go.Figure:
    """The card has a heading already."""
    return figure.update_layout(title_text="", margin={"t": 28, "b": 10}, height=figure.layout.height - 90)


# In the page's order, each with its heading.
CARDS: dict[str, tuple[str, Callable[[Calls, Request], View]]] = {
    "tokens": ("Tokens and surprisal", tokens),
    "sweep": ("Sweep: click a cell to look inside", sweep),
    "heads": ("The layer's heads", heads),
    "neurons": ("Its top neurons, estimated", neurons),
    "attention": ("The head's attention in the clean text", attention),
    "lens": ("Logit lens on the clean text", lens),
    "joint": ("The set, patched together", joint),
    "rest": ("The set on the rest of the file", rest),
}
