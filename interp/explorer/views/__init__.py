"""What each card asks of the public API, and how it shows the answer."""

from collections.abc import Callable
from dataclasses import dataclass

from interp.explorer.calls import Calls, Request, View
from interp.explorer.views import graph, heatmap, selection, site_set, tokens


@dataclass(frozen=True)
class Card:
    """`pane` is the part of the page that the card lies in, and `key` says how to read it."""

    pane: str
    heading: str
    make_view: Callable[[Calls, Request], View]
    key: str = ""


GRAPH_KEY = (
    "A box is a head, an MLP or an embedding at one token. A line is an edge to a later part that "
    "reads it. Click a box."
)
SWEEP_KEY = (
    "Each cell is one patch, at one layer and token. Blue cells carry the answer. Click a bar, or a cell, which also "
    "opens more views below."
)
REST_KEY = "The other items are those of the menu at the top of the page. Load pairs puts your own there."
# In the page's order.
CARDS = {
    "explain": Card("graph", "What made the prediction", graph.explain, GRAPH_KEY),
    "sweep": Card("heatmap", "The effect of each layer at each token", heatmap.sweep, SWEEP_KEY),
    "components": Card("heatmap", "The parts that carry most", heatmap.components),
    "heads": Card("heatmap", "The heads of the cell's layer", heatmap.heads),
    "neurons": Card("heatmap", "The cell's top neurons or experts, estimated", heatmap.neurons),
    "features": Card("heatmap", "The cell's top features", heatmap.features),
    "lens": Card("heatmap", "Logit lens: what each layer would predict in the clean text", heatmap.lens),
    "tokens": Card("tokens", "Tokens and surprisal", tokens.tokens),
    "joint": Card("set", "The set, patched together", site_set.joint),
    "rest": Card("set", "The set on the other items", site_set.rest, REST_KEY),
    "node": Card("side", "Selected", selection.node),
    "examples": Card("side", "Its top examples", selection.examples),
    "attention": Card("side", "Its attention at every token", selection.attention),
}
