"""Components that both pages show. Dash sets every string as text, never as markup."""

import logging
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
from dash import dcc, html

from interp.errors import InputError
from interp.explorer.terms import explained
from interp.plots import theme
from interp.results.description import STYLES, MarkedItem, MarkedToken
from interp.results.report import Table
from interp.results.text import number

# In nats. A pair with a smaller gap than this is scored almost alike on its two sides.
SMALL_GAP = 0.1


def table(shown: Table) -> html.Div:
    classes = ["number" if numeric else "" for numeric in shown.numeric]
    head = html.Tr(
        [html.Th(explained(name), className=kind) for name, kind in zip(shown.columns, classes, strict=True)]
    )
    rows = [
        html.Tr([html.Td(html.Bdi(cell), className=kind) for cell, kind in zip(row, classes, strict=True)])
        for row in shown.rows
    ]
    parts = [html.H3(shown.title), html.Div(html.Table([html.Thead(head), html.Tbody(rows)]), className="scroll")]
    if shown.total > len(rows):
        parts.append(html.P(f"The first {len(rows)} of {shown.total:,} rows.", className="note"))
    return html.Div(parts)


def marked(item: MarkedItem) -> html.Div:
    """Show the first item's tokens as the model saw them, under a heading with the key to their marks."""
    heading: list[Any] = [item.heading(f'"{item.id}"')]
    for mark in item.marks:
        heading += [" ", _marked_token(MarkedToken(mark, (mark,)))]
    lines: list[Any] = []
    for label, tokens in item.lines.items():
        lines += [html.Span(label), html.Bdi([_marked_token(token) for token in tokens])]
    return html.Div([html.P(heading, className="note"), html.Div(lines, className="lines")], className="marked")


def _marked_token(token: MarkedToken) -> html.Span:
    # The styles are those of the report and of a notebook. Dash takes them as a dictionary.
    style = dict(rule.split(":") for mark in token.marks for rule in STYLES[mark].split(";"))
    return html.Span(token.visible, style=style, title=" and ".join(token.marks))


def description(paragraph: str) -> html.Details:
    copy = dcc.Clipboard(content=paragraph, title="Copy")
    return html.Details([html.Summary("What was run"), copy, html.P(paragraph)], className="description")


def python(code: str) -> html.Details:
    copy = dcc.Clipboard(content=code, title="Copy")
    return html.Details([html.Summary("Python"), copy, html.Pre(code)], className="python")


def message(text: str, kind: str) -> html.P:
    """`kind` is "finding", "caution" or "mistake"."""
    children = explained(text) if kind == "finding" else text
    return html.P(children, className=kind, role="alert" if kind == "mistake" else "status")


def failure(error: BaseException) -> html.P:
    """Say why a view could not be made. An error that is not the user's mistake also goes to the log."""
    if isinstance(error, InputError):
        return message(str(error), "mistake")
    logging.getLogger(__name__).error("A view failed.", exc_info=error)
    return message(f"This failed with {error!r}.", "mistake")


def store(name: str, data: object) -> dcc.Store:
    """A store that is given None reports a change when the page loads, which would set off its callbacks."""
    return dcc.Store(name) if data is None else dcc.Store(name, data=data)


def note(text: str) -> html.P:
    return html.P(explained(text), className="note")


def without_title(figure: go.Figure) -> go.Figure:
    """Take off the figure's title, since the card has a heading already."""
    return figure.update_layout(title_text="", margin={"t": 28, "b": 10}, height=figure.layout.height - 90)


def next_tokens(patch: Any, runs: Sequence[str]) -> html.Div:
    """Show the metric and the likeliest next tokens in these runs of a patch of one item, side by side."""
    shown = []
    for run in runs:
        top = patch.next_tokens[patch.next_tokens["run"] == run]
        metric = html.B(number(patch.table[f"metric_{run}"].iloc[0]), title="The metric in this run")
        lines = [html.Div([html.H4(explained(f"{run} run")), metric])]
        for token, probability in zip(top["token"], top["probability"], strict=True):
            bar = {"background": f"linear-gradient(to right, {theme.colour(0, 0.25)} {probability:.1%}, transparent 0)"}
            lines.append(html.P([html.Bdi(theme.visible(token)), html.Span(f"{probability:.1%}")], style=bar))
        shown.append(html.Div(lines, className=run))
    return html.Div(shown, className="runs")


def cautions_on_gap(clean: float, corrupt: float) -> list[str]:
    """Warn of a pair whose log-probabilities in its `clean` and its `corrupt` run leave little to explain."""
    if not abs(clean - corrupt) < SMALL_GAP or clean == corrupt:
        return []
    return [
        f"The model scores the two texts almost alike: the gap is {number(clean - corrupt)} nats. So there is little "
        "to explain, and a share of that gap means little. Try another pair."
    ]
