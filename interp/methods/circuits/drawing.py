"""A circuit drawn by layer."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.methods.circuits.with_circuit import member_names
from interp.plots import theme

MOST_IN_A_ROW = 6
WIDTHS = 6
# A name and a place.
Node = tuple[str, str]


def draw_graph(figure: go.Figure, edges: pd.DataFrame, layers: int, at: list[str]) -> go.Figure:
    """`edges` go from a `sender` to a `receiver`, which belongs to a `node`, and have an `estimated_effect`.

    With places, each has a column. An edge into a key or a value ends where its head sends most.
    """
    edges, bands = _with_ends(edges, at)
    places, rows = _laid_out(edges, layers, bands)
    effects = edges["estimated_effect"]
    widths, shown = WIDTHS * np.sqrt(effects.abs() / (effects.abs().max() or 1)), set()
    lines = []
    for edge, width in zip(edges.itertuples(), widths, strict=True):
        x, y = np.linspace(places[edge.start], places[edge.end], 3).T.tolist()
        lowers = edge.estimated_effect <= 0
        name = "lowers the metric" if lowers else "raises the metric"
        text = f"{theme.literal(edge.label)}: {edge.estimated_effect:.3g} (estimate)"
        line = {"width": 0.4 + 0.13 * width**2, "color": theme.colour(int(lowers), round(0.2 + 0.09 * width, 3))}
        legend = {"name": name, "legendgroup": name, "showlegend": name not in shown}
        lines.append(go.Scatter(x=x, y=y, mode="lines", line=line, hovertext=text, hoverinfo="text", **legend))
        shown.add(name)
    # The largest are drawn last, and so lie on top.
    figure.add_traces(lines[::-1])
    box = {
        "showarrow": False,
        "bgcolor": "white",
        "bordercolor": theme.GREY,
        "font": {"size": 11},
        "captureevents": True,
    }
    figure.update_layout(
        annotations=[
            {"x": x, "y": y, "text": theme.literal(_short(node)), "name": node, **box}
            for (node, _), (x, y) in places.items()
        ]
    )
    firsts = {layer: rows.index(layer) for layer in rows if 0 <= layer < layers}
    middles = [(number + 0.5) / len(bands) for number in range(len(bands))]
    figure.update_xaxes(visible=bool(at), range=[0, 1], showgrid=False, zeroline=False, title="place")
    figure.update_xaxes(tickvals=middles, ticktext=list(map(theme.literal, bands)))
    for number in range(1, len(bands), 2):
        look = {"fillcolor": "#F3F3F3", "line_width": 0, "layer": "below"}
        figure.add_vrect(number / len(bands), (number + 1) / len(bands), name="place", **look)
    figure.update_yaxes(title="layer", tickvals=list(firsts.values()), ticktext=list(map(str, firsts)), zeroline=False)
    figure.update_yaxes(range=[-0.6, len(rows) - 0.4])
    return figure.update_layout(
        height=max(420, 140 + 38 * len(rows)), meta={**figure.layout.meta, "keeps_height": True}
    )


def _short(node: str) -> str:
    """A head goes by its numbers alone, as in the literature."""
    return node.removeprefix("head.")


def _with_ends(edges: pd.DataFrame, at: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Each edge's `start` and `end`, as a node and a place; and the places that are used, the unnamed tokens' first."""
    own = edges["at"] if at else pd.Series("", edges.index)
    sent = edges["estimated_effect"].abs().groupby([edges["sender"], own]).sum()
    homes = dict(sent.sort_values(kind="stable").index)
    crosses = edges["receiver"].str.match(r"(k|v|attn)\.")
    ends = [
        (node, homes.get(node, place) if far else place)
        for node, place, far in zip(edges["node"], own, crosses, strict=True)
    ]
    edges = edges.assign(start=list(zip(edges["sender"], own, strict=True)), end=ends, label=member_names(edges))
    return edges, sorted(own.unique(), key=lambda place: at.index(place) if place in at else -1) or [""]


def _laid_out(edges: pd.DataFrame, layers: int, bands: list[str]) -> tuple[dict[Node, tuple[float, int]], list[int]]:
    """Each node's place, and each row's layer. A node lies near its senders, so that few edges cross."""
    heights = {node: _height(node[0], layers) for node in sorted({*edges["start"], *edges["end"]})}
    senders = edges.groupby("end")["start"].agg(list).to_dict()
    places: dict[Node, tuple[float, int]] = {}
    rows: list[int] = []

    def near(node: Node) -> float:
        return float(np.mean([places[own][0] for own in senders.get(node, ()) if own in places] or [0.5]))

    for height in sorted(set(heights.values())):
        level = sorted((node for node in heights if heights[node] == height), key=near)
        most = max(MOST_IN_A_ROW * 5 // max(5, *(len(_short(name)) for name, _ in level)) // len(bands), 1)
        columns = [[node for node in level if node[1] == band] for band in bands]
        for start in range(count := -(-max(map(len, columns)) // most)):
            for band, row in enumerate(column[start::count] for column in columns):
                for index, node in enumerate(row):
                    # Staggered, so that edges between lone nodes do not lie on one line.
                    shift = np.sin(2.4 * len(rows)) * (1 / len(row) - 1 / most) * 0.4
                    places[node] = (band + (index + 0.5) / len(row) + shift) / len(bands), len(rows)
            rows.append(int(np.floor(height)))
    return places, rows


def _height(node: str, layers: int) -> float:
    kind, *place = node.split(".")
    if not place:
        return -1 if kind == "embed" else layers
    return int(place[0]) + {"head": 0.25, "attn": 0.25, "mlp": 0.5}.get(kind, 0)
