"""The page for a model: which click asks which card for what. A tab keeps all of its state in its address."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from dash import Dash, Input, Output, State, ctx, dcc, html, no_update

import interp
from interp.engine.selection import bases_in
from interp.errors import InputError
from interp.explorer import cards, files, form, widgets
from interp.explorer.cards import PICKABLE
from interp.explorer.views import CARDS, INSIDE_A_CELL, Request
from interp.stimuli.items import Record
from interp.stimuli.pairs import Pair

# For each button of the side bar, the card that it fills.
ASKED_BY = {"read": "tokens", "sweep": "sweep", "joint": "joint", "rest": "rest"}
WARM_UP = [{"clean": "So it is a", "corrupt": "So it was a", "answer": "start"}]
WELCOME = "Type two texts that differ in one respect, and what should follow the clean one. Then press Sweep."
UNREADABLE = "The work in this address could not be read, perhaps as its end was cut off. The page starts anew."


def attach(app: Dash, model: "interp.Model", served: Sequence[Pair], out: Path, basis: Any) -> None:
    bases = bases_in(basis)

    @app.callback(Output("root", "children"), Input("address", "hash"), prevent_initial_call=False)
    def page(fragment: str | None) -> html.Div:
        state, was_read = form.state_in(fragment, served)
        shown = [cards.card(name, state[f"{name}-request"], state[f"{name}-pick"]) for name in CARDS]
        notes = [html.P(WELCOME, className="welcome")]
        if not was_read:
            notes.append(widgets.message(UNREADABLE, "mistake"))
        tab = uuid4().hex
        stores = [dcc.Store(name, data=state[name]) for name in form.TAB_STORES]
        stores += [dcc.Store("tab", data=tab), dcc.Store("filled"), dcc.Download("download")]
        # Dash does not call the callback that writes the address when the page loads, so one tick of this timer does.
        stores.append(dcc.Interval(id="started", interval=20, max_intervals=1))
        side = form.side_bar(model, form.pairs_in(state["loaded"], served), state)
        return html.Div([side, html.Main([*notes, *shown]), *stores], className="page", key=tab)

    # A model's first calls import modules and check replay for seconds, which no click should wait for.
    interp.score(model, WARM_UP, progress=False)
    interp.sweep(model, WARM_UP, layers=0, progress=False).figure()
    app.layout = html.Div([dcc.Location("address"), html.Div(id="root")])
    results: files.RecentResults = {}
    cards.attach(app, model, bases, results, served)
    files.attach_export(app, results, out)
    files.attach_upload(app)
    # Every change of the tab's state is written into its address, and marks the cards that it puts out of date.
    parts = form.ADDRESS_PARTS | {"tab": ("tab", "data")}
    app.clientside_callback(
        f"(...values) => interp.remembered({json.dumps(list(parts))}, {json.dumps(list(CARDS))}, values)",
        [Output(f"{card}-stale", "hidden") for card in CARDS],
        [Input(*part) for part in (*parts.values(), ("started", "n_intervals"))],
        prevent_initial_call=False,
    )
    _attach_form(app, served)
    _attach_picks(app)
    _attach_set(app)
    _attach_looking_inside(app, bool(bases))


def _attach_form(app: Dash, served: Sequence[Pair]) -> None:
    app.clientside_callback("kind => kind + '-kind'", Output("texts", "className"), Input("kind", "value"))

    @app.callback(
        [Output("filled", "data"), Output("kind", "value"), *(Output(name, "value") for name in form.FIELDS)],
        [Input("picked", "value"), Input("picked", "options"), State("loaded", "data")],
    )
    def fill(picked: int | None, _listed: object, loaded: Sequence[Record] | None) -> Any:
        if picked is None:
            return no_update
        pair = form.pairs_in(loaded, served)[picked]
        return [uuid4().hex, pair.kind, *form.field_texts(pair).values()]

    @app.callback(
        output={"seen": Output("seen", "data")}
        | {card: Output(f"{card}-request", "data") for card in ASKED_BY.values()},
        inputs={
            "_clicks": [Input("filled", "data"), *(Input(name, "n_clicks") for name in ASKED_BY)],
            "values": {name: State(name, "value") for name in form.CONTROLS},
            "stored": {name: State(name, "data") for name in (*form.TAB_STORES, "tokens-request")},
        },
    )
    def ask(_clicks: object, values: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
        picked = None if values["picked"] is None else form.pairs_in(stored["loaded"], served)[values["picked"]]
        card = ASKED_BY.get(ctx.triggered_id, "tokens")
        tokens = form.request("tokens", values | stored, picked)
        # The picked pair counts as seen too, since the one in the form may be an edited copy of it.
        sightings = [] if "mistake" in tokens else [form.sighting(values["kind"], values)]
        if picked:
            sightings.append(form.sighting(picked.kind, form.field_texts(picked)))
        seen = list(stored["seen"])
        for sighting in sightings:
            if sighting not in seen:
                seen.append(sighting)
        request = form.request(card, values | stored | {"seen": seen}, picked)
        if card in ("joint", "rest"):
            request["origins"] = {site: stored["origins"].get(site) for site in values["sites"]}
        is_shown = "mistake" in tokens or tokens == stored["tokens-request"]
        unchanged = dict.fromkeys(ASKED_BY.values(), no_update)
        return unchanged | {"seen": seen, "tokens": no_update if is_shown else tokens} | {card: request}


def _attach_picks(app: Dash) -> None:
    """A click in a figure picks a site. The pick is outlined, and a button offers to add it to the set."""
    on_click = "(click, figure) => interp.clicked(click.points[0], figure) ?? dash_clientside.no_update"
    on_pick = "(pick, figure) => [`Add ${pick}`, !pick, interp.outlined(figure, pick)]"
    for card in PICKABLE:
        graph, pick, add = f"{card}-graph", f"{card}-pick", f"{card}-add"
        new_pick, new_figure = Output(pick, "data", allow_duplicate=True), Output(graph, "figure", allow_duplicate=True)
        button, figure = [Output(add, "children"), Output(add, "hidden")], State(graph, "figure")
        app.clientside_callback(on_click, new_pick, Input(graph, "clickData"), figure)
        app.clientside_callback(on_pick, *button, new_figure, Input(pick, "data"), figure)


def _attach_set(app: Dash) -> None:
    buttons = ["clear", *(f"{card}-add" for card in PICKABLE)]

    @app.callback(
        [Output("sites", "options"), Output("sites", "value"), Output("origins", "data")],
        [Output("typed", "value"), Output("typed-status", "children")],
        inputs={
            "_clicks": [Input("typed", "n_submit"), *(Input(button, "n_clicks") for button in buttons)],
            "picks": {card: [State(f"{card}-pick", "data"), State(f"{card}-request", "data")] for card in PICKABLE},
            "current": [State("sites", "options"), State("sites", "value"), State("origins", "data")],
            "typed": State("typed", "value"),
        },
    )
    def collect(_clicks: object, picks: dict[str, Any], current: list[Any], typed: str) -> Any:
        if ctx.triggered_id == "clear":
            return [], [], {}, no_update, None
        if ctx.triggered_id == "typed":
            # A typed position is a number in whichever text is patched, so it belongs to no pair.
            origin = None
            if typed.strip().startswith("["):  # Sites may be pasted as a Python list.
                typed = typed.strip()[1:].removesuffix("]")
            try:
                new = [str(interp.Site.parse(site)) for site in re.findall(r"""[^\s,;"']+""", typed)]
            except InputError as error:
                return *[no_update] * 4, widgets.message(str(error), "mistake")
        else:
            pick, request = picks[ctx.triggered_id.removesuffix("-add")]
            new, origin = [pick], {"pair": request["pair"], "direction": request["form"]["direction"]}
        listed, ticked, origins = current
        listed, ticked = list(dict.fromkeys([*listed, *new])), list(dict.fromkeys([*ticked, *new]))
        typed_text = "" if ctx.triggered_id == "typed" else no_update
        return listed, ticked, origins | dict.fromkeys(new, origin), typed_text, None


def _attach_looking_inside(app: Dash, has_basis: bool) -> None:
    inside_a_cell = (*INSIDE_A_CELL, "features") if has_basis else INSIDE_A_CELL
    for parent, inner in (("sweep", inside_a_cell), ("heads", ("attention",))):

        @app.callback(
            [Output(f"{card}-request", "data") for card in inner],
            [Input(f"{parent}-pick", "data"), State(f"{parent}-request", "data")],
            [State(f"{card}-request", "data") for card in inner],
        )
        def look_inside(
            pick: str | None, outer: Request | None, *shown: Request | None, inner: Sequence[str] = inner
        ) -> list[Any]:
            asked = [_inner_request(card, pick, outer) if pick and outer else None for card in inner]
            return [no_update if new == old else new for new, old in zip(asked, shown, strict=True)]


def _inner_request(card: str, pick: str, outer: Request) -> dict[str, Any]:
    """Make the request of a card that looks inside the site that was picked in the `outer` card."""
    site = interp.Site.parse(pick)
    # Attention and the lens patch nothing, but a position is one of the run that was patched.
    unused = ("site", "method", "direction", "metric") if card in ("attention", "lens") else ("site", "method")
    settings = {name: value for name, value in outer["form"].items() if name not in unused}
    request = {"pair": outer["pair"], "form": settings, "at": site.at, "patched": outer["form"]["direction"]}
    if card != "lens":
        request |= {"layer": site.layer, "unit": site.unit}
    if card == "features":
        request["site"] = site.name
    return request
