"""The drawing of a graph, measured in the figure's own geometry."""

from itertools import combinations

import numpy as np
import plotly.io
import pytest

import interp
from interp.plots import graph_layout
from interp.plots.graph import Edge, Node, draw_graph, with_nodes_marked
from interp.plots.layout import fitted
from tests.every_probe import SAVED


def random_graph(seed=0, n_nodes=30, n_edges=100, n_tokens=15):
    """Like that of one prompt, it has most of its nodes at the last token."""
    rng, last = np.random.default_rng(seed), n_tokens - 1
    nodes = [Node("logits", " Mary", last, 12, kind="logits")]
    for index in range(n_nodes):
        layer, is_head = rng.integers(12), rng.random() < 0.7
        column = last if rng.random() < 0.6 else rng.choice([2, 4, last - 4])
        label, stage = (f"{layer}.{index}", 0.25) if is_head else (f"n{layer}.{100 * index}", 0.5)
        nodes.append(Node(f"node {index}", label, column, layer + stage, rng.normal(), "head" if is_head else "neuron"))
    possible = [
        Edge(sender.name, receiver.name, rng.normal() ** 5, port)
        for sender in nodes
        for receiver in nodes
        for port in (("q", "k", "v") if receiver.kind == "head" else ("",))
        if sender.row < receiver.row and sender.column <= receiver.column
    ]
    edges = [possible[index] for index in rng.permutation(len(possible))[:n_edges]]
    return draw_graph(nodes, edges, [f" word{n}" for n in range(n_tokens)], title="A graph")


def boxes_of(figure):
    """Each node's centre, and half of its width and height."""
    bars = figure.data[-1]
    sizes = zip(bars.customdata, bars.base, bars.x, bars.y, bars.width, strict=True)
    return {name: (np.array([x + w / 2, y]), np.array([w, h]) / 2) for name, x, w, y, h in sizes}


def faults(figure):
    """Boxes that overlap, edges that miss their own boxes, and edges within a pixel of another box."""
    boxes = boxes_of(figure)
    names, (centres, halves) = np.array(list(boxes)), map(np.array, zip(*boxes.values(), strict=True))
    found = [
        f"{first} overlaps {second}"
        for first, second in combinations(boxes, 2)
        if (abs(boxes[first][0] - boxes[second][0]) < boxes[first][1] + boxes[second][1]).all()
    ]
    for line in figure.data[:-1]:
        corners, ends = np.column_stack([line.x, line.y]), [line.meta["sender"], line.meta["receiver"]]
        points = np.linspace(corners[:-1], corners[1:], 12).reshape(-1, 1, 2)
        is_met = (abs(points - centres) < halves + 1).all(axis=2).any(axis=0)
        found += [f"{ends} meets {name}" for name in names[is_met] if name not in ends]
        if not 0 < min(line.x) <= max(line.x) < figure.layout.width:
            found.append(f"{ends} leaves the picture")
        for name, point in zip(ends, corners[[0, -1]], strict=True):
            if abs((abs(point - boxes[name][0]) - boxes[name][1]).max()) > 1.5:
                found.append(f"{ends} does not end at the rim of {name}")
    return found


@pytest.fixture(scope="module")
def graph():
    return random_graph()


def test_no_edge_meets_another_nodes_box_on_a_screen_or_in_print(graph):
    assert len(graph.data) == 101
    assert faults(graph) == []
    assert faults(fitted(graph, 317)) == []


def test_the_check_finds_edges_that_are_not_routed(monkeypatch):
    monkeypatch.setattr(
        graph_layout, "routes", lambda boxes, links, sides: list(np.linspace(*boxes.centres[links.T], 40, axis=1))
    )
    assert any("meets" in fault for fault in faults(random_graph(n_edges=40)))


def test_a_circuits_graph_is_routed_and_has_each_edge_between_its_own_nodes():
    found = interp.open_result(SAVED["circuit"])
    figure = found.graph(60)
    assert faults(figure) == []
    drawn = sorted((line.meta["sender"], line.meta["receiver"]) for line in figure.data[:-1])
    with pytest.raises(interp.InputError, match="has no node"):
        found.node_details("head.9.9")
    edges = found.edges(60)
    assert drawn == sorted(zip(edges["sender"], edges["receiver"].map(found._node_of), strict=True))


def test_tokens_go_across_and_layers_up_and_the_weakest_edge_is_visible(graph):
    centres = {name: centre for name, (centre, _) in boxes_of(graph).items()}
    for first, second in combinations([Node(*node) for node in graph.layout.meta["graph"]["nodes"]], 2):
        x, y = centres[second.name] - centres[first.name]
        assert first.column == second.column or (x > 0) == (second.column > first.column)
        assert int(first.row) == int(second.row) or (y < 0) == (second.row > first.row)
    assert all(line.y[-1] < line.y[0] for line in graph.data[:-1])
    assert min(line.line.width for line in graph.data[:-1]) >= 0.8
    assert min(float(line.line.color.rstrip(")").split(",")[3]) for line in graph.data[:-1]) >= 0.4


def test_edges_into_one_heads_query_key_and_value_differ_in_their_path_and_dashes():
    nodes = [Node("a", "a", 0, 0), Node("b", "b", 0, 1)]
    lines = draw_graph(nodes, [Edge("a", "b", 1, port) for port in "qkv"], [], title="").data[:-1]
    assert len({line.line.dash for line in lines}) == 3
    assert min(np.diff(sorted(line.x[len(line.x) // 2] for line in lines))) > 2


def test_marking_outlines_nodes_and_pales_the_edges_of_others(graph):
    marked = with_nodes_marked(graph, ["node 3"], focus="logits")
    bars = marked.data[-1]
    outlined = {name for name, width in zip(bars.customdata, bars.marker.line.width, strict=True) if width > 1}
    assert outlined == {"node 3", "logits"}
    assert all((line.opacity == 1) == (line.meta["receiver"] == "logits") for line in marked.data[:-1])
    assert graph.data[0].opacity is None


def test_a_long_prompt_is_folded_and_an_empty_graph_is_drawn():
    figure = plotly.io.from_json(random_graph(n_nodes=8, n_edges=5, n_tokens=500).to_json())
    texts = [annotation.text for annotation in fitted(figure, 662).layout.annotations]
    assert {"…", "word499"} <= set(texts)
    assert "word250" not in texts
    assert boxes_of(draw_graph([], [], [], title="Nothing")) == {}


def test_of_too_large_a_graph_the_strongest_part_is_drawn_and_the_title_says_so(monkeypatch):
    monkeypatch.setattr("interp.plots.graph.MOST_NODES", 3)
    nodes = [
        Node(name, name, 0, row, effect)
        for row, (name, effect) in enumerate(zip("abcd", [1, 2, -3, None], strict=True))
    ]
    with pytest.warns(interp.InterpWarning, match="4 nodes and 2 edges is too large"):
        figure = draw_graph(nodes, [Edge("a", "d", 0.1), Edge("c", "d", 5)], [], title="A")
    assert list(boxes_of(figure)) == ["b", "c", "d"]
    assert "only 3 nodes and 1 edge" in figure.layout.title.text


def test_a_graph_that_is_too_wide_for_a_column_says_so_and_keeps_its_boxes_apart(tmp_path):
    figure = draw_graph([Node(str(n), "MLP 0", n, 0.5, 1) for n in range(12)], [], ["a"] * 12, title="")
    with pytest.warns(interp.InterpWarning, match=r"this graph needs \d+ by \d+ pixels"):
        interp.save_figure(figure, tmp_path / "a.html", size="column")
    assert faults(fitted(figure, 317)) == []
