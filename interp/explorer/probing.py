"""The page for a model: which click asks which card for what. A tab keeps all of its state in the browser."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from uuid import uuid4

from dash import Dash, Input, Output, State, ctx, dcc, html, no_update

import interp
from interp.errors import InputError
from interp.explorer import cards, form
from interp.explorer.calls import Record
from interp.explorer.cards import PICKABLE
from interp.explorer.views import CARDS, Request
from interp.stimuli.pairs import Pair

ASKED_BY_BUTTON = ("tokens", "sweep", "joint", "rest")
WARM_UP = [{"clean": "So it is a", "corrupt": "So it was a", "answer": "start"}]
WELCOME = "Type two texts that differ in one respect, and what should follow the clean one. Then press Sweep."


def attach(app: Dash, model: "interp.Model", pairs: Sequence[Pair]) -> None:
    def layout() -> html.Div:
        main = html.Main([html.P(WELCOME, className="welcome"), *map(cards.card, CARDS)])
        stores = [dcc.Store("tab", data=uuid4().hex), dcc.Store("filled")]
        return html.Div([form.side_bar(model, pairs), main, *stores], className="page")

    def records(request: Request) -> list[Record]:
        if not (request["pair"]["clean"] + request["pair"]["corrupt"]).strip():
            raise InputError("Type a clean and a corrupt text first.")
        if request.get("sites") == []:
            raise InputError("The set is empty. Click a cell, a head or a neuron, and add it.")
        if "seen" not in request:
            return [request["pair"]]
        return _unseen(pairs, request["pair"], request["seen"])

    # A model's first calls import modules and check replay for seconds, which no click should wait for.
    interp.score(model, WARM_UP, progress=False)
    interp.sweep(model, WARM_UP, layers=0, progress=False).figure()
    app.layout = layout
    cards.attach(app, model, records)
    _attach_form(app, pairs)
    _attach_picks(app)
    _attach_drilling(app)


def _unseen(pairs: Sequence[Pair], record: Record, group: str | None) -> list[Record]:
    """The pairs outside the group that was picked, and outside any that has the explored texts."""
    seen = {group} | {
        pair.group for pair in pairs if {pair.clean, pair.corrupt} == {record["clean"], record["corrupt"]}
    }
    if not (others := [pair.record() for pair in pairs if pair.group not in seen]):
        raise InputError("The file has no pair outside this pair's group, so there is nothing to test on.")
    return list(others)


def _attach_form(app: Dash, pairs: Sequence[Pair]) -> None:
    app.clientside_callback("kind => kind + '-kind'", Output("texts", "className"), Input("kind", "value"))

    @app.callback(
        [Output("filled", "data"), Output("kind", "value"), *(Output(name, "value") for name in form.FIELDS)],
        Input("picked", "value"),
    )
    def fill(picked: int | None) -> Any:
        return no_update if picked is None else [picked, pairs[picked].kind, *form.texts_of(pairs[picked]).values()]

    @app.callback(
        output={card: Output(f"{card}-request", "data") for card in ASKED_BY_BUTTON},
        inputs={
            "_clicks": [
                Input("filled", "data"),
                *(Input(name, "n_clicks") for name in ("read", "sweep", "joint", "rest")),
            ],
            "texts": {name: State(name, "value") for name in form.FIELDS},
            "chosen": {name: State(name, "value") for name in (*form.CHOICES, "kind", "picked", "sites", "positions")},
            "shown": State("tokens-request", "data"),
        },
        prevent_initial_call=True,
    )
    def ask(_clicks: object, texts: dict[str, str], chosen: dict[str, Any], shown: Request | None) -> dict[str, Any]:
        picked = None if chosen["picked"] is None else pairs[chosen["picked"]]
        about = {"pair": form.record_of(chosen["kind"], dict(texts), picked)}
        patching = about | {"options": {name: chosen[name] for name in ("direction", "metric")}}
        together = patching | {"sites": _placed(chosen["sites"], chosen["positions"])}
        asked = {
            "read": {"tokens": about},
            "sweep": {"sweep": patching | {name: chosen[name] for name in ("site", "method")}},
            "joint": {"joint": together},
            "rest": {"rest": together | {"seen": picked and picked.group}},
        }
        # No card may go on showing an earlier pair.
        others = (
            dict.fromkeys(ASKED_BY_BUTTON, no_update)
            if shown == about
            else dict.fromkeys(ASKED_BY_BUTTON) | {"tokens": about}
        )
        return others | asked.get(ctx.triggered_id, {})


def _placed(sites: list[str], at: str) -> list[str]:
    if at == form.AS_CLICKED:
        return sites
    return list(dict.fromkeys(str(replace(interp.Site.parse(site), at=at)) for site in sites))


def _attach_picks(app: Dash) -> None:
    for card in PICKABLE:
        app.clientside_callback(
            "(click, request, pick) => interp.clicked(click.points[0], request, pick)",
            Output(f"{card}-pick", "data", allow_duplicate=True),
            Input(f"{card}-graph", "clickData"),
            State(f"{card}-request", "data"),
            State(f"{card}-pick", "data"),
            prevent_initial_call=True,
        )
        app.clientside_callback(
            "(pick, figure) => [`Add ${pick}`, !pick, interp.outlined(figure, pick)]",
            Output(f"{card}-add", "children"),
            Output(f"{card}-add", "hidden"),
            Output(f"{card}-graph", "figure", allow_duplicate=True),
            Input(f"{card}-pick", "data"),
            State(f"{card}-graph", "figure"),
            prevent_initial_call=True,
        )

    @app.callback(
        Output("sites", "options"),
        Output("sites", "value"),
        inputs={
            "_clicks": [*(Input(f"{card}-add", "n_clicks") for card in PICKABLE), Input("clear", "n_clicks")],
            "picks": {card: State(f"{card}-pick", "data") for card in PICKABLE},
            "lists": [State("sites", "options"), State("sites", "value")],
        },
        prevent_initial_call=True,
    )
    def collect(_clicks: object, picks: dict[str, str], lists: list[list[str]]) -> list[list[str]]:
        if ctx.triggered_id == "clear":
            return [[], []]
        pick = picks[ctx.triggered_id.removesuffix("-add")]
        return [list(dict.fromkeys([*sites, pick])) for sites in lists]


def _attach_drilling(app: Dash) -> None:
    @app.callback(
        [Output(f"{card}-request", "data") for card in ("heads", "neurons", "lens")],
        Input("sweep-pick", "data"),
        State("sweep-request", "data"),
        State("lens-request", "data"),
        prevent_initial_call=True,
    )
    def look_into_cell(pick: str | None, swept: Request | None, lens: Request | None) -> list[Any]:
        if pick is None or swept is None:
            return [None if lens else no_update] * 3
        inside, about = _inside(pick, swept) | {"options": swept["options"]}, {"pair": swept["pair"]}
        return [inside, inside, no_update if lens == about else about]

    @app.callback(
        Output("attention-request", "data"),
        Input("heads-pick", "data"),
        State("heads-request", "data"),
        prevent_initial_call=True,
    )
    def look_into_head(pick: str | None, heads: Request | None) -> Request | None:
        return _inside(pick, heads) if pick and heads else None


def _inside(pick: str, request: Request) -> dict[str, Any]:
    site = interp.Site.parse(pick)
    return {"pair": request["pair"], "layer": site.layer, "unit": site.unit, "at": site.at}
