"""The model's page as components: the question on top, a pane of cards under it, and the selection at the side."""

from collections.abc import Sequence
from typing import Any

from dash import dcc, html

from interp.explorer import cards, form, widgets
from interp.explorer.address import TabState
from interp.explorer.calls import Subject
from interp.explorer.terms import explained
from interp.explorer.views import CARDS
from interp.explorer.views.site_set import AS_CLICKED
from interp.stimuli.pairs import Pair

PANES = {"graph": "Graph", "heatmap": "Heatmap", "tokens": "Tokens", "set": "Your set"}
PLACEHOLDERS = {
    "context": "One turn on each line",
    "clean": "Type a prompt, such as: The Eiffel Tower is in the city of",
    "corrupt": "Optional: the same prompt with one thing changed",
    "prefill": "Optional: the start of the model's reply",
    "answer": "The likeliest",
    "foil": "Optional",
}
MENU_LABELS = {"units": "Show", "nodes": "Boxes"}
HOW_TO = [
    "Type a prompt, or keep the example, and press Explain.",
    "Click a box to see what that head or MLP does, and what it is connected to.",
    "Add the ones that matter to your set, and patch them together.",
    "Test the set on the other items.",
]
WITHOUT_GRAPH = [
    "Type two texts and an answer, or keep the example, and press Sweep. For a masked model, write ___ for the answer.",
    "Click a cell or a bar to see what it does.",
]


def page(subject: Subject, state: TabState, notices: Sequence[str]) -> list[Any]:
    pairs = form.pairs_in(state["loaded"], subject.pairs)
    shown: dict[str, list[Any]] = {pane: [] for pane in (*PANES, "side")}
    for name, card in CARDS.items():
        shown[card.pane].append(cards.card(name, state[f"{name}-request"], state[f"{name}-pick"]))
    shown["graph"].append(html.P("Type a prompt above, and press Explain.", className="welcome"))
    shown["heatmap"].append(html.P("Press Sweep to patch every layer at every token.", className="welcome"))
    shown["set"].append(html.P("Add sites to your set, and press Patch together.", className="welcome"))
    steps = HOW_TO if subject.has_graph else [*WITHOUT_GRAPH, *HOW_TO[2:]]
    how_to = html.Div([html.H2("How it works"), html.Ol([html.Li(explained(step)) for step in steps])], id="how-to")
    question = [_title_row(subject, pairs, state), html.Div(id="loading-status"), _fields(state, subject.has_graph)]
    main = [
        html.Div(question, id="question"),
        *(html.Div(widgets.message(notice, "caution"), className="notice") for notice in notices),
        _pane_bar(subject, pairs, state),
        *(html.Div(shown[pane], className=f"pane of-{pane}") for pane in PANES),
    ]
    side = [html.Div([*shown["side"], how_to], id="selection"), _site_set(state)]
    return [html.Main(main, id="main", className=f"{state['pane']}-pane"), html.Aside(side)]


def picker_options(pairs: Sequence[Pair]) -> list[dict[str, Any]]:
    return [{"label": pair_label(pair), "value": index} for index, pair in enumerate(pairs)]


def pair_label(pair: Pair | None) -> str:
    return "Pick an item" if pair is None else f"{pair.id}: {pair.clean[:80]}"


def position_options(pairs: Sequence[Pair], chosen: str) -> list[str]:
    """List the choices of Positions. The chosen one stays among them, also where these pairs lack its span."""
    spans = dict.fromkeys(["edit", "suffix", "utterance", *(name for pair in pairs for name in pair.spans)])
    choices = [AS_CLICKED, "all", "last", *(span + end for span in spans for end in ("", ":first", ":last"))]
    return list(dict.fromkeys([*choices, chosen]))


def _text_area(name: str, text: str, placeholder: str) -> dcc.Textarea:
    return dcc.Textarea(id=name, value=text, placeholder=placeholder, rows=1, dir="auto", spellCheck=False)


def _title_row(subject: Subject, pairs: Sequence[Pair], state: TabState) -> html.Div:
    # The menu keeps no value, so that picking the same pair again restores it. Its placeholder names the pair.
    picked = None if state["picked"] is None else pairs[state["picked"]]
    picker = dcc.Dropdown(picker_options(pairs), id="picker", placeholder=pair_label(picked), clearable=False)
    loading = [
        html.Label(["A table with its header, as in a file", _text_area("pasted", "", "clean,corrupt,answer,foil")]),
        html.Div([html.Button("Use these", id="paste"), dcc.Upload(html.Button("Choose a file"), id="upload")]),
    ]
    children = [
        html.H1("interp"),
        html.P(f"{subject.model.name}, {subject.model.n_layers} layers", className="note", title=subject.model.name),
        html.Div(picker, className="picker"),
        html.Button("New prompt", id="new", title="Empty the form"),
        html.Details([html.Summary("Load pairs"), html.Div(loading)], id="loading"),
        html.Button("Report", id="report", title="Download a report of the views that you saved"),
    ]
    return html.Div(children, className="title-row")


def _fields(state: TabState, has_graph: bool) -> html.Div:
    fields: list[Any] = []
    for name, label in form.FIELDS.items():
        if name != "space":
            area = _text_area(name, state[name], PLACEHOLDERS.get(name, ""))
            fields.append(html.Label([html.Span(explained(label)), area], className=name))
    kind = dcc.RadioItems(list(form.KINDS), state["kind"], id="kind", inline=True)
    space = dcc.RadioItems(form.SPACES, state["space"], id="space", inline=True)
    explains = "Draw the graph of this prediction (Enter)"
    fields += [
        html.Button("Explain", id="explain", className="main", title=explains, hidden=not has_graph),
        html.Button("Sweep", id="sweep", title="Draw a heatmap of every layer and token (Ctrl+Enter)"),
        html.Div([html.Div(["Kind", kind]), html.Div([form.FIELDS["space"], space], className="space")], id="fine"),
    ]
    return html.Div(fields, id="texts", className=f"{state['kind']}-kind")


def _pane_bar(subject: Subject, pairs: Sequence[Pair], state: TabState) -> html.Div:
    """Lay out the tabs, and the menus of each pane. The style sheet shows those of the pane that is open."""
    choices: dict[str, Any] = form.choices_for(subject) | {"positions": position_options(pairs, state["positions"])}
    choices["nodes"] = sorted(choices["nodes"])
    if not subject.bases:
        choices["units"] = {value: label for value, label in choices["units"].items() if value != "feature"}
    tabs = {pane: label for pane, label in PANES.items() if pane != "graph" or subject.has_graph}
    children: list[Any] = [dcc.RadioItems(tabs, state["pane"], id="pane", inline=True)]
    for name, values in choices.items():
        panes = {CARDS[card].pane for card, settings in form.SETTINGS.items() if name in settings}
        label = html.Label(explained(MENU_LABELS.get(name, name.capitalize())), htmlFor=name)
        menu = dcc.Dropdown(values, state[name], id=name, clearable=False, searchable=False)
        children.append(
            html.Div([label, menu], className=" ".join(["menu", *(f"of-{pane}" for pane in sorted(panes))]))
        )
    children.append(html.Button("Show tokens", id="tokens", className="of-tokens"))
    return html.Div(children, id="pane-bar")


def _site_set(state: TabState) -> html.Div:
    copy, clear = (html.Button(name, id=name.lower(), className="link") for name in ("Copy", "Clear"))
    joint = html.Button("Patch together", id="joint", className="main", title="Patch all ticked sites at once")
    rest = html.Button("Test on the rest", id="rest", title="Patch them in the items that you have not looked at")
    typed = dcc.Input(id="typed", value="", placeholder="Or type sites, such as head.9.9@last, and Enter")
    children = [
        html.H2([html.Span(explained("Your set of sites")), copy, clear]),
        dcc.Checklist(state["collected"], state["sites"], id="sites", inline=True),
        html.Label([html.Span("Sites to add", className="unseen"), typed]),
        html.Div(id="typed-status"),
        html.Div([joint, rest], className="halves"),
    ]
    return html.Div(children, id="set")
