"""A card shows the answer to the request in its store, and the progress until there is one."""

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, wait
from functools import partial, update_wrapper
from time import monotonic
from typing import Any

import flask
from dash import Dash, Input, Output, State, ctx, dcc, html, no_update

import interp
from interp.errors import InputError
from interp.explorer import exporting, widgets
from interp.explorer.calls import Calls
from interp.explorer.views import CARDS, Request, View
from interp.explorer.work_queue import ProgressReport, Ticket, WorkQueue
from interp.plots import theme
from interp.stimuli.items import Record

# A poll waits this long for the work, so that its answer is shown as soon as it is ready.
POLL_SECONDS = 0.5
# The cards in whose figure a site can be clicked.
PICKABLE = ("sweep", "heads", "neurons")
# By name, the component and the property of each thing that a poll may set.
OUTPUTS = {
    "state": ("card", "data-state"),
    "status": ("status", "children"),
    "settings": ("settings", "children"),
    "figure": ("graph", "figure"),
    "size": ("graph", "style"),
    "body": ("body", "children"),
    "pick": ("pick", "data"),
    "polls": ("timer", "max_intervals"),
}
BLANK = dict.fromkeys(OUTPUTS) | {
    "state": "empty",
    "figure": no_update,
    "size": {"display": "none"},
    "polls": no_update,
}


def card(name: str, request: Request | None, pick: str | None) -> html.Section:
    """Lay out a card. One that has a request asks for its answer as soon as it is shown."""
    buttons = [html.Button("Stop", id=f"{name}-stop", className="stop"), *exporting.buttons(name)]
    figure: dict[str, Any] = {}
    if name in PICKABLE:
        buttons.append(html.Button(id=f"{name}-add", className="add", hidden=True))
        figure = {"tabIndex": "0", "role": "application", "aria-label": "Arrow keys pick a cell, and Enter adds it"}
    graph = dcc.Graph(id=f"{name}-graph", config=theme.CONFIG, style={"display": "none"}, responsive=True)
    stale = html.Span("out of date", id=f"{name}-stale", className="stale", hidden=True)
    children = [
        html.Header([html.H2([CARDS[name].heading, stale]), *buttons]),
        html.P(id=f"{name}-settings", className="note settings"),
        html.Div(id=f"{name}-status"),
        html.Div(graph, className="figure", **figure),
        html.Div(id=f"{name}-body", className="body"),
        dcc.Store(f"{name}-request", data=request),
        dcc.Store(f"{name}-pick", data=pick),
        dcc.Interval(id=f"{name}-timer", interval=20, max_intervals=0 if request is None else 1),
    ]
    state: dict[str, Any] = {"data-state": "empty"}
    return html.Section(children, id=f"{name}-card", **state)


def attach(
    app: Dash,
    model: "interp.Model",
    bases: Mapping[int | None, Any],
    results: exporting.RecentResults,
    records: Callable[[Request, Any], Sequence[Record]],
) -> None:
    """`records` gives the pairs that a request is about, given those that were loaded in the page."""
    queue = app.server.extensions["queue"] = WorkQueue()

    @app.server.post("/leave")
    def leave() -> str:
        """A tab that is closed or reloaded no longer waits for its work."""
        for name in CARDS:
            queue.forget((flask.request.get_data(as_text=True), name))
        return ""

    def poll(
        name: str, request: Request | None, polls: int | None, tab: str, pick: str | None, loaded: Any
    ) -> dict[str, Any]:
        if request is None or request.get("stopped") or request.get("mistake"):
            queue.forget((tab, name))
            return BLANK if request is None else BLANK | _unanswered(request)

        def work(progress: ProgressReport) -> tuple[View, Calls]:
            calls = Calls(model, records(request, loaded), progress, bases)
            return CARDS[name].make_view(calls, request), calls

        ticket = queue.ask((tab, name), request, work)
        wait([ticket.future], POLL_SECONDS)
        is_new = f"{name}-request.data" in ctx.triggered_prop_ids
        if ticket.future.done() and not isinstance(ticket.future.exception(), CancelledError):
            queue.forget((tab, name), ticket)
            shown = BLANK | _outcome(ticket) | {"settings": _settings(request)}
            if shown["state"] == "done":
                _, calls = ticket.future.result()
                results.put((tab, name), calls.result)
            if pick and not is_new:
                # A reloaded page keeps the pick that its address held.
                shown["pick"] = pick
            return shown
        # The timer is allowed one more tick at a time, since Dash drops an answer that a newer poll overtakes.
        waiting = {"state": "busy", "status": _progress(ticket), "polls": (polls or 0) + 1}
        waiting |= {"pick": None if is_new else no_update, "settings": _settings(request)}
        return dict.fromkeys(OUTPUTS, no_update) | waiting

    # A callback for each card: Dash takes a shared one, set off again by a card's answer, for a loop.
    for name in CARDS:
        app.callback(
            output={key: Output(f"{name}-{part}", prop) for key, (part, prop) in OUTPUTS.items()},
            inputs=[
                Input(f"{name}-request", "data"),
                Input(f"{name}-timer", "n_intervals"),
                *(State(store, "data") for store in ("tab", f"{name}-pick", "loaded")),
            ],
            prevent_initial_call=True,
        )(update_wrapper(partial(poll, name), poll))
        app.clientside_callback(
            "(_, request) => ({...request, stopped: true})",
            Output(f"{name}-request", "data", allow_duplicate=True),
            Input(f"{name}-stop", "n_clicks"),
            State(f"{name}-request", "data"),
            prevent_initial_call=True,
        )


def _unanswered(request: Request) -> dict[str, Any]:
    if request.get("mistake"):
        return {"state": "failed", "status": widgets.message(request["mistake"], "mistake")}
    stopped = widgets.message("Stopped. The model is free once its current chunk ends.", "caution")
    return {"state": "stopped", "status": stopped, "settings": _settings(request)}


def _settings(request: Request) -> str:
    form = request["form"]
    named = [f"{name} {form[name]}" for name in ("site", "method", "direction", "metric", "positions") if name in form]
    named += [f"{name} {request[name]}" for name in ("layer", "at") if request.get(name) is not None]
    texts = [textwrap.shorten(form[side], 70, placeholder=" …") for side in ("clean", "corrupt") if side in form]
    return " · ".join([" / ".join(texts), *named]).strip(" ·")


def _progress(ticket: Ticket) -> html.P:
    if ticket.started is None:
        return html.P([html.Progress(), "Waiting for the model"], className="progress")
    seconds = f"{monotonic() - ticket.started:.0f} s"
    if ticket.total <= 1 and not ticket.done:
        return html.P([html.Progress(), seconds], className="progress")
    bar = html.Progress(value=str(ticket.done), max=ticket.total)
    done = f"{ticket.done:.0%}" if ticket.total == 1 else f"{int(ticket.done):,} of {ticket.total:,} pairs"
    return html.P([bar, f"{done}, {seconds}"], className="progress")


def _reworded(message: str) -> str:
    """Reword a reader's message for the form, which has no list, no rows and no join=."""
    text = re.sub(r"^the list, row \d+ \(id (.*?)\)", r"Pair \1", message.removeprefix("the list, row 1 (id 1): "))
    text = re.sub(r'Pass join="" for the first .*', 'Set "Space before the answer" to no or to yes.', text)
    return text[:1].upper() + text[1:]


def _outcome(ticket: Ticket) -> dict[str, Any]:
    if error := ticket.future.exception():
        reworded = InputError(_reworded(str(error))) if isinstance(error, InputError) else error
        return {"state": "failed", "status": widgets.failure(reworded)}
    view, calls = ticket.future.result()
    status = [
        widgets.message(view.finding, "finding"),
        *(widgets.message(_reworded(text), "caution") for text in ticket.cautions),
    ]
    if item := calls.result.marked_item:
        status.insert(1, widgets.marked(item))
    body = [*view.body, widgets.description(calls.result.paragraph()), widgets.python(calls.python())]
    shown = {"state": "done", "status": status, "body": body, "pick": view.pick}
    if view.figure is None:
        return shown
    layout = view.figure.layout
    return shown | {"figure": view.figure, "size": {"height": layout.height, "minWidth": layout.width}}
