"""A card shows the answer to the request in its store, and the progress until there is one."""

import re
import textwrap
from concurrent.futures import CancelledError, wait
from functools import partial, update_wrapper
from time import monotonic
from typing import Any

import flask
from dash import Dash, Input, Output, State, dcc, html, no_update

from interp.errors import InputError
from interp.explorer import files, form, widgets
from interp.explorer.calls import Calls, Request, Subject, View
from interp.explorer.views import CARDS
from interp.explorer.work_queue import ProgressReport, Ticket, WorkQueue
from interp.plots import theme
from interp.stimuli.pairs import SIDES

# A poll waits this long for the work, so that its answer is shown as soon as it is ready.
POLL_SECONDS = 0.5
MOST_KEPT = 64
USUAL_ROOM = 920
# The cards in whose figure a site can be clicked.
PICKABLE = ("explain", "sweep", "components", "heads", "neurons", "features")
# By name, the component and the property of each thing that a poll may set.
OUTPUTS = {
    "state": ("card", "data-state"),
    "heading": ("heading", "children"),
    "status": ("status", "children"),
    "settings": ("settings", "children"),
    "figure": ("graph", "figure"),
    "size": ("graph", "style"),
    "body": ("body", "children"),
    "footer": ("footer", "children"),
    "pick": ("pick", "data"),
    "polls": ("timer", "max_intervals"),
}
UNCHANGED = dict.fromkeys(OUTPUTS, no_update)
HIDDEN = {"display": "none"}
BLANK = UNCHANGED | dict.fromkeys(("status", "settings", "body", "footer")) | {"state": "empty", "size": HIDDEN}
FIGURE_CONFIG = theme.CONFIG | {"displayModeBar": False}


def card(name: str, request: Request | None, pick: str | None) -> html.Section:
    """Lay out a card. One that has a request asks for its answer as soon as it is shown."""
    stale = html.Span("out of date", id=f"{name}-stale", className="stale", hidden=True)
    header = [html.H2([html.Span(CARDS[name].heading, id=f"{name}-heading"), stale])]
    header.append(html.Button("Stop", id=f"{name}-stop", className="stop"))
    if name == "node":
        header.append(html.Button("Add to set", id="add", className="main"))
    keep = [html.Button(label, id=f"{name}-{action}", className="keep") for action, label in files.BUTTONS.items()]
    figure: dict[str, Any] = {}
    if name in PICKABLE:
        figure = {"tabIndex": "0", "role": "application", "aria-label": "Arrow keys pick a site, and Enter adds it"}
    graph = dcc.Graph(id=f"{name}-graph", config=FIGURE_CONFIG, style=HIDDEN, responsive=True)
    children = [
        html.Header(header),
        html.Div(keep, className="keeping"),
        html.Div(widgets.note(CARDS[name].key) if CARDS[name].key else None, className="key"),
        html.Div(graph, className="figure", **figure),
        html.Div(id=f"{name}-status", className="status"),
        html.Div(id=f"{name}-body", className="body"),
        html.P(id=f"{name}-settings", className="note settings"),
        html.Div(id=f"{name}-footer", className="footer"),
        widgets.store(f"{name}-request", request),
        widgets.store(f"{name}-pick", pick),
        dcc.Interval(id=f"{name}-timer", interval=20, max_intervals=0 if request is None else 1),
    ]
    state: dict[str, Any] = {"data-state": "empty"}
    return html.Section(children, id=f"{name}-card", **state)


def attach(app: Dash, subject: Subject, recent: files.RecentViews) -> None:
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

        # The width of the page's panes is no part of a request, since the same address may open in any window.
        room = flask.request.headers.get("X-Room", USUAL_ROOM, type=int)

        def work(progress: ProgressReport) -> tuple[View, Calls]:
            records = form.records_for(request, loaded, subject)
            # A node's edges are those of the tab's graph, which is not computed again for each click.
            calls = Calls(subject, records, progress, recent.get((tab, "explain")) if name == "node" else None)
            view = CARDS[name].make_view(calls, {**request, "room": room})
            recent.pop((tab, name), None)
            recent[tab, name] = calls
            for oldest in list(recent)[:-MOST_KEPT]:
                recent.pop(oldest, None)
            return view, calls

        ticket = queue.ask((tab, name), request, work)
        wait([ticket.future], POLL_SECONDS)
        about = {"heading": CARDS[name].heading, "settings": _settings(request)}
        if ticket.future.done() and not isinstance(ticket.future.exception(), CancelledError):
            queue.forget((tab, name), ticket)
            # What the user has picked is kept.
            outcome = _outcome(ticket, is_narrow=CARDS[name].pane == "side" or name == "components")
            return BLANK | about | outcome | ({"pick": no_update} if pick else {})
        # The timer is allowed one more tick at a time, since Dash drops an answer that a newer poll overtakes.
        return UNCHANGED | about | {"state": "busy", "status": _progress(ticket), "polls": (polls or 0) + 1}

    # A callback for each card: Dash takes a shared one, set off again by a card's answer, for a loop.
    for name in CARDS:
        app.callback(
            output={key: Output(f"{name}-{part}", prop) for key, (part, prop) in OUTPUTS.items()},
            inputs=[Input(f"{name}-request", "data"), Input(f"{name}-timer", "n_intervals")],
            state=[State(store, "data") for store in ("tab", f"{name}-pick", "loaded")],
        )(update_wrapper(partial(poll, name), poll))
        app.clientside_callback(
            "(_, request) => ({...request, stopped: true})",
            Output(f"{name}-request", "data", allow_duplicate=True),
            Input(f"{name}-stop", "n_clicks"),
            State(f"{name}-request", "data"),
        )


def _unanswered(request: Request) -> dict[str, Any]:
    if request.get("mistake"):
        return {"state": "failed", "status": widgets.message(request["mistake"], "mistake")}
    stopped = widgets.message("Stopped. The model is free once its current chunk ends.", "caution")
    return {"state": "stopped", "status": stopped, "settings": _settings(request)}


def _settings(request: Request) -> str:
    chosen = request["form"]
    named = [f"{name} {chosen[name]}" for name in (*form.CHOICES, "positions") if name in chosen]
    named += [f"{name} {request[name]}" for name in ("layer", "at") if request.get(name) is not None]
    texts = [textwrap.shorten(chosen[side], 70, placeholder=" …") for side in SIDES if chosen.get(side)]
    return " · ".join([" / ".join(texts), *named]).strip(" ·")


def _progress(ticket: Ticket) -> html.P:
    if ticket.started is None:
        return html.P([html.Progress(), "Waiting for the model"], className="progress")
    seconds = f"{monotonic() - ticket.started:.0f} s"
    if ticket.total <= 1 and ticket.done in (0, 1):
        return html.P([html.Progress(), seconds], className="progress")
    bar = html.Progress(value=str(ticket.done), max=ticket.total)
    done = f"{ticket.done:.0%}" if ticket.total == 1 else f"{int(ticket.done):,} of {ticket.total:,} pairs"
    return html.P([bar, f"{done}, {seconds}"], className="progress")


def _reworded(message: str) -> str:
    """Reword a reader's message for the form, which has no list, no rows, no join= and no columns=."""
    text = re.sub(r"^the list, row \d+ \(id (.*?)\)", r"Pair \1", message.removeprefix("the list, row 1 (id 1): "))
    text = re.sub(r'Pass join="" for the first .*', 'Set "Space before the answer" to no or to yes.', text)
    text = re.sub(r'Add a column "corrupt", or map yours with columns=.*', "Fill in the corrupt text.", text)
    return files.for_the_page(re.sub(r"^[a-z](?![\w:]*\.\d)", lambda letter: letter[0].upper(), text))


def _outcome(ticket: Ticket, is_narrow: bool) -> dict[str, Any]:
    if error := ticket.future.exception():
        reworded = InputError(_reworded(str(error))) if isinstance(error, InputError) else error
        return {"state": "failed", "status": widgets.failure(reworded)}
    view, calls = ticket.future.result()
    status: list[Any] = [widgets.message(_reworded(text), "caution") for text in (*view.cautions, *ticket.cautions)]
    status += [widgets.message(view.finding, "finding")] if view.finding else []
    footer: list[Any] = [widgets.description(calls.result.paragraph()), widgets.python(calls.python())]
    if item := calls.result.marked_item:
        marked = widgets.marked(item)
        footer.insert(0, html.Details([html.Summary("The item"), marked]) if is_narrow else marked)
    shown = {"state": "done", "status": status, "body": view.body, "footer": footer}
    shown |= {part: value for part, value in (("pick", view.pick), ("heading", view.heading)) if value}
    if view.figure is None:
        return shown
    layout = view.figure.layout
    size = {"height": layout.height, "minWidth": layout.width}
    # A graph is drawn in pixels, so it must not be stretched.
    return shown | {
        "figure": view.figure,
        "size": size | {"width": layout.width} if "graph" in (layout.meta or {}) else size,
    }
