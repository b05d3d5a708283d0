"""Components that both pages show. Dash sets every string as text, never as markup."""

import logging
from typing import Any

from dash import dcc, html

from interp.errors import InputError
from interp.results.description import STYLES, MarkedItem, MarkedToken
from interp.results.report import Table


def table(shown: Table) -> html.Div:
    classes = ["number" if numeric else "" for numeric in shown.numeric]
    head = html.Tr([html.Th(name, className=kind) for name, kind in zip(shown.columns, classes, strict=True)])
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
    return html.P(text, className=kind, role="alert" if kind == "mistake" else "status")


def failure(error: BaseException) -> html.P:
    """Say why a view could not be made. An error that is not the user's mistake also goes to the log."""
    if isinstance(error, InputError):
        return message(str(error), "mistake")
    logging.getLogger(__name__).error("A view failed.", exc_info=error)
    return message(f"This failed with {error!r}.", "mistake")
