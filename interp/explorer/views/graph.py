"""The graph of what made one prediction."""

import warnings
from typing import Any

from interp.explorer import widgets
from interp.explorer.calls import Calls, Request, View, feature_name
from interp.plots.graph import TITLE_HEIGHT
from interp.plots.layout import fitted
from interp.plots.lettering import shortened
from interp.results.text import quoted

# In pixels. This fits beside the selection in a window of 1280 by 800.
WIDTH, HEIGHT = 840, 530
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
    with warnings.catch_warnings(action="ignore"):  # A graph that needs more height takes it, and the page scrolls.
        figure = fitted(graph.figure(), WIDTH, HEIGHT)
    height = figure.layout.height
    # The card has a heading, so the title is cut off. The figure's axes count pixels.
    figure.update_layout(title_text="", yaxis_range=[height, TITLE_HEIGHT - 4], height=height - TITLE_HEIGHT + 4)
    figure.layout.annotations = [note for note in figure.layout.annotations if note.y >= TITLE_HEIGHT - 4]
    names = names_in_page(graph)
    *edges, nodes = figure.data
    nodes.customdata = [names[name] for name in nodes.customdata]
    for edge in edges:
        edge.meta = {end: names[name] for end, name in edge.meta.items()}
    table, first = graph.table, graph.table.iloc[0]
    # A head has the most to show, so the strongest one is selected first.
    pick = next(iter(table["name"][table["kind"] == "head"]), first["name"])
    has_answer = request["pair"].keys() & {"answer", "answer_ids"} or request["form"]["kind"] != "prompt"
    return View(
        graph.finding() if has_answer else f"{TOP_TOKEN} {graph.finding()}",
        figure,
        pick=names[pick],
        heading=f"What makes the model predict {quoted(shortened(graph.answer, LONGEST_ANSWER))}",
        cautions=[]
        if calls.pairs[0].single
        else widgets.cautions_on_gap(first["metric_clean"], first["metric_corrupt"]),
    )
