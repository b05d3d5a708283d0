"""The graph of what made one prediction."""

import warnings
from typing import Any

from interp.explorer import widgets
from interp.explorer.calls import Calls, Request, View, feature_name
from interp.plots.layout import fitted
from interp.results.text import quoted

# In pixels. The height is what a window of 800 has under the question.
NARROWEST, WIDEST, CARD_MARGINS, HEIGHT = 480, 1200, 72, 490
EDGES_PER_NODE = 2
LONGEST_ANSWER = 40
TOP_TOKEN = "You gave no answer, so the model's likeliest next token is explained."


def explanation(calls: Calls, request: Request, into: str = "result") -> Any:
    units, nodes = request["form"]["units"], int(request["form"]["nodes"])
    options = {"basis": calls.subject.bases} if units == "feature" else {"units": units}
    return calls("explain", into=into, nodes=nodes, edges=EDGES_PER_NODE * nodes, **options)


def names_in_page(graph: Any) -> dict[str, str]:
    """Map each node's name in the graph to its name in the page."""
    kinds = zip(graph.table["name"], graph.table["kind"], strict=True)
    return {name: feature_name(name) if kind == "feature" else name for name, kind in kinds} | {"logits": "logits"}


def explain(calls: Calls, request: Request) -> View:
    graph = explanation(calls, request)
    # The card has a heading already. A graph that needs more room takes it, and the page scrolls.
    with warnings.catch_warnings(action="ignore"):
        width = min(max(request["room"] - CARD_MARGINS, NARROWEST), WIDEST)
        figure = fitted(graph.figure().update_layout(title_text=""), width, HEIGHT)
    names = names_in_page(graph)
    *edges, nodes = figure.data
    nodes.customdata = [names[name] for name in nodes.customdata]
    for edge in edges:
        edge.meta = {end: names[name] for end, name in edge.meta.items()}
    first, is_single = graph.table.iloc[0], calls.pairs[0].single
    sentences = ["" if calls.records[0] == request["pair"] else TOP_TOKEN, graph.finding()]
    answer = graph.answer[:LONGEST_ANSWER] + ("…" if graph.answer[LONGEST_ANSWER:] else "")
    return View(
        " ".join(filter(None, sentences)),
        figure,
        pick=names[_first_pick(graph)],
        heading=f"The parts behind the answer {quoted(answer)}",
        cautions=[] if is_single else widgets.cautions_on_gap(first["metric_clean"], first["metric_corrupt"]),
    )


def _first_pick(graph: Any) -> str:
    """A head has the most to show, so choose the one that writes most of the answer, or else the strongest node."""
    helping = graph.edges[(graph.edges["target"] == "logits") & (graph.edges["effect"] > 0)]
    names = [*helping["sender"], *graph.nodes["name"]]
    return next((name for name in names if name.startswith("head.")), names[0])
