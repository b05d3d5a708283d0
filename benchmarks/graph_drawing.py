"""How long does it take to lay out and draw a graph? Run as `python -m benchmarks.graph_drawing`."""

import time

from tests.plots.test_graph import faults, random_graph

# Nodes and edges: the default of `explain`, the largest circuit in a report, and the most that are drawn.
SIZES = ((30, 100), (60, 200), (149, 1000))


def main() -> None:
    # The first figure loads much of plotly.
    random_graph(n_nodes=3, n_edges=1)
    for n_nodes, n_edges in SIZES:
        start = time.process_time()
        figure = random_graph(n_nodes=n_nodes, n_edges=n_edges)
        seconds = time.process_time() - start
        print(f"{n_nodes + 1} nodes and {n_edges} edges: {seconds:.2f} s, {len(faults(figure))} faults in the geometry")


if __name__ == "__main__":
    main()
