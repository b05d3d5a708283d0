"""The page for a model: which click asks which card for what."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from dash import Dash, Input, Output, State, ctx, dcc, html, no_update

import interp
from interp.backend.sites import in_encoder, kind_of
from interp.errors import InputError
from interp.explorer import address, cards, examples, files, form, layout, widgets
from interp.explorer.calls import Request, Subject, feature_name
from interp.explorer.views import CARDS
from interp.results.meta import digest
from interp.stimuli.items import Record

# For each pane, the card that shows a pair as soon as it is picked.
SHOWN_AT_ONCE = {"graph": "explain", "heatmap": "sweep", "tokens": "tokens", "set": "tokens"}
# For each kind of cell, the cards that look inside it, besides those that every cell has.
INSIDE = {"attn_out": ("heads",), "head": ("heads",), "mlp_out": ("neurons",)}
INSIDE |= {"cross_out": ("heads",), "cross_head": ("heads",)}
UNDER_THE_SWEEP = ("components", "heads", "neurons", "features", "lens")
# A pick stands for the same site for as long as these parts of its card's form stay the same.
KEEPS_A_PICK = (*form.FIELDS, "kind", "site", "direction", "units", "nodes")
WARM_UP = [{"clean": "So it is a", "corrupt": "So it was a", "answer": "start"}]


def attach(app: Dash, subject: Subject, out: Path) -> None:
    # A model's first calls import modules and check replay for seconds, which no click should wait for.
    warm_up = interp.sweep(subject.model, WARM_UP, layers=0, progress=False)
    warm_up.figure()
    first = examples.first_with_a_gap(subject.model, subject.pairs)
    site = next(iter(form.choices_for(subject)["site"]))
    start = address.Start(_model_in_words(warm_up), subject.pairs, first, subject.has_graph, site)

    @app.callback(Output("root", "children"), Input("address", "hash"), prevent_initial_call=False)
    def page(fragment: str | None) -> html.Div:
        state, notices = start.state_in(fragment)
        tab = uuid4().hex
        stores = [widgets.store(name, state[name]) for name in address.TAB_STORES]
        stores += [dcc.Store("tab", data=tab), dcc.Store("filled")]
        # Dash does not call the callback that writes the address when the page loads, so one tick of this timer does.
        stores.append(dcc.Interval(id="started", interval=20, max_intervals=1))
        return html.Div([*layout.page(subject, state, notices), *stores], className="model-page", key=tab)

    app.layout = html.Div([dcc.Location("address"), html.Div(id="root")])
    recent: files.RecentViews = {}
    cards.attach(app, subject, recent)
    files.attach_export(app, recent, out)
    files.attach_upload(app)
    # Every change of the tab's state is written into its address, and marks the cards that it puts out of date.
    parts = address.PARTS | {"tab": ("tab", "data")}
    app.clientside_callback(
        f"(...values) => interp.remembered({json.dumps(list(parts))}, {json.dumps(list(CARDS))}, values)",
        [Output(f"{card}-stale", "hidden") for card in CARDS],
        [Input(*part) for part in (*parts.values(), ("started", "n_intervals"))],
        prevent_initial_call=False,
    )
    app.clientside_callback("pane => interp.opened(pane)", Output("main", "className"), Input("pane", "value"))
    app.clientside_callback("kind => kind + '-kind'", Output("texts", "className"), Input("kind", "value"))
    _attach_filling(app, subject)
    _attach_asking(app, subject)
    _attach_picks(app)
    _attach_looking_inside(app, subject)
    _attach_set(app, subject)


def _model_in_words(result: "interp.Result") -> str:
    """Name the model that made a result, with a mark that tells it from another of the same name."""
    made = result.provenance
    mark = digest(repr([made.revision, made.weights, made.dtype, made.bos, made.chat, made.edits]))
    return f"{result.model_name} ({made.dtype}, fingerprint {mark[:6]})"


def _attach_filling(app: Dash, subject: Subject) -> None:
    """The form is filled from a pair that is picked, or from the first of a file that is loaded, or it is emptied."""

    @app.callback(
        output={
            "fields": {name: Output(name, "value") for name in (*form.FIELDS, "kind")},
            "menu": {part: Output("picker", part) for part in ("value", "options", "placeholder")},
            "positions": Output("positions", "options"),
            "picked": Output("picked", "data"),
            "filled": Output("filled", "data"),
        },
        inputs=[Input("picker", "value"), Input("loaded", "data"), Input("new", "n_clicks")],
        state=[State("positions", "value")],
    )
    def fill(chosen: int | None, loaded: Sequence[Record] | None, _clicks: int, position: str) -> dict[str, Any]:
        pairs = form.pairs_in(loaded, subject.pairs)
        picked = {"picker": chosen, "loaded": 0, "new": None}[ctx.triggered_id]
        pair = None if picked is None else pairs[picked]
        texts = dict.fromkeys(form.FIELDS, "") if pair is None else form.field_texts(pair)
        listed = layout.picker_options(pairs) if ctx.triggered_id == "loaded" else no_update
        return {
            "fields": texts | {"kind": "prompt" if pair is None else form.kind_of(pair)},
            "menu": {"value": None, "options": listed, "placeholder": layout.pair_label(pair)},
            "positions": layout.position_options(pairs, position),
            "picked": picked,
            "filled": no_update if pair is None else uuid4().hex,
        }


def _attach_asking(app: Dash, subject: Subject) -> None:
    """Each button has the name of the card that it asks for. A new pair, or a menu of the graph, needs no button."""
    answered = [f"{card}-request" for card in form.SETTINGS]
    picks = ["explain-pick", "sweep-pick", "components-pick", "node-request"]

    @app.callback(
        output={name: Output(name, "data", allow_duplicate=True) for name in ("seen", *answered, *picks)},
        inputs={
            "_clicks": [Input("filled", "data"), *(Input(card, "n_clicks") for card in form.SETTINGS)],
            "_menus": [Input(name, "value") for name in form.SETTINGS["explain"]],
            "values": {name: State(name, "value") for name in form.CONTROLS},
            "stored": {name: State(name, "data") for name in (*address.TAB_STORES, *answered, *picks)},
        },
    )
    def ask(_clicks: object, _menus: object, values: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
        picked = None if stored["picked"] is None else form.pairs_in(stored["loaded"], subject.pairs)[stored["picked"]]
        card = ctx.triggered_id if ctx.triggered_id in form.SETTINGS else SHOWN_AT_ONCE[values["pane"]]
        is_whole = "mistake" not in form.request("tokens", values | stored, picked)
        sightings = [form.sighting(values["kind"], values)] if is_whole else []
        # The picked pair counts as seen too, since the one in the form may be an edited copy of it.
        if picked:
            sightings.append(form.sighting(form.kind_of(picked), form.field_texts(picked)))
        seen = list(stored["seen"])
        for sighting in sightings:
            if sighting not in seen:
                seen.append(sighting)
        request = form.request(card, values | stored | {"seen": seen}, picked)
        if card in ("joint", "rest"):
            request["origins"] = {site: stored["origins"].get(site) for site in values["sites"]}
        changes = {"seen": seen, f"{card}-request": request}
        if f"{card}-pick" in picks:
            changes |= _pick_after(card, request, stored)
        return dict.fromkeys(ctx.outputs_grouping, no_update) | changes


def _pick_after(card: str, request: Request, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Keep a card's pick if it is still a site of the card's new figure. Picked again, it gets new details."""
    earlier = (stored[f"{card}-request"] or {}).get("form", {})
    if all(earlier.get(name) == request["form"].get(name) for name in KEEPS_A_PICK) and "mistake" not in request:
        return {} if earlier == request["form"] else {f"{card}-pick": stored[f"{card}-pick"]}
    return {f"{card}-pick": None, "node-request": None}


def _attach_picks(app: Dash) -> None:
    """A click in a figure picks a site. The pick is marked, and the side of the page shows its details."""
    for card in cards.PICKABLE:
        graph, pick = f"{card}-graph", f"{card}-pick"
        # The click is forgotten, so that the same one counts again later.
        app.clientside_callback(
            "(click, figure) => [interp.clicked(click?.points[0], figure) ?? dash_clientside.no_update, null]",
            [Output(pick, "data", allow_duplicate=True), Output(graph, "clickData")],
            Input(graph, "clickData"),
            State(graph, "figure"),
        )
        app.clientside_callback(
            "(pick, _state, figure) => interp.marked(figure, pick)",
            Output(graph, "figure", allow_duplicate=True),
            [Input(pick, "data"), Input(f"{card}-body", "children")],
            State(graph, "figure"),
        )
        app.clientside_callback(
            f"(pick, request) => interp.selected({json.dumps(card)}, pick, request)",
            Output("node-request", "data", allow_duplicate=True),
            Input(pick, "data"),
            State(f"{card}-request", "data"),
        )


def _attach_looking_inside(app: Dash, subject: Subject) -> None:
    @app.callback(
        output={
            card: [Output(f"{card}-request", "data"), Output(f"{card}-pick", "data", allow_duplicate=True)]
            for card in UNDER_THE_SWEEP
        },
        inputs={
            "pick": Input("sweep-pick", "data"),
            "sweep": Input("sweep-request", "data"),
            "shown": {card: State(f"{card}-request", "data") for card in UNDER_THE_SWEEP},
        },
    )
    def look_inside_a_cell(pick: str | None, sweep: Request | None, shown: dict[str, Any]) -> dict[str, Any]:
        asked = {}
        if sweep and not sweep.get("mistake") and not sweep.get("stopped"):
            cell = subject.site(pick) if pick else None
            names = ["components", *INSIDE.get(kind_of(cell.name), ())] if cell else ["components"]
            if cell and not in_encoder(cell.name):
                names.append("lens")
            if cell and subject.bases:
                names.append("features")
            asked = {card: form.inner_request(card, cell, sweep) for card in names}
        return {card: [no_update] * 2 if asked.get(card) == shown[card] else [asked.get(card), None] for card in shown}

    @app.callback(
        [Output("attention-request", "data"), Output("examples-request", "data")], Input("node-request", "data")
    )
    def look_inside_a_node(node: Request | None) -> list[Request | None]:
        if node is None or node.get("stopped") or not re.fullmatch(r"[\w:]+(\.[a-z_]+)?\.\d+\.\d+@\w+", node["site"]):
            return [None, None]
        site = subject.site(node["site"])
        if site.name.endswith("head") and site.basis is None:
            return [form.inner_request("attention", site, node), None]
        if site.name == "expert":
            return [None, None]
        return [None, form.inner_request("examples", None, node) | {"site": node["site"].partition("@")[0]}]


def _attach_set(app: Dash, subject: Subject) -> None:
    @app.callback(
        [Output("sites", "options"), Output("sites", "value"), Output("origins", "data")],
        [Output("typed", "value"), Output("typed-status", "children")],
        inputs={
            "_clicks": [Input("typed", "n_submit"), Input("clear", "n_clicks"), Input("add", "n_clicks")],
            "node": State("node-request", "data"),
            "current": [State("sites", "options"), State("sites", "value"), State("origins", "data")],
            "typed": State("typed", "value"),
        },
    )
    def collect(_clicks: object, node: Request, current: list[Any], typed: str) -> Any:
        if ctx.triggered_id == "clear":
            return [], [], {}, no_update, None
        if ctx.triggered_id == "typed":
            if typed.strip().startswith("["):  # Sites may be pasted as a Python list.
                typed = typed.strip()[1:].removesuffix("]")
            # A typed position is a number in whichever text is patched, so it belongs to no pair.
            names, origin = re.findall(r"""[^\s,;"']+""", typed), None
        else:
            names = [node["site"]]
            origin = {"pair": node["pair"], "has_answer": node["form"]["kind"] in form.WITH_ANSWER}
            origin["direction"] = node["form"].get("direction", "necessity")
        try:
            sites = list(map(subject.site, names))
        except InputError as error:
            return *[no_update] * 4, widgets.message(str(error), "mistake")
        new = [feature_name(str(site)) if site.basis else str(site) for site in sites]
        listed, ticked, origins = current
        listed, ticked = list(dict.fromkeys([*listed, *new])), list(dict.fromkeys([*ticked, *new]))
        typed_text = "" if ctx.triggered_id == "typed" else no_update
        return listed, ticked, origins | dict.fromkeys(new, origin), typed_text, None
