"""A circuit drawn by layer."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.results import theme

MOST_IN_A_ROW = 5
WIDTHS = 6


def draw_graph(figure: go.Figure, edges: pd.DataFrame, layers: int) -> go.Figure:
    """`edges` go from a `sender` to a `receiver`, which belongs to a `node`, and have an `estimated_effect`."""
    places, rows = _laid_out(edges, layers)
    effects = edges["estimated_effect"]
    widths, shown = WIDTHS * np.sqrt(effects.abs() / (effects.abs().max() or 1)), set()
    lines = []
    for edge, width in zip(edges.itertuples(), widths, strict=True):
        x, y = np.linspace(places[edge.sender], places[edge.node], 3).T.tolist()
        lowers = edge.estimated_effect <= 0
        name = "lowers the metric" if lowers else "raises the metric"
        text = f"{theme.literal(edge.sender)} → {theme.literal(edge.receiver)}: {edge.estimated_effect:.3g} (estimate)"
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
        annotations=[{"x": x, "y": y, "text": theme.literal(node), **box} for node, (x, y) in places.items()]
    )
    firsts = {layer: rows.index(layer) for layer in rows if 0 <= layer < layers}
    figure.update_xaxes(visible=False, range=[0, 1])
    figure.update_yaxes(title="layer", tickvals=list(firsts.values()), ticktext=list(map(str, firsts)), zeroline=False)
    figure.update_yaxes(range=[-0.6, len(rows) - 0.4])
    return figure.update_layout(
        height=max(420, 140 + 38 * len(rows)), meta={**figure.layout.meta, "keeps_height": True}
    )


def _laid_out(edges: pd.DataFrame, layers: int) -> tuple[dict[str, tuple[float, int]], list[int]]:
    """Each node's place, and each row's layer. A node lies near its senders, so that few edges cross."""
    heights = {node: _height(node, layers) for node in sorted({*edges["sender"], *edges["node"]})}
    places: dict[str, tuple[float, int]] = {}
    rows: list[int] = []

    def near(node: str) -> float:
        senders = [places[own][0] for own in edges["sender"][edges["node"] == node] if own in places]
        return float(np.mean(senders)) if senders else 0.5

    for height in sorted(set(heights.values())):
        level = sorted((node for node in heights if heights[node] == height), key=near)
        most = max(MOST_IN_A_ROW * 10 // max(10, *map(len, level)) - any(len(node) > 9 for node in level), 1)
        count = -(-len(level) // most)
        for row in (level[start::count] for start in range(count)):
            # Staggered, so that edges between lone nodes do not lie on one line.
            shift = np.sin(2.4 * len(rows)) * (1 / len(row) - 1 / most) * 0.4
            places |= {node: ((index + 0.5) / len(row) + shift, len(rows)) for index, node in enumerate(row)}
            rows.append(int(np.floor(height)))
    return places, rows


def _height(node: str, layers: int) -> float:
    kind, *place = node.partition("@")[0].split(".")
    if not place:
        return -1 if kind == "embed" else layers
    return int(place[0]) + {"head": 0.25, "attn": 0.25, "mlp": 0.5}.get(kind, 0)
