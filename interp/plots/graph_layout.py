"""Where a graph's boxes and edges lie. We place the boxes, and Graphviz routes the edges around them.

Lengths are in pixels from the top left corner. A *link* is a pair of boxes' indices, with the sender first.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

Points = Float[np.ndarray, "point 2"]
Links = Int[np.ndarray, "link 2"]
# An edge keeps this far from every box but its own two.
CLEARANCE = 4
# Between boxes that lie side by side, there is room for edges to pass.
APART = 2 * CLEARANCE + 4
# Edges between the same two boxes run this far apart.
SIDE_BY_SIDE = 2.3
# A box tries so many places in its column, in each of so many rounds.
PLACES, ROUNDS = 24, 4
# The points of a drawn edge lie about this far apart.
STEP = 6
# Graphviz keeps global state, and the explorer draws from several threads.
_GRAPHVIZ = threading.Lock()


@dataclass(frozen=True)
class Boxes:
    """The boxes' centres, and half of each one's width and height."""

    centres: Float[np.ndarray, "box 2"]
    halves: Float[np.ndarray, "box 2"]


def shared_widths(least: np.ndarray, wanted: np.ndarray, weights: np.ndarray, room: float) -> np.ndarray:
    """Share the room among columns: each gets its `least`, then up to what it `wanted`, and then by `weights`."""
    spare, lacking = max(room - least.sum(), 0), np.maximum(wanted - least, 0)
    given = min(spare, lacking.sum())
    return least + given * lacking / (lacking.sum() or 1) + (spare - given) * weights / (weights.sum() or 1)


def stacked_lines(
    rows: Sequence[float], columns: Sequence[int], widths: np.ndarray, rooms: np.ndarray, links: Links
) -> list[tuple[int, int]]:
    """Give each box its layer and its line in that layer: the lowest above its senders where its column has room."""
    lines: dict[int, tuple[int, int]] = {}
    filled: dict[tuple[int, int, int], float] = defaultdict(float)
    for box in np.argsort(rows, kind="stable"):
        layer, column, needed = math.floor(rows[box]), columns[box], widths[box] + APART
        senders = [lines[sender] for sender in links[links[:, 1] == box, 0] if sender in lines]
        line = max((below + 1 for sender_layer, below in senders if sender_layer == layer), default=0)
        while filled[layer, line, column] and filled[layer, line, column] + needed > rooms[column] + 1e-6:
            line += 1
        filled[layer, line, column] += needed
        lines[box] = layer, line
    return [lines[box] for box in range(len(rows))]


def placed(
    ys: np.ndarray, halves: np.ndarray, bounds: Float[np.ndarray, "box 2"], links: Links, strengths: np.ndarray
) -> Boxes:
    """Place each box at its height and between its `bounds`, so that strong edges are short and need no detour."""
    boxes = Boxes(np.column_stack([bounds.mean(axis=1), ys]), halves)
    cells = defaultdict(list)
    for box in np.argsort(-ys, kind="stable"):
        cells[ys[box], bounds[box, 0]].append(box)
    for members in cells.values():
        _spread(boxes, members, bounds[members[0]], links)
    for _ in range(ROUNDS):
        for members in cells.values():
            for box in members:
                neighbours = [other for other in members if other != box]
                _move_to_best_place(boxes, box, neighbours, bounds[box], links, strengths)
    return boxes


def _spread(boxes: Boxes, members: list[int], bounds: np.ndarray, links: Links) -> None:
    """Space out the boxes of one line of a column, in the order of their senders."""
    xs = boxes.centres[:, 0]
    order = sorted(members, key=lambda box: np.mean([xs[box], *xs[links[links[:, 1] == box, 0]]]))
    widths = 2 * boxes.halves[order, 0]
    shares = widths + (bounds[1] - bounds[0] - widths.sum()) / len(order)
    xs[order] = bounds[0] + np.cumsum(shares) - shares / 2


def _move_to_best_place(
    boxes: Boxes, box: int, neighbours: list[int], bounds: np.ndarray, links: Links, strengths: np.ndarray
) -> None:
    centres, padded = boxes.centres, boxes.halves + CLEARANCE + 1
    reach = boxes.halves[box, 0] + APART / 2
    xs = np.linspace(bounds[0] + reach, bounds[1] - reach, PLACES)
    xs = xs[(np.abs(xs[:, None] - centres[neighbours, 0]) >= reach + boxes.halves[neighbours, 0] + APART / 2).all(1)]
    places = np.column_stack([[centres[box, 0], *xs], np.full(len(xs) + 1, centres[box, 1])])
    is_own = (links == box).any(axis=1)
    partners, others = links[is_own].sum(axis=1) - box, links[~is_own]
    blocks = _crosses(centres[others[:, 0]], centres[others[:, 1]], places[:, None], padded[box])
    is_blocked = _crosses(places[:, None, None], centres[partners, None], centres, padded)
    is_blocked[:, :, box] = is_blocked[:, np.arange(len(partners)), partners] = False
    # A detour costs as much as going this many pixels sideways.
    detour = 300
    sideways = np.abs(places[:, None, 0] - centres[partners, 0])
    costs = blocks @ strengths[~is_own] + (is_blocked.sum(axis=2) + sideways / detour) @ strengths[is_own]
    # Of equal places, the one nearest to the column's middle wins.
    centres[box] = places[np.argmin(costs + np.abs(places[:, 0] - bounds.mean()) / detour / 10)]


def _crosses(starts: np.ndarray, ends: np.ndarray, centres: np.ndarray, halves: np.ndarray) -> Bool[np.ndarray, "..."]:
    """Say whether straight lines meet boxes. The arrays are broadcast, and their last axis holds x and y."""
    along, off = (ends - starts) / 2, centres - (starts + ends) / 2
    (dx, dy), (x, y), (a, b) = (np.moveaxis(array, -1, 0) for array in (along, off, halves))
    is_on_line = np.abs(dy * x - dx * y) < a * np.abs(dy) + b * np.abs(dx)
    return is_on_line & (np.abs(x) < a + np.abs(dx)) & (np.abs(y) < b + np.abs(dy))


def routes(boxes: Boxes, links: Links, sides: tuple[float, float]) -> list[Points]:
    """Give each link's path from one box's rim to the other's, between the x of the two `sides`.

    Links between the same boxes run side by side, with the last of them in the middle.
    """
    import pygraphviz

    parallel = defaultdict(list)
    for index, (sender, receiver) in enumerate(links.tolist()):
        parallel[sender, receiver].append(index)
    if not parallel:
        return []
    # Two walls keep the edges in the picture.
    walls = [[x, 0, 10, 2 * boxes.centres[:, 1].max()] for x in (sides[0] - CLEARANCE - 10, sides[1] + CLEARANCE + 10)]
    # Graphviz takes places in points and sizes in inches. Only numbers go to it, and none of the user's text.
    nodes = (
        f'{box} [pos="{x:.2f},{y:.2f}", width={a / 36:.4f}, height={b / 36:.4f}]'
        for box, (x, y, a, b) in enumerate([*np.hstack([boxes.centres, boxes.halves]), *walls])
    )
    settings = [f'splines=true; notranslate=true; esep="+{CLEARANCE}"', 'node [shape=box, fixedsize=true, label=""]']
    statements = [*settings, *nodes, *(f"{sender} -> {receiver} [dir=none]" for sender, receiver in parallel)]
    with _GRAPHVIZ:
        graph = pygraphviz.AGraph(string=f"digraph {{ {'; '.join(statements)} }}")
        # This engine leaves the nodes where they are.
        graph.layout("nop2")
        splines = {pair: graph.get_edge(*pair).attr["pos"] for pair in parallel}
        graph.close()
    paths = {}
    for pair, indices in parallel.items():
        path = _sampled(np.array([point.split(",") for point in splines[pair].split()], float))
        for nth, index in enumerate(reversed(indices)):
            paths[index] = _shifted(path, (-1) ** nth * math.ceil(nth / 2) * SIDE_BY_SIDE)
    return [paths[index] for index in range(len(links))]


def _sampled(controls: Points) -> Points:
    """Give points along a chain of cubic Bézier curves."""
    points = [controls[:1]]
    for start in range(0, len(controls) - 1, 3):
        curve = controls[start : start + 4]
        count = math.ceil(np.linalg.norm(np.diff(curve, axis=0), axis=1).sum() / STEP) + 1
        t = np.linspace(0, 1, count + 1)[1:, None]
        points.append(np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]) @ curve)
    return np.vstack(points)


def _shifted(path: Points, distance: float) -> Points:
    """Move a path sideways, all but its two ends."""
    along = np.gradient(path, axis=0)
    sideways = along[:, ::-1] * [1, -1] / np.linalg.norm(along, axis=1, keepdims=True).clip(1e-9)
    steps = np.arange(len(path))
    return path + sideways * distance * np.minimum(np.minimum(steps, steps[::-1]) / 3, 1)[:, None] ** 0.5
