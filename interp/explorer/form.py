"""The side bar: a pair to type or pick, the options of a patch, and the set of sites."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from dash import dcc, html

import interp
from interp.explorer.calls import Record
from interp.stimuli.pairs import Pair

FIELDS = {
    "context": "Earlier turns, one a line",
    "clean": "Clean text",
    "corrupt": "Corrupt text",
    "answer": "Answer",
    "foil": "Foil (optional)",
    "followup": "Follow-up",
}
KINDS = {
    "prompt": ("clean", "corrupt", "answer", "foil"),
    "dialogue": ("context", "clean", "corrupt", "followup"),
    "sentence": ("clean", "corrupt"),
}
AS_CLICKED = "as clicked"
CHOICES = {
    "site": ["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "head"],
    "method": ["exact", "attribution"],
    "direction": ["sufficiency", "necessity"],
    "metric": ["logp", "prob", "prob_diff", "kl"],
}


def texts_of(pair: Pair) -> dict[str, str]:
    record = pair.record() | {"context": "\n".join(pair.context)}
    cells = {name: record.get(name, "") for name in FIELDS}
    return {name: json.dumps(c, ensure_ascii=False) if isinstance(c, list) else c for name, c in cells.items()}


def record_of(kind: str, texts: Mapping[str, str], picked: Pair | None) -> Record:
    """A picked pair keeps its id and its named spans until it is edited."""
    if picked and picked.kind == kind and texts_of(picked) == texts:
        return picked.record()
    record: dict[str, Any] = {name: texts[name] for name in KINDS[kind] if texts[name] or name != "foil"}
    if kind == "dialogue":
        record["context"] = texts["context"].splitlines()
        if picked and picked.kind == kind:
            # The form shows no roles, so turns that are as they were keep theirs.
            kept = ["system_message", *["context"] * (texts_of(picked)["context"] == texts["context"])]
            record |= {name: cell for name, cell in picked.record().items() if name in kept}
    return record | ({"join": picked.join} if picked and picked.join != " " and kind == "prompt" else {})


def side_bar(model: "interp.Model", pairs: Sequence[Pair]) -> html.Aside:
    listed = [{"label": f"{pair.id}: {pair.clean[:80]}", "value": index} for index, pair in enumerate(pairs)]
    picker = dcc.Dropdown(listed, 0 if pairs else None, id="picked", placeholder="Pick a pair from the file")
    texts = [
        html.Label([label, dcc.Textarea(id=name, value="", rows=1, dir="auto", spellCheck=False)], className=name)
        for name, label in FIELDS.items()
    ]
    spans = dict.fromkeys(["edit", "suffix", *["utterance"] * any(p.kind == "dialogue" for p in pairs)])
    spans |= dict.fromkeys(name for pair in pairs for name in pair.spans)
    ats = [AS_CLICKED, "all", "last", *(span + end for span in spans for end in ("", ":first", ":last"))]
    return html.Aside(
        [
            html.H1("interp"),
            html.P(f"{model.name}, {model.n_layers} layers", className="note"),
            html.H2("Pair"),
            html.Div(picker, hidden=not pairs),
            dcc.RadioItems(list(KINDS), "prompt", id="kind", inline=True),
            html.Div(texts, id="texts", className="prompt-kind"),
            html.Div([_choice(name, values) for name, values in CHOICES.items()], className="halves"),
            html.Div(
                [html.Button("Show tokens", id="read"), html.Button("Sweep", id="sweep", className="main")],
                className="halves",
            ),
            html.H2(["Set of sites", html.Button("Clear", id="clear", className="link")]),
            dcc.Checklist([], [], id="sites"),
            _choice("positions", ats),
            html.Div(
                [
                    html.Button("Patch together", id="joint", className="main"),
                    html.Button("Test on the rest", id="rest", disabled=not pairs, title="The file's other groups"),
                ],
                className="halves",
            ),
        ]
    )


def _choice(name: str, values: list[str]) -> html.Div:
    menu = dcc.Dropdown(values, values[0], id=name, clearable=False, searchable=False)
    return html.Div([html.Label(name.capitalize(), htmlFor=name), menu])
