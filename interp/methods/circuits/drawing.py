"""A circuit drawn with the layers from bottom to top, and a column for each place."""

import math

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.methods.circuits.with_circuit import member_names
from interp.plots import theme

# A row of the figure has room for labels with this many characters in all.
ROW_CHARACTERS = 30
# A node's name and its place.
Node = tuple[str, str]


def draw_graph(figure: go.Figure, edges: pd.DataFrame, n_layers: int, at: list[str]) -> go.Figure:
    """Each edge goes from a `sender` to a `receiver`, which belongs to a `node`, and has an `estimated_effect`."""
    edge_places = edges["at"] if at else pd.Series("", edges.index)
    # The tokens that are in no named place come first.
    places = sorted(edge_places.unique(), key=lambda place: at.index(place) if place in at else -1) or [""]
    edges = _with_ends(edges, edge_places)
    points, row_layers = _lay_out(edges, n_layers, places)
    # The largest are drawn last, and so lie on top.
    figure.add_traces(_lines(edges, points)[::-1])
    box = {"showarrow": False, "bgcolor": "white", "bordercolor": theme.GREY, "font": {"size": 11}}
    labels = [
        {"x": x, "y": y, "text": theme.literal(_label(name)), "name": name, "captureevents": True, **box}
        for (name, _), (x, y) in points.items()
    ]
    middles = [(column + 0.5) / len(places) for column in range(len(places))]
    figure.update_xaxes(visible=bool(at), range=[0, 1], showgrid=False, zeroline=False, title="place")
    figure.update_xaxes(tickvals=middles, ticktext=list(map(theme.literal, places)))
    figure.update_layout(annotations=labels)
    for column in range(1, len(places), 2):
        shading = {"fillcolor": "#F3F3F3", "line_width": 0, "layer": "below"}
        figure.add_vrect(column / len(places), (column + 1) / len(places), name="place", **shading)
    ticks = {str(layer): row_layers.index(layer) for layer in row_layers if 0 <= layer < n_layers}
    figure.update_yaxes(title="layer", tickvals=list(ticks.values()), ticktext=list(ticks), zeroline=False)
    figure.update_yaxes(range=[-0.6, len(row_layers) - 0.4])
    height = max(420, 140 + 38 * len(row_layers))
    return figure.update_layout(height=height, meta={**figure.layout.meta, "keeps_height": True})


def _lines(edges: pd.DataFrame, points: dict[Node, tuple[float, int]]) -> list[go.Scatter]:
    sizes = edges["estimated_effect"].abs()
    weights = 6 * np.sqrt(sizes / (sizes.max() or 1))
    lines, in_legend = [], set()
    for edge, weight, label in zip(edges.itertuples(), weights, member_names(edges), strict=True):
        # A third point in the middle gives the pointer something to hover over.
        x, y = np.linspace(points[edge.start], points[edge.end], 3).T.tolist()
        name, colour = ("raises the metric", 0) if edge.estimated_effect > 0 else ("lowers the metric", 1)
        text = f"{theme.literal(label)}: {edge.estimated_effect:.3g} (estimate)"
        line = {"width": 0.4 + 0.13 * weight**2, "color": theme.colour(colour, round(0.2 + 0.09 * weight, 3))}
        legend = {"name": name, "legendgroup": name, "showlegend": name not in in_legend}
        lines.append(go.Scatter(x=x, y=y, mode="lines", line=line, hovertext=text, hoverinfo="text", **legend))
        in_legend.add(name)
    return lines


def _label(name: str) -> str:
    """A head goes by its numbers alone, as in the literature."""
    return name.removeprefix("head.")


def _with_ends(edges: pd.DataFrame, places: pd.Series) -> pd.DataFrame:
    """Add the nodes at which each edge has its `start` and its `end`.

    A key or a value is read from other tokens, so an edge into one ends at the place where its head sends most.
    """
    sent = edges["estimated_effect"].abs().groupby([edges["sender"], places]).sum()
    main_place = dict(sent.sort_values(kind="stable").index)
    ends = [
        (node, main_place.get(node, place) if receiver.startswith(("k.", "v.", "attn.")) else place)
        for node, receiver, place in zip(edges["node"], edges["receiver"], places, strict=True)
    ]
    return edges.assign(start=list(zip(edges["sender"], places, strict=True)), end=ends)


def _lay_out(edges: pd.DataFrame, n_layers: int, places: list[str]) -> tuple[dict[Node, tuple[float, int]], list[int]]:
    """Give each node's x and row, and each row's layer. A node lies near its senders, so that few edges cross."""
    heights = {node: _height(node[0], n_layers) for node in sorted({*edges["start"], *edges["end"]})}
    senders = edges.groupby("end")["start"].agg(list).to_dict()
    points: dict[Node, tuple[float, int]] = {}
    row_layers: list[int] = []

    def senders_x(node: Node) -> float:
        xs = [points[sender][0] for sender in senders.get(node, ()) if sender in points]
        return float(np.mean(xs)) if xs else 0.5

    for height in sorted(set(heights.values())):
        nodes = sorted((node for node in heights if heights[node] == height), key=senders_x)
        longest_label = max(5, *(len(_label(name)) for name, _ in nodes))
        side_by_side = max(ROW_CHARACTERS // longest_label // len(places), 1)
        by_place = [[node for node in nodes if node[1] == place] for place in places]
        n_rows = math.ceil(max(map(len, by_place)) / side_by_side)
        for row in range(n_rows):
            y = len(row_layers)
            row_layers.append(math.floor(height))
            for column, column_nodes in enumerate(by_place):
                in_row = column_nodes[row::n_rows]
                for index, node in enumerate(in_row):
                    # Rows are staggered, so that the edges between lone nodes do not all lie on one line.
                    stagger = np.sin(2.4 * y) * (1 / len(in_row) - 1 / side_by_side) * 0.4
                    points[node] = (column + (index + 0.5) / len(in_row) + stagger) / len(places), y
    return points, row_layers


def _height(name: str, n_layers: int) -> float:
    """Within a layer, shared keys and values come first, then the heads, and then the MLP."""
    kind, *numbers = name.split(".")
    if not numbers:
        return -1 if kind == "embed" else n_layers
    return int(numbers[0]) + {"head": 0.25, "attn": 0.25, "mlp": 0.5}.get(kind, 0)
