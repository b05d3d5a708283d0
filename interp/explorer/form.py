"""The side bar (a pair, the options of a patch, and the set of sites), and the state of a tab.

`explorer.js` writes that state into the tab's address. It stands after the "#", so no server's log sees it.
"""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from dash import dcc, html

import interp
from interp.errors import InputError
from interp.explorer.views import AS_CLICKED, CARDS, Request
from interp.stimuli.items import Record
from interp.stimuli.pairs import SIDES, Pair

FIELDS = {
    "context": "Earlier turns, one a line",
    "clean": "Clean text",
    "corrupt": "Corrupt text",
    "answer": "Answer",
    "foil": "Foil (optional)",
    "space": "Space before the answer",
    "followup": "Follow-up",
}
# The field "space" chooses what joins a prompt and its answer. Empty is as in a file without a join.
SPACES = {"": "as usual", "yes": "yes", "no": "no"}
JOINS = {"yes": " ", "no": ""}
KINDS = {
    "prompt": ("clean", "corrupt", "answer", "foil", "space"),
    "dialogue": ("context", "clean", "corrupt", "followup"),
    "sentence": ("clean", "corrupt"),
}
CHOICES = {
    "site": ["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "head"],
    "method": ["exact", "attribution"],
    "direction": ["sufficiency", "necessity"],
    "metric": ["logp", "prob", "prob_diff", "kl"],
}
# For each card, the controls that it depends on besides the pair.
SETTINGS = {"sweep": tuple(CHOICES), **dict.fromkeys(("joint", "rest"), ("direction", "metric", "sites", "positions"))}
CONTROLS = (*FIELDS, *CHOICES, "kind", "picked", "positions", "sites")
TabState = dict[str, Any]
# The pairs that were loaded in the page, a hash of the pairs in use, where each site was clicked, and the pairs seen.
TAB_STORES = ("loaded", "file", "origins", "seen")
STORES = (*TAB_STORES, *(f"{card}-{part}" for card in CARDS for part in ("request", "pick")))
# By its name in the address, the component and the property that hold each part.
ADDRESS_PARTS = {
    **{name: (name, "value") for name in CONTROLS},
    "collected": ("sites", "options"),
    **{name: (name, "data") for name in STORES},
}


def field_texts(pair: Pair) -> dict[str, str]:
    """Give what each field of the form shows for this pair."""
    texts = {"clean": pair.clean, "corrupt": pair.corrupt, "answer": pair.answer or "", "foil": pair.foil or ""}
    record: dict[str, Any] = texts | pair.record() | {"context": "\n".join(pair.context)}
    record["space"] = next((choice for choice, join in JOINS.items() if join == record.get("join")), "")
    cells = {name: record.get(name, "") for name in FIELDS}
    return {name: json.dumps(c, ensure_ascii=False) if isinstance(c, list) else c for name, c in cells.items()}


def record_of(kind: str, texts: Mapping[str, str], picked: Pair | None) -> Record:
    """Make a pair's record from the form. A picked pair keeps its id and its named spans until it is edited."""
    if picked and picked.kind == kind and field_texts(picked) == texts:
        return picked.record()
    record: dict[str, Any] = {name: texts[name] for name in KINDS[kind] if texts[name] or name != "foil"}
    if space := record.pop("space", ""):
        record["join"] = JOINS[space]
    elif kind == "prompt" and picked and picked.join not in JOINS.values():
        record["join"] = picked.join
    if kind == "dialogue":
        record["context"] = texts["context"].splitlines()
        if picked and picked.kind == kind:
            # The form shows no roles, so turns that are as they were keep theirs.
            has_same_turns = field_texts(picked)["context"] == texts["context"]
            kept = ["system_message", "context"] if has_same_turns else ["system_message"]
            record |= {name: cell for name, cell in picked.record().items() if name in kept}
    return record


def _mistake_in(kind: str, texts: Mapping[str, str]) -> str | None:
    """Find a mistake in the form. The readers would find it too, but their messages name rows and columns."""
    needed = [name for name in KINDS[kind] if name not in ("context", "foil", "space") and not texts[name].strip(" ")]
    if needed:
        return f"Fill in: {', '.join(FIELDS[name].lower() for name in needed)}."
    if kind != "prompt":
        return None
    lists = {}
    for name in ("answer", "foil"):
        try:
            lists[name] = json.loads(texts[name]) if re.match(r"""\s*\[\s*["'“‘]""", texts[name]) else [texts[name]]
        except ValueError:
            return f'The {name} starts like a list, but is not one. Write ["he", "she"], or one text.'
    answers, foils = ({str(text).strip() for text in lists[name]} for name in ("answer", "foil"))
    if answers == foils and answers != {""}:
        return "The answer and the foil are the same, so every effect would be zero. Change the foil, or empty it."
    return None


def request(card: str, values: Mapping[str, Any], picked: Pair | None) -> dict[str, Any]:
    """Make a card's request. Its `form` holds all that the card depends on, so the page can tell if it is stale."""
    texts = {name: values[name] for name in FIELDS}
    settings = {name: values[name] for name in SETTINGS.get(card, ())}
    if card == "rest":
        return {"form": {name: values[name] for name in ("file", "seen")} | settings}
    # A picked pair has parts that the form does not show, such as its spans and its system message.
    of_the_pair = {name: values[name] for name in ("file", "picked", "kind", *KINDS[values["kind"]])}
    asked = {"pair": record_of(values["kind"], texts, picked), "form": of_the_pair | settings}
    mistake = _mistake_in(values["kind"], texts)
    return asked | {"mistake": mistake} if mistake else asked


def sighting(kind: str, texts: Mapping[str, str]) -> Record:
    """Give what is remembered of a pair that was looked at. Its id is not, since two files often have the same ids."""
    return {side: texts[side] for side in SIDES} | {"context": texts["context"] if kind == "dialogue" else ""}


def unseen(pairs: Sequence[Pair], seen: Sequence[Record]) -> list[Record]:
    """Give the pairs of those groups in which no pair was looked at, with its sides either way round."""

    def texts_read(seen_pair: Record) -> tuple[str, frozenset[str]]:
        return seen_pair.get("context", "").strip(), frozenset(str(seen_pair[side]).strip() for side in SIDES)

    shown = set(map(texts_read, seen))
    groups = {pair.group for pair in pairs if texts_read(sighting(pair.kind, field_texts(pair))) in shown}
    others: list[Record] = [pair.record() for pair in pairs if pair.group not in groups]
    if not others:
        raise InputError("You have looked at a pair of every group in the file, so none is left to test on.")
    return others


def records_for(request: Request, loaded: Sequence[Record] | None, served: Sequence[Pair]) -> list[Record]:
    """Give the pairs that a request is about. Only the test on the rest is about no pair of its own."""
    if "kind" in request["form"]:
        return [request["pair"]]
    pairs = pairs_in(loaded, served)
    if request["form"].get("file") != file_hash(pairs):
        raise InputError("This test was asked for on another file than the one that is loaded. Press Test on the rest.")
    return unseen(pairs, request["form"]["seen"])


def file_hash(pairs: Sequence[Pair]) -> str:
    """Give a short text that changes whenever the pairs do."""
    return hashlib.sha256(json.dumps([pair.record() for pair in pairs], sort_keys=True).encode()).hexdigest()[:16]


def pairs_in(loaded: Sequence[Record] | None, served: Sequence[Pair]) -> Sequence[Pair]:
    """Give the pairs that were loaded in the page, or else those that the explorer was started with."""
    with warnings.catch_warnings(action="ignore"):
        return interp.read_pairs(list(loaded)) if loaded else served


def picker_options(pairs: Sequence[Pair]) -> list[dict[str, Any]]:
    return [{"label": f"{pair.id}: {pair.clean[:80]}", "value": index} for index, pair in enumerate(pairs)]


def position_options(pairs: Sequence[Pair], chosen: str) -> list[str]:
    """List the choices of Positions. The chosen one stays among them, also where these pairs lack its span."""
    spans = dict.fromkeys(["edit", "suffix", "utterance", *(name for pair in pairs for name in pair.spans)])
    choices = [AS_CLICKED, "all", "last", *(span + end for span in spans for end in ("", ":first", ":last"))]
    return list(dict.fromkeys([*choices, chosen]))


def side_bar(model: "interp.Model", pairs: Sequence[Pair], state: Mapping[str, Any]) -> html.Aside:
    def choice(name: str, values: list[str]) -> html.Div:
        menu = dcc.Dropdown(values, state[name], id=name, clearable=False, searchable=False)
        return html.Div([html.Label(name.capitalize(), htmlFor=name), menu])

    def area(name: str, **options: Any) -> dcc.Textarea:
        return dcc.Textarea(id=name, value=state.get(name, ""), rows=1, dir="auto", spellCheck=False, **options)

    def field(name: str, label: str) -> html.Div | html.Label:
        if name == "space":
            return html.Div([label, dcc.RadioItems(SPACES, state[name], id=name, inline=True)], className=name)
        return html.Label([label, area(name)], className=name)

    def buttons(*both: Any) -> html.Div:
        return html.Div(both, className="halves")

    picker = dcc.Dropdown(picker_options(pairs), state["picked"], id="picked", placeholder="Pick a pair from the file")
    loading = [
        html.Summary("Load or paste pairs"),
        html.Label(["A table with its header, as in a file", area("pasted", placeholder="clean,corrupt,answer,foil")]),
        buttons(html.Button("Use these", id="paste"), dcc.Upload(html.Button("Choose a file"), id="upload")),
    ]
    copy, clear, report = (html.Button(name, id=name.lower(), className="link") for name in ("Copy", "Clear", "Report"))
    sweep = html.Button("Sweep", id="sweep", className="main", title="Ctrl+Enter")
    typed = dcc.Input(id="typed", value="", placeholder="head.9.9@last")
    rest = html.Button("Test on the rest", id="rest", disabled=not pairs, title="The pairs that you have not seen")
    children = [
        html.H1("interp"),
        html.P(f"{model.name}, {model.n_layers} layers", className="note"),
        html.H2("Pair"),
        html.Div(picker, id="picker", hidden=not pairs),
        html.Details(loading),
        html.Div(id="loading-status"),
        dcc.RadioItems(list(KINDS), state["kind"], id="kind", inline=True),
        html.Div([field(name, label) for name, label in FIELDS.items()], id="texts", className=f"{state['kind']}-kind"),
        buttons(*(choice(name, values) for name, values in CHOICES.items())),
        buttons(html.Button("Show tokens", id="read"), sweep),
        html.H2(["Set of sites", copy, clear]),
        dcc.Checklist(state["collected"], state["sites"], id="sites"),
        html.Label(["Type or paste sites, then Enter", typed]),
        html.Div(id="typed-status"),
        choice("positions", position_options(pairs, state["positions"])),
        buttons(html.Button("Patch together", id="joint", className="main"), rest),
        html.H2(["Saved views", report]),
        html.Div(id="kept-status"),
    ]
    return html.Aside(children)


def first_state(pairs: Sequence[Pair]) -> TabState:
    state: TabState = dict.fromkeys(ADDRESS_PARTS) | dict.fromkeys(FIELDS, "")
    state |= {name: values[0] for name, values in CHOICES.items()}
    state |= {"kind": "prompt", "positions": AS_CLICKED, "sites": [], "collected": [], "origins": {}, "seen": []}
    state["file"] = file_hash(pairs)
    if pairs:
        state |= {"picked": 0, "kind": pairs[0].kind, **field_texts(pairs[0])}
        state["tokens-request"] = request("tokens", state, pairs[0])
        state["seen"] = [sighting(pairs[0].kind, state)]
    return state


def state_in(fragment: str | None, pairs: Sequence[Pair]) -> tuple[TabState, bool]:
    """Give the state to start from, and whether the address could be read."""
    state = first_state(pairs)
    try:
        saved = json.loads(unquote(fragment[1:])) if fragment and len(fragment) > 1 else {}
        restored: TabState = {name: saved.get(name, default) for name, default in state.items()}
        types = {name: type(default) for name, default in first_state([]).items() if default is not None}
        if any(not isinstance(restored[name], kind) for name, kind in types.items()):
            return state, False
        # Without the texts of the pairs that were shown, the test on the rest could not leave them out.
        if not all(set(SIDES) <= seen_pair.keys() for seen_pair in restored["seen"]):
            return state, False
        pairs_in_use = pairs_in(restored["loaded"], pairs)
        # The explorer may have been started with another file since, in which that number is another pair.
        is_same_file = saved.get("file", state["file"]) == file_hash(pairs_in_use)
        if restored["picked"] not in range(len(pairs_in_use)) or not is_same_file:
            restored["picked"] = None
        restored["file"] = file_hash(pairs_in_use)
    except (ValueError, AttributeError, TypeError, RecursionError):
        return state, False
    return restored, True
