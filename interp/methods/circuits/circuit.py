"""How few edges or nodes does the model need?"""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial

import numpy as np
import pandas as pd

from interp.arguments import listed
from interp.edits.alignment import Aligned, tokenise
from interp.edits.options import At
from interp.edits.patching import Patching, Target
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError
from interp.jobs.job import Stage, Stages, chunked
from interp.methods.circuits.circuit_result import MOST_DRAWN
from interp.methods.circuits.graph import SENDER_SITES, Graph
from interp.methods.circuits.graph_job import GraphJob
from interp.methods.circuits.members import Members
from interp.methods.circuits.options import FindCircuit
from interp.methods.circuits.rewiring import PreparedPair, edge_scores, measure_circuits
from interp.methods.circuits.searches import helpful_first, search_in
from interp.methods.holding_out import warn_of_twins
from interp.methods.inputs import as_pairs, runner_and_items
from interp.methods.marking import mark_circuit
from interp.methods.options import PairSource
from interp.methods.patching.gradients import require_gradient
from interp.methods.reading.one_text import pattern_rows
from interp.results.base import Result
from interp.results.files import Tables
from interp.seeds import stream
from interp.stats.folds import even_folds
from interp.stimuli.items import stimulus_key

# The sizes that are tested by default, as shares of the model's members.
DEFAULT_SHARES = {"edge": (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.2), "node": (0.025, 0.05, 0.1, 0.2, 0.5)}
# For the explorer, the attention among this many last tokens of the first held-out text is kept.
KEPT_TOKENS = 40


class CircuitJob(GraphJob):
    def __init__(self, options: FindCircuit) -> None:
        runner, items = runner_and_items(options.model, options.pairs)
        self.train, self.test = _split(runner, items, options.held_out, options.seed)
        super().__init__(runner, self.train + self.test, options.at, options.metric, options.seed)
        runner.network.require_gradients()
        self.options = options
        self.search = search_in(vars(options))
        self.members = Members.all_in(self.graph, options.level)
        self.sizes = _sizes(options, len(self.members))
        # The table of ranked members is "edges" or "nodes". A circuit of nodes has both, to draw its graph.
        self.ranking_table = f"{options.level}s"
        self.other_tables = ["edges", self.ranking_table, "curve", "attention"]

        # A run with a backward pass counts twice.
        tests = len(self.test) * len(self.sizes) * (1 + self.options.controls)
        self.cells = 2 * self.search.count_gradient_runs(len(self.train)) + tests
        # A search that has no updates records None for them.
        search = {"updates": None} | asdict(self.search)
        self.arguments = search | {self.ranking_table: self.sizes, "held_out": len(self.test), "at": self.graph.at}
        self.marked_item = mark_circuit(runner, self.test[0])

    def stages(self) -> Stages:
        tables = yield from self._rank()
        ranking = tables[self.ranking_table]
        by_size = Members.from_names(self.graph, ranking[self.members.names.columns])
        tables |= yield self._test_stage(by_size)
        by_sign = Members.from_names(self.graph, helpful_first(ranking, vars(self.options)))
        tables |= yield self.curve_stage(self.test, by_size, by_sign)
        return tables | _attention(self.runner, self.test[0], tables["edges"])

    def _rank(self) -> Generator[Stage, Tables, Tables]:
        """Score every edge on the training pairs, and give the tables of the members in their order."""
        graph, steps = self.graph, self.options.steps
        group_sizes = Counter(item.pair.group for item in self.train)
        weights = {group: 1 / size / len(group_sizes) for group, size in group_sizes.items()}
        task = partial(_score, at=graph.at, patching=self.patching, steps=steps, weights=weights)
        share = 2 * len(self.train) * steps / self.cells
        scored = yield Stage("edges", task, chunked(self.train, (lambda item: 1, 8)), trial_share=share)
        # Each chunk gave its part of the sum, for every place and edge.
        by_chunk = scored["scores"]["score"].to_numpy().reshape(-1, len(graph.places), graph.edges.sum())
        scores = np.zeros(self.members.member_of_edge.shape)
        scores[:, graph.edges] = by_chunk.sum(0)

        order = None
        if stage := self.search.ordering_stage(self, self.members.sum_scores(scores)):
            order = (yield stage)["order"]["member"]
        tables = {self.ranking_table: _ranking(self.members, scores, order)}
        if "edges" not in tables:
            tables["edges"] = _ranking(Members.all_in(graph, "edge"), scores, order=None)
        return tables

    def _test_stage(self, ranked: Members) -> Stage:
        size_columns = {self.ranking_table: self.sizes}
        if ranked.level == "node":
            size_columns["edges"] = [ranked.edges_of(np.arange(size)).sum() for size in self.sizes]
        task = self.task_for("table", partial(_test_rows, ranked, self.sizes, size_columns, self.options.controls))
        return Stage("table", task, chunked(self.test, (lambda item: 1, 4)))

    def stages_to_recheck(self, finished: Result) -> list[Stage]:
        names = finished.tables[self.ranking_table][self.members.names.columns]
        return [self._test_stage(Members.from_names(self.graph, names))]


def _split(
    runner: Runner, items: list[Aligned], held_out: PairSource | None, seed: int
) -> tuple[list[Aligned], list[Aligned]]:
    """Give the pairs to train on and those to test on."""
    if held_out is None:
        folds = even_folds((item.pair.group for item in items), 2, seed)
        warn_of_twins(items, folds)
        train, test = ([item for item in items if folds[item.pair.group] == fold] for fold in (0, 1))
        return train, test
    test = tokenise(runner, as_pairs(held_out))
    if both := sorted({item.pair.group for item in items} & {item.pair.group for item in test}):
        raise InputError(
            f'The group "{both[0]}" is among both the training and the held-out pairs. Give them ids of their own.'
        )
    trained = {stimulus_key(item.pair.record()) for item in items}
    if seen := [item for item in test if stimulus_key(item.pair.record()) in trained]:
        raise InputError(f"{seen[0].where}: these texts are among the training pairs too, so they are not held out.")
    return items, test


def _sizes(options: FindCircuit, total: int) -> list[int]:
    """List the sizes to test, from the empty circuit up to all the `total` members."""
    level = options.level
    if level == "node" and options.edges is not None:
        raise InputError(
            'edges= counts edges, and level="node" makes circuits of whole heads and MLPs. '
            "For so many of those, use nodes=. For so many edges, leave level out."
        )
    asked = options.nodes if level == "node" else options.edges
    sizes = [int(total * share) for share in DEFAULT_SHARES[level]] if asked is None else listed(f"{level}s", asked)
    if max(sizes) > total:
        raise InputError(f"A circuit of {max(sizes):,} {level}s is larger than the model, which has {total:,}.")
    return sorted({0, *sizes, total})


def _score(
    runner: Runner,
    items: Sequence[Aligned],
    at: Sequence[At],
    patching: Patching,
    steps: int,
    weights: Mapping[str, float],
) -> Tables:
    graph, targets = Graph(runner, at), patching.targets(runner, items, SENDER_SITES)
    for target in targets:
        require_gradient(runner, target, follows_path=True)
    scores = edge_scores(graph, targets, [weights[item.pair.group] for item in items], steps)
    return {"scores": pd.DataFrame({"score": scores[:, graph.edges].ravel()})}


def _ranking(members: Members, scores: np.ndarray, order: pd.Series | None) -> pd.DataFrame:
    """List the members with their estimated effects: in this `order`, or else the largest first."""
    effects = members.sum_scores(scores)
    rows = np.argsort(-np.abs(effects), kind="stable") if order is None else order
    return members.names.assign(estimated_effect=effects).take(rows).reset_index(drop=True)


def _test_rows(
    ranked: Members,
    sizes: list[int],
    size_columns: Mapping[str, list[int]],
    controls: int,
    graph: Graph,
    target: Target,
    pair: PreparedPair,
) -> pd.DataFrame:
    """Measure the top members at each size, and random circuits of that size, which each group draws anew."""
    random = stream(target.patching.seed, "circuits", target.item.pair.group)
    top = [np.arange(size) for size in sizes]
    drawn = [random.choice(len(ranked), size, replace=False) for size in sizes[1:-1] for _ in range(controls)]
    of_top, of_drawn = np.hsplit(measure_circuits(graph, pair, top + drawn, ranked.edges_of), [len(top)])
    # The empty circuit and the whole model are their own controls.
    of_controls = of_top.copy()
    of_controls[:, 1:-1] = of_drawn.reshape(2, -1, controls).mean(2) if controls else np.nan
    (metric, kl), (random_metric, random_kl) = of_top, of_controls
    clean, corrupt = graph.runner.measure(target.baselines())
    return pd.DataFrame(size_columns).assign(
        metric_clean=clean,
        metric_corrupt=corrupt,
        metric_empty=metric[0],
        metric_circuit=metric,
        metric_random=random_metric,
        effect=metric - metric[0],
        kl=kl,
        random_kl=random_kl,
    )


def _attention(runner: Runner, item: Aligned, edges: pd.DataFrame) -> Tables:
    """Give the attention of the heads that send the edges that can be drawn, if the model's patterns can be read."""
    heads_by_layer: dict[int, list[int]] = {}
    for kind, *numbers in edges["sender"][:MOST_DRAWN].drop_duplicates().str.split("."):
        if kind == "head":
            heads_by_layer.setdefault(int(numbers[0]), []).append(int(numbers[1]))
    with suppress(InputError):
        as_sites(runner, [f"pattern.{layer}" for layer in heads_by_layer])
        return {"attention": pattern_rows(runner, item, "clean", heads_by_layer, KEPT_TOKENS)}
    return {}
