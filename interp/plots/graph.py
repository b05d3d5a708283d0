"""A graph of a model's parts, with tokens across and layers up.

The figure keeps its nodes and edges in `layout.meta`, so that it can be laid out anew for another size. Its axes count
pixels from the top left corner, and `size` is the font's size.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from interp.errors import warn
from interp.plots import graph_layout, theme
from interp.plots.graph_layout import APART, Boxes, Points
from interp.plots.lettering import LINE, PAGE_WIDTH, note, shortened, width_of, wrapped

# Routing takes some seconds at this size, and grows with the cube of the nodes.
MOST_NODES, MOST_EDGES = 150, 1000
# The smaller font is for a graph that would be higher than was asked.
FONT_SIZE, SMALLER_FONT = 12, 10.5
TITLE_HEIGHT, MARGIN = 36, 4
# In font sizes: a box's height, the longest label in a box, and the longest that is turned under a column.
BOX_HEIGHT, LONGEST_LABEL, LONGEST_TURNED = 1.5, 9, 4.5
# In font sizes: the width of a column without nodes, and what a column would like for each edge that ends in it.
EMPTY_COLUMN, PER_EDGE = 1.3, 0.35
# Of a run of columns without nodes, so many are shown. The first of these limits at which the graph fits is taken.
LONGEST_RUNS = (15, 5, 3, 1)
# The weakest edge still has this width and this opacity.
THINNEST, PALEST = 0.8, 0.55
SIGNS = ("supports the answer", "works against it")
PORTS = {"q": "query", "k": "key", "v": "value"}
# The lengths of a dash and of the space after it, for a thin line.
DASHES = {"q": (7, 2.5), "k": (1.5, 2)}
NUMBERED = ("head", "neuron", "feature")
BAND = "#F4F5F7"


class Node(NamedTuple):
    """A box with a short `label`, in one of the graph's columns. `note` is shown when the pointer rests on it.

    The whole part of `row` is the layer, and its fraction orders the layer's parts. A row whose nodes are of the `kind`
    "embed" or "logits" is named after them.
    """

    name: str
    label: str
    column: int
    row: float
    effect: float | None = None
    kind: str = ""
    note: str = ""


class Edge(NamedTuple):
    """A line between two nodes, which it names. If it goes into a head, `port` is "q", "k" or "v"."""

    sender: str
    receiver: str
    effect: float
    port: str = ""


class _Column(NamedTuple):
    """A column as it is drawn. `position` is None where it stands for several that have no nodes."""

    position: int | None
    label: str


def draw_graph(
    nodes: Sequence[Node],
    edges: Sequence[Edge],
    columns: Sequence[str],
    *,
    title: str,
    value: str = "effect",
    column_title: str = "token",
    width: int = PAGE_WIDTH,
    height: int | None = None,
) -> go.Figure:
    """Draw a graph whose `columns` are tokens or places. `value` names the effects, with their unit.

    The nodes are the trace "nodes", with their names as customdata. A graph that needs more room than `width` and
    `height` takes it. Of more than `MOST_NODES` or `MOST_EDGES`, the strongest are drawn, with a warning.
    """
    if len(nodes) > MOST_NODES or len(edges) > MOST_EDGES:
        whole = f"{len(nodes):,} nodes and {len(edges):,} edges"
        nodes, edges = _strongest(nodes, edges)
        warn(f"A graph of {whole} is too large to draw, so the figure has only its strongest. The tables have all.")
        title += f" (only {len(nodes)} nodes and {len(edges):,} edges are drawn)"
    graph = {
        "nodes": [
            list(node._replace(column=int(node.column), row=float(node.row), effect=_finite(node.effect)))
            for node in nodes
        ],
        "edges": [list(edge._replace(effect=_finite(edge.effect) or 0.0)) for edge in edges],
        "columns": list(columns),
        "value": value,
        "column_title": column_title if columns else "",
    }
    heading = {"text": theme.literal(title), "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 10}}
    figure = go.Figure(layout={"template": theme.template(), "title": heading, "meta": {"across": 1, "graph": graph}})
    width, height = add_graph(figure, width, height, FONT_SIZE, TITLE_HEIGHT)
    return figure.update_layout(width=width, height=height, margin={"l": 0, "r": 0, "t": 0, "b": 0})


def _strongest(nodes: Sequence[Node], edges: Sequence[Edge]) -> tuple[list[Node], list[Edge]]:
    """Keep the nodes whose own effect or whose strongest edge is largest, and the strongest edges between them."""
    edges = sorted(edges, key=lambda edge: -abs(edge.effect))
    sizes = {node.name: abs(_finite(node.effect) or 0) for node in nodes}
    for edge in edges:
        for name in (edge.sender, edge.receiver):
            sizes[name] = max(sizes[name], abs(edge.effect))
    kept = set(sorted(sizes, key=lambda name: -sizes[name])[:MOST_NODES])
    between = [edge for edge in edges if {edge.sender, edge.receiver} <= kept]
    return [node for node in nodes if node.name in kept], between[:MOST_EDGES]


def _finite(effect: float | None) -> float | None:
    return float(effect) if effect is not None and math.isfinite(effect) else None


def with_nodes_marked(original: go.Figure, names: Collection[str], focus: str | None = None) -> go.Figure:
    """Give a copy in which these nodes are outlined, and the edges that do not touch the node `focus` are pale."""
    figure = go.Figure(original)
    *lines, boxes = figure.data
    colours = [
        "black" if name == focus else theme.COLOURS[4] if name in names else theme.MUTED for name in boxes.customdata
    ]
    boxes.marker.line = {"color": colours, "width": [0.8 if colour == theme.MUTED else 2.5 for colour in colours]}
    for line in lines:
        line.opacity = 1 if focus is None or focus in line.meta.values() else 0.12
    return figure


def add_graph(figure: go.Figure, width: int, height: int | None, size: float, top: float) -> tuple[int, int]:
    """Draw the figure's graph from `top` downwards, into a figure without traces. Give the size that it takes."""
    graph, size = figure.layout.meta["graph"], min(size, FONT_SIZE)
    nodes = [Node(*node) for node in graph["nodes"]]
    # The strongest edges are drawn last, and so lie on top.
    edges = sorted((Edge(*edge) for edge in graph["edges"]), key=lambda edge: abs(edge.effect))
    grid = _Grid(nodes, edges, graph["columns"] or [""], width, size)
    key_shapes, key_notes, below_key = _key(nodes, edges, graph["value"], grid.width, size, top)
    grid.set_heights(below_key, None if height is None else height - below_key - grid.labels_height)
    needed = math.ceil(grid.bottom + grid.labels_height - 1e-6)
    if height is not None and needed > height and size > SMALLER_FONT:
        return add_graph(figure, width, height, SMALLER_FONT, top)
    height = max(height or 0, needed)
    strengths = _strengths([edge.effect for edge in edges])
    boxes = grid.boxes(0.3 + strengths)
    paths = graph_layout.routes(boxes, grid.links, (grid.left - 2, grid.width - 2))
    lines = [_line(*parts, graph["value"], size) for parts in zip(edges, paths, strengths, strict=True)]
    figure.add_traces([*lines, _bars(nodes, grid.labels, boxes, graph["value"], size)])
    figure.layout.shapes = [*grid.bands(), *key_shapes]
    figure.layout.annotations = [*figure.layout.annotations, *key_notes, *grid.axis_notes(graph["column_title"])]
    hidden = {"visible": False, "fixedrange": True}
    figure.update_layout(xaxis={**hidden, "range": [0, grid.width]}, yaxis={**hidden, "range": [height, 0]})
    # An edge answers the pointer only from close by, so that it does not take a click that is meant for a box.
    figure.update_layout(showlegend=False, barmode="overlay", hoverdistance=4)
    return grid.width, height


class _Grid:
    """The columns and lines in which the boxes lie. A layer has as many lines as its boxes need."""

    def __init__(self, nodes: list[Node], edges: list[Edge], tokens: list[str], width: int, size: float) -> None:
        self.nodes, self.size = nodes, size
        indices = {node.name: index for index, node in enumerate(nodes)}
        self.links = np.array([[indices[edge.sender], indices[edge.receiver]] for edge in edges], int).reshape(-1, 2)
        self.labels = [shortened(theme.visible(node.label), LONGEST_LABEL * size, size) for node in nodes]
        self.box_widths = np.array([width_of(label, size) + 0.6 * size for label in self.labels])
        self.layer_names = {math.floor(node.row): _layer_name(node) for node in nodes}
        # This holds "embed", or a layer's number and the turned title "layer".
        self.left = MARGIN + 3.6 * size
        room = width - self.left - MARGIN
        for longest_run in LONGEST_RUNS:
            self.columns = _shown_columns(tokens, {node.column for node in nodes}, longest_run)
            least, wanted, counts = np.array([self._demand(column) for column in self.columns]).T
            if wanted.sum() <= room:
                break
        widths = graph_layout.shared_widths(least, wanted, counts**1.5, room)
        self.borders = self.left + np.cumsum([0, *widths])
        self.width = max(width, math.ceil(self.borders[-1] + MARGIN - 1e-6))
        slots = {column.position: slot for slot, column in enumerate(self.columns)}
        self.slots = [slots[node.column] for node in nodes]
        self.lines = graph_layout.stacked_lines([n.row for n in nodes], self.slots, self.box_widths, widths, self.links)
        self.is_turned = [width_of(c.label, size) + 2 > room for c, room in zip(self.columns, widths, strict=True)]
        turned = [width_of(c.label, size) for c, turned in zip(self.columns, self.is_turned, strict=True) if turned]
        upright = LINE * size if any(tokens) else 0
        self.labels_height = min(max([upright, *turned]), LONGEST_TURNED * size) + 2 * MARGIN

    def _demand(self, column: _Column) -> tuple[float, float, int]:
        """Give the width that a column needs, the width that it would like, and its number of nodes."""
        members = [index for index, node in enumerate(self.nodes) if node.column == column.position]
        if not members:
            return EMPTY_COLUMN * self.size, EMPTY_COLUMN * self.size, 0
        by_row: Counter[float] = Counter()
        for index in members:
            by_row[self.nodes[index].row] += self.box_widths[index] + APART
        least = self.box_widths[members].max() + APART
        # Some edges fit beside the boxes as it is.
        for_edges = least + (np.isin(self.links[:, 1], members).sum() - 8) * PER_EDGE * self.size
        return least, max(*by_row.values(), for_edges), len(members)

    def set_heights(self, top: float, room: float | None) -> None:
        """Space the lines evenly in the `room`, or else so that the graph is about 3/5 as high as it is wide."""
        lines = sorted(set(self.lines), reverse=True)
        count = max(len(lines), 1)
        pitch = min(0.6 * self.width / count, 5 * self.size) if room is None else room / count
        self.pitch = max(pitch, BOX_HEIGHT * self.size + APART - 2)
        self.ys = {line: top + (nth + 0.5) * self.pitch for nth, line in enumerate(lines)}
        self.top, self.bottom = top, top + count * self.pitch

    def boxes(self, strengths: np.ndarray) -> Boxes:
        halves = np.column_stack([self.box_widths, np.full(len(self.nodes), BOX_HEIGHT * self.size)]) / 2
        bounds = np.column_stack([self.borders[:-1], self.borders[1:]])[self.slots]
        return graph_layout.placed(
            np.array([self.ys[line] for line in self.lines]), halves, bounds, self.links, strengths
        )

    def _layer_spans(self) -> dict[int, tuple[float, float]]:
        """Give each layer's top and bottom."""
        ys = {layer: [y for line, y in self.ys.items() if line[0] == layer] for layer in self.layer_names}
        return {layer: (min(y) - self.pitch / 2, max(y) + self.pitch / 2) for layer, y in ys.items()}

    def bands(self) -> list[dict[str, Any]]:
        """Shade the columns that have nodes, with a white gap between layers."""
        path = "".join(
            f"M{self.borders[slot] + 1.5:.1f},{top + 1:.1f}H{self.borders[slot + 1] - 1.5:.1f}V{bottom - 1:.1f}"
            f"H{self.borders[slot] + 1.5:.1f}Z"
            for slot in sorted(set(self.slots))
            for top, bottom in self._layer_spans().values()
        )
        return [{"type": "path", "path": path, "fillcolor": BAND, "line": {"width": 0}, "layer": "below", "opacity": 1}]

    def axis_notes(self, column_title: str) -> list[dict[str, object]]:
        size, spans = self.size, self._layer_spans()
        notes = [
            note([self.layer_names[layer]], self.left - MARGIN, (top + bottom - LINE * size) / 2, size, "right")
            for layer, (top, bottom) in spans.items()
        ]
        if numbered := [span for layer, span in spans.items() if self.layer_names[layer].isdigit()]:
            notes.append(note(["layer"], MARGIN, (np.min(numbered) + np.max(numbered)) / 2, size, "left", turned=True))
        for slot, column in enumerate(self.columns):
            x, colour = self.borders[slot : slot + 2].mean(), theme.INK if slot in self.slots else theme.MUTED
            is_turned = self.is_turned[slot]
            label = shortened(column.label, LONGEST_TURNED * size, size) if is_turned else column.label
            notes.append(
                note([label], x, self.bottom + MARGIN, size, colour=colour, turned=is_turned) | {"yanchor": "top"}
            )
        notes.append(note([column_title], self.left - MARGIN, self.bottom + MARGIN, size, "right"))
        return [annotation for annotation in notes if annotation["text"]]


def _layer_name(node: Node) -> str:
    return node.kind if node.kind in ("embed", "logits") else str(math.floor(node.row))


def _shown_columns(tokens: list[str], occupied: set[int], longest_run: int) -> list[_Column]:
    """List the columns, with "…" for the middle of each run without nodes that is longer than `longest_run`."""
    shown = []
    columns = [_Column(index, token and theme.visible(token)) for index, token in enumerate(tokens)]
    for has_nodes, members in groupby(columns, lambda column: column.position in occupied):
        run, kept = list(members), (longest_run - 1) // 2
        is_folded = not has_nodes and len(run) > longest_run
        shown += [*run[:kept], _Column(None, "…"), *run[len(run) - kept :]] if is_folded else run
    return shown


def _strengths(effects: list[float]) -> np.ndarray:
    """Give each effect's weight in the drawing, from 0 to 1. The root keeps middling effects apart from tiny ones."""
    sizes = np.abs(effects)
    return np.sqrt(sizes / (sizes.max(initial=0) or 1))


def _stroke(colour: str, port: str, width: float) -> dict[str, Any]:
    dash = ",".join(f"{length * max(width, 1) ** 0.5:.1f}px" for length in DASHES.get(port, ()))
    return {"color": colour, "width": round(width, 2), "dash": dash or "solid"}


def _line(edge: Edge, path: Points, strength: float, value: str, size: float) -> dict[str, Any]:
    colour = theme.colour(int(edge.effect < 0), round(PALEST + (0.95 - PALEST) * strength, 2))
    port = f" ({PORTS[edge.port]})" if edge.port else ""
    text = [f"{edge.sender} → {edge.receiver}{port}", f"{value}: {edge.effect:.3g}"]
    x, y = path.round(1).T.tolist()
    line = _stroke(colour, edge.port, THINNEST + 0.36 * size * strength**1.5)
    hover = {"hovertext": "<br>".join(map(theme.literal, text)), "hoverinfo": "text"}
    return {
        "type": "scatter",
        "mode": "lines",
        "x": x,
        "y": y,
        "line": line,
        "meta": {"sender": edge.sender, "receiver": edge.receiver},
        **hover,
    }


def _bars(nodes: list[Node], labels: list[str], boxes: Boxes, value: str, size: float) -> go.Bar:
    """Draw the boxes as bars, since a click anywhere on a bar finds it."""
    (x, y), (half_width, half_height) = boxes.centres.T, boxes.halves.T
    effects = [node.effect or 0.0 for node in nodes]
    fills = [_tint(effect, strength) for effect, strength in zip(effects, _strengths(effects), strict=True)]
    hovers = []
    for node in nodes:
        lines = [node.name, node.note, "" if node.effect is None else f"{value}: {node.effect:.3g}"]
        hovers.append("<br>".join(theme.literal(line) for line in lines if line))
    bars = go.Bar(name="nodes", orientation="h", customdata=[node.name for node in nodes], hovertext=hovers)
    bars.update(
        base=(x - half_width).tolist(), x=(2 * half_width).tolist(), y=y.tolist(), width=(2 * half_height).tolist()
    )
    bars.update(text=list(map(theme.literal, labels)), textfont={"size": size, "color": "black"}, hoverinfo="text")
    bars.update(textposition="inside", insidetextanchor="middle", textangle=0, constraintext="none")
    return bars.update(marker={"color": fills, "line": {"color": theme.MUTED, "width": 0.8}, "cornerradius": 3})


def _tint(effect: float, strength: float) -> str:
    """Mix white with the colour of the effect's sign, and keep it light enough for black letters."""
    full = np.array(hex_to_rgb(theme.COLOURS[int(effect < 0)]))
    return "#{:02X}{:02X}{:02X}".format(*np.rint(255 + 0.6 * strength * (full - 255)).astype(int))


def _labels_explained(nodes: list[Node]) -> list[str]:
    """Say how to read one label of each kind that is two numbers, as in "9.8 is head 8 of layer 9"."""
    remarks: dict[str, str] = {}
    for node in nodes:
        numbers = re.fullmatch(r"\D?(\d+)\.(\d+)", node.label)
        # Two equal numbers would not show which of them is the layer.
        if numbers and node.kind in NUMBERED and numbers[1] != numbers[2]:
            remarks.setdefault(node.kind, f"{node.label} is {node.kind} {numbers[2]} of layer {numbers[1]}")
    return list(remarks.values())


def _key(
    nodes: list[Node], edges: list[Edge], value: str, width: int, size: float, top: float
) -> tuple[list[dict[str, Any]], list[dict[str, object]], float]:
    """Explain the colours, dashes, widths and labels that are used. Give the shapes, the notes, and where they end."""
    node_effects = [node.effect for node in nodes if node.effect is not None]
    effects = [*node_effects, *(edge.effect for edge in edges)]
    signs = sorted({int(effect < 0) for effect in effects})
    entries: list[tuple[str, dict[str, Any] | None]] = [
        (SIGNS[sign], _stroke(theme.COLOURS[sign], "", 2.5)) for sign in signs
    ]
    ports = {edge.port for edge in edges}
    entries += [
        (f"into a {name}", _stroke(theme.INK, port, 1.3))
        for port, name in PORTS.items()
        if port in ports & DASHES.keys()
    ]
    if ports & DASHES.keys() and ports - DASHES.keys():
        entries.append(("into anything else", _stroke(theme.INK, "", 1.3)))
    largest = [f"widest edge {abs(edges[-1].effect):.3g}"] if edges else []
    largest += [f"darkest node {max(map(abs, node_effects)):.3g}"] if node_effects else []
    remarks = [f"{value}: {', '.join(largest)}"] if largest else []
    for remark in [*remarks, *_labels_explained(nodes)]:
        entries += [(line, None) for line in wrapped(remark, width - 2 * MARGIN, size)]
    shapes, notes, x = [], [], float(MARGIN)
    for text, stroke in entries:
        indent = 2.4 * size if stroke else 0
        if x > MARGIN and x + indent + width_of(text, size) > width - MARGIN:
            x, top = MARGIN, top + LINE * size
        if stroke:
            y = top + 0.6 * size
            shapes.append({"type": "line", "x0": x, "x1": x + 2 * size, "y0": y, "y1": y, "line": stroke, "opacity": 1})
        notes.append(note([text], x + indent, top, size, "left", colour=theme.INK if stroke else theme.MUTED))
        x += indent + width_of(text, size) + size
    return shapes, notes, top + (LINE + 0.5) * size
