"""What the jobs of `circuit` and `check_circuit` share: the graph with its places, and the stage behind MIB's areas."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import pandas as pd

from interp.arguments import listed
from interp.backend.sites import as_at
from interp.edits.alignment import Aligned, naming, require_both_sides
from interp.edits.options import At, MetricChoice
from interp.edits.patching import Patching, Target
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Task, chunked
from interp.methods.circuits.faithfulness import MIB_SHARES
from interp.methods.circuits.graph import OTHER, Graph
from interp.methods.circuits.members import Members
from interp.methods.circuits.rewiring import PreparedPair, measure_circuits, prepare_pairs
from interp.methods.inputs import pairs_of, with_columns
from interp.results.files import Tables

MOST_PLACES = 32
RowsOfPair = Callable[[Graph, Target, PreparedPair], pd.DataFrame]


class GraphJob(Job):
    def __init__(
        self, runner: Runner, items: Sequence[Aligned], at: At | Iterable[At] | None, metric: MetricChoice, seed: int
    ) -> None:
        super().__init__(runner, pairs_of(items))
        self.patching = Patching("necessity", metric=metric, seed=seed)
        places = [] if at is None else list(dict.fromkeys(map(as_at, listed("at", at))))
        if {"each", "all", OTHER} & set(places) or len(places) > MOST_PLACES:
            raise InputError(
                f'A circuit has up to {MOST_PLACES} places, each a span, "last" or a position, as in '
                f'at=["edit", "last"]. The remaining tokens are the place "{OTHER}".'
            )
        require_both_sides(pairs_of(items), "a circuit")
        self.patching.check(runner, items, [], "all")
        self.graph = Graph(runner, places)
        # This refuses a pair that lacks one of the places.
        for item in items:
            with naming(item.where):
                self.graph.spans(item)

        self.facts = self.graph.shape

    def task_for(self, table: str, rows_of_pair: RowsOfPair) -> Task:
        """Make the task that fills a table with each pair's rows."""
        return partial(_tabulate, table=table, rows_of_pair=rows_of_pair, at=self.graph.at, patching=self.patching)

    def curve_stage(self, items: Sequence[Aligned], by_size: Members, by_sign: Members) -> Stage:
        """Make the stage that gives the table "curve", with a row for each item and each of MIB's shares.

        Its `effect` is that of the members with the largest scores, and `signed_effect` that of the most helpful ones.
        """
        task = self.task_for("curve", partial(_curve_rows, by_size, by_sign))
        return Stage("curve", task, chunked(items, (lambda item: 1, 8)))


def _tabulate(
    runner: Runner, items: Sequence[Aligned], table: str, rows_of_pair: RowsOfPair, at: Sequence[At], patching: Patching
) -> Tables:
    # A graph holds the model, so it cannot be sent to a worker. Each task makes it again.
    graph = Graph(runner, at)
    frames = [
        rows_of_pair(graph, target, pair).assign(index=index)
        for index, (target, pair) in enumerate(prepare_pairs(graph, patching, items))
    ]
    return {table: with_columns(pd.concat(frames, ignore_index=True), pairs_of(items), extra=table == "table")}


def _curve_rows(by_size: Members, by_sign: Members, graph: Graph, target: Target, pair: PreparedPair) -> pd.DataFrame:
    # MIB prunes the nodes with no way in or out. They can stay: one with no way in writes its corrupt output anyway,
    # and nothing reads one with no way out.
    rows = pd.DataFrame({"share": MIB_SHARES})
    for column, ranked in (("effect", by_size), ("signed_effect", by_sign)):
        sizes = [int(len(ranked) * share) for share in MIB_SHARES]
        distinct = sorted({0, *sizes})
        metrics, _ = measure_circuits(graph, pair, list(map(np.arange, distinct)), ranked.edges_of)
        rows[column] = metrics[np.searchsorted(distinct, sizes)] - metrics[0]
    return rows.assign(gap=rows["effect"].iloc[-1])
