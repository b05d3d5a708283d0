"""A card shows the answer to the request in its store, and the progress until there is one."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, wait
from functools import partial, update_wrapper
from time import monotonic
from typing import Any

from dash import Dash, Input, Output, State, ctx, dcc, html, no_update

import interp
from interp.errors import InputError
from interp.explorer import parts
from interp.explorer.calls import Calls, Record
from interp.explorer.desk import Desk, Ticket
from interp.explorer.views import CARDS, Request, View
from interp.results import theme

# A poll is held for so many seconds, and so returns the moment that a job ends.
HELD = 0.5
PICKABLE = ("sweep", "heads", "neurons")
SHOWN = {
    "state": ("card", "data-state"),
    "status": ("status", "children"),
    "figure": ("graph", "figure"),
    "size": ("graph", "style"),
    "body": ("body", "children"),
    "pick": ("pick", "data"),
    "polls": ("timer", "max_intervals"),
}
BLANK = dict.fromkeys(SHOWN) | {"state": "empty", "figure": no_update, "size": {"display": "none"}, "polls": no_update}


def card(name: str) -> html.Section:
    buttons = [html.Button("Stop", id=f"{name}-stop", className="stop")]
    if name in PICKABLE:
        buttons.append(html.Button(id=f"{name}-add", className="add", hidden=True))
    graph = dcc.Graph(id=f"{name}-graph", config=theme.CONFIG, style={"display": "none"}, responsive=True)
    children = [
        html.Header([html.H2(CARDS[name][0]), *buttons]),
        html.Div(id=f"{name}-status"),
        html.Div(graph, className="figure"),
        html.Div(id=f"{name}-body", className="body"),
        dcc.Store(f"{name}-request"),
        dcc.Store(f"{name}-pick"),
        dcc.Interval(id=f"{name}-timer", interval=20, max_intervals=0),
    ]
    state: dict[str, Any] = {"data-state": "empty"}
    return html.Section(children, id=f"{name}-card", **state)


def attach(app: Dash, model: "interp.Model", records: Callable[[Request], Sequence[Record]]) -> None:
    """`records` gives the pairs that a request is about."""
    desk = app.server.extensions["desk"] = Desk()

    def follow(name: str, request: Request | None, polls: int | None, tab: str) -> dict[str, Any]:
        def work(progress: Callable[[float, int], None]) -> tuple[View, str]:
            calls = Calls(model, records(asked), progress)
            return CARDS[name][1](calls, asked), calls.python()

        if request is None:
            desk.forget((tab, name))
            return BLANK
        ticket = desk.ask((tab, name), asked := request, work)
        wait([ticket.future], HELD)
        if ticket.future.done() and not isinstance(ticket.future.exception(), CancelledError):
            desk.forget((tab, name), ticket)
            return BLANK | _outcome(ticket)
        # The timer is wound for one tick at a time, since Dash drops an answer that a newer poll overtakes.
        waiting = {"state": "busy", "status": _progress(ticket), "polls": (polls or 0) + 1}
        waiting["pick"] = None if ctx.triggered_id == f"{name}-request" else no_update
        return dict.fromkeys(SHOWN, no_update) | waiting

    # A callback for each card: Dash takes a shared one, set off again by a card's answer, for a loop.
    for name in CARDS:
        app.callback(
            output={key: Output(f"{name}-{part}", prop) for key, (part, prop) in SHOWN.items()},
            inputs=[Input(f"{name}-request", "data"), Input(f"{name}-timer", "n_intervals"), State("tab", "data")],
            prevent_initial_call=True,
        )(update_wrapper(partial(follow, name), follow))
        app.clientside_callback(
            "() => null",
            Output(f"{name}-request", "data", allow_duplicate=True),
            Input(f"{name}-stop", "n_clicks"),
            prevent_initial_call=True,
        )


def _progress(ticket: Ticket) -> html.P:
    if ticket.started is None:
        return html.P([html.Progress(), "Waiting for the model"], className="progress")
    seconds = f"{monotonic() - ticket.started:.0f} s"
    if ticket.total <= 1 and not ticket.done:
        return html.P([html.Progress(), seconds], className="progress")
    bar = html.Progress(value=str(ticket.done), max=ticket.total)
    done = f"{ticket.done:.0%}" if ticket.total == 1 else f"{int(ticket.done):,} of {ticket.total:,} pairs"
    return html.P([bar, f"{done}, {seconds}"], className="progress")


def _outcome(ticket: Ticket) -> dict[str, Any]:
    if error := ticket.future.exception():
        if not isinstance(error, InputError):
            logging.getLogger(__name__).error("A view failed.", exc_info=error)
        text = str(error) if isinstance(error, InputError) else f"This failed with {error!r}."
        return {"state": "failed", "status": parts.message(text, "mistake")}
    view, code = ticket.future.result()
    status = [parts.message(view.finding, "finding"), *(parts.message(text, "caution") for text in ticket.cautions)]
    shown = {"state": "done", "status": status, "body": [*view.body, parts.python(code)], "pick": view.pick}
    if view.figure is None:
        return shown
    layout = view.figure.layout
    return shown | {"figure": view.figure, "size": {"height": layout.height, "minWidth": layout.width}}
