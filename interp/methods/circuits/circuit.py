"""The jobs of `circuit`, which asks how few edges or nodes the model needs, and of `check_circuit`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from interp.arguments import listed
from interp.backend.sites import as_at
from interp.edits.alignment import Aligned, naming, require_both_sides, tokenise
from interp.edits.options import At, MetricChoice
from interp.edits.patching import Patching, Target
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError, warn
from interp.jobs.job import Job, Stage, Stages, Task, chunked
from interp.methods.circuits.circuit_result import MOST_DRAWN
from interp.methods.circuits.faithfulness import MIB_SHARES, circuit_from
from interp.methods.circuits.graph import OTHER, SENDER_SITES, Graph, KeptEdges, Members
from interp.methods.circuits.learning import MaskLearner
from interp.methods.circuits.options import CheckCircuit, FindCircuit
from interp.methods.circuits.rewiring import PreparedPair, edge_scores, measure_circuits, prepare_pairs
from interp.methods.circuits.searches import PAIRS_PER_UPDATE, helpful_first, search_in
from interp.methods.inputs import as_pairs, pairs_of, runner_and_items, warn_of_twins, with_columns
from interp.methods.marking import mark_circuit
from interp.methods.options import PairSource
from interp.methods.patching.gradients import require_gradient
from interp.methods.reading.jobs import pattern_rows
from interp.results.base import Result
from interp.results.files import Tables
from interp.results.meta import digest
from interp.seeds import stream
from interp.stats.statistics import even_folds
from interp.stimuli.items import stimulus_key

MOST_PLACES = 32
# The sizes that are tested by default, as shares of the model's members.
DEFAULT_SHARES = {"edge": (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.2), "node": (0.025, 0.05, 0.1, 0.2, 0.5)}
# For the explorer, the attention among this many last tokens of the first held-out text is kept.
KEPT_TOKENS = 40
RUNS_PER_CHUNK = 2048
# In place of the number of a switched member: a run of the circuit as it is, of the whole model, or of no member.
CIRCUIT_RUN, MODEL_RUN, EMPTY_RUN = -1, -2, -3


class GraphJob(Job):
    """A job that runs pairs with edges cut.

    A task may go to a worker, so it must not hold the job or its graph, which hold the model. It makes its own graph.
    """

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

    def task_for(self, table: str, rows_of_pair: Callable[[Graph, Target, PreparedPair], pd.DataFrame]) -> Task:
        """Make the task that fills a table with each pair's rows."""
        at, patching = self.graph.at, self.patching

        def tabulate(runner: Runner, items: Sequence[Aligned]) -> Tables:
            graph = Graph(runner, at)
            prepared = enumerate(prepare_pairs(graph, patching, items))
            frames = [rows_of_pair(graph, target, pair).assign(index=index) for index, (target, pair) in prepared]
            return {table: with_columns(pd.concat(frames, ignore_index=True), pairs_of(items), extra=table == "table")}

        return tabulate

    def curve_stage(self, items: Sequence[Aligned], by_size: Members, by_sign: Members) -> Stage:
        """Measure, at each of MIB's shares, the members with the largest scores and the most helpful ones."""
        sizes = [int(len(by_size) * share) for share in MIB_SHARES]
        distinct = sorted({0, *sizes})

        def curve_rows(graph: Graph, target: Target, pair: PreparedPair) -> pd.DataFrame:
            # MIB prunes the nodes with no way in or out. They can stay: one with no way in writes its corrupt output
            # anyway, and nothing reads one with no way out.
            rows = pd.DataFrame({"share": MIB_SHARES})
            for column, ranked in (("effect", by_size), ("signed_effect", by_sign)):
                metrics, _ = measure_circuits(graph, pair, list(map(np.arange, distinct)), ranked.edges)
                rows[column] = metrics[np.searchsorted(distinct, sizes)] - metrics[0]
            return rows.assign(gap=rows["effect"].iloc[-1])

        return Stage("curve", self.task_for("curve", curve_rows), chunked(items, (lambda item: 1, 8)))


class CircuitJob(GraphJob):
    def __init__(self, options: FindCircuit) -> None:
        runner, items = runner_and_items(options.model, options.pairs)
        self.train, self.test = _split(runner, items, options.held_out, options.seed)
        super().__init__(runner, self.train + self.test, options.at, options.metric, options.seed)
        runner.network.require_gradients()
        self.options = options
        self.search = search_in(vars(options))
        self.members = Members(self.graph, self.graph.all_members(options.level, by_place=True))
        self.sizes = _sizes(options, len(self.members))
        # The table of ranked members is "edges" or "nodes". A circuit of nodes has both, to draw its graph.
        self.ranking_table = f"{options.level}s"
        self.other_tables = ["edges", self.ranking_table, "curve", "attention"]

        # A run with a backward pass counts twice.
        tests = len(self.test) * len(self.sizes) * (1 + options.controls)
        learning_runs = (self.search.updates or 0) * min(PAIRS_PER_UPDATE, len(self.train))
        self.cells = 2 * (len(self.train) * options.steps + learning_runs) + tests
        self.arguments = {self.ranking_table: self.sizes, "held_out": len(self.test), "at": self.graph.at}
        self.arguments["updates"] = self.search.updates
        self.marked_item = mark_circuit(runner, self.test[0])

    def stages(self) -> Stages:
        graph = self.graph
        scored = yield self._scoring_stage()
        # Each chunk gave its part of the sum, for every place and edge.
        by_chunk = scored["scores"]["score"].to_numpy().reshape(-1, len(graph.places), graph.edges.sum())
        scores = np.zeros(self.members.member_of_edge.shape)
        scores[:, graph.edges] = by_chunk.sum(0)
        order = None
        if stage := self.search.ordering_stage(self, self.members.sum_scores(scores)):
            order = (yield stage)["order"]["member"]
        ranking = _ranking(self.members, scores, order)
        tables = {self.ranking_table: ranking}
        if self.members.level == "node":
            tables["edges"] = _ranking(Members(graph, graph.all_members("edge", by_place=True)), scores, None)

        by_size = Members(graph, ranking[self.members.names.columns])
        tables |= yield self._test_stage(by_size)
        tables |= yield self.curve_stage(self.test, by_size, Members(graph, helpful_first(ranking, vars(self.options))))
        return tables | _attention(self.runner, self.test[0], tables["edges"])

    def _scoring_stage(self) -> Stage:
        """Score every edge on the training pairs, with each group counting the same."""
        at, patching, steps = self.graph.at, self.patching, self.options.steps
        group_sizes = Counter(item.pair.group for item in self.train)

        def score(runner: Runner, items: Sequence[Aligned]) -> Tables:
            graph, targets = Graph(runner, at), patching.targets(runner, items, SENDER_SITES)
            for target in targets:
                require_gradient(runner, target, follows_path=True)
            weights = [1 / group_sizes[item.pair.group] / len(group_sizes) for item in items]
            scores = edge_scores(graph, targets, weights, steps)
            return {"scores": pd.DataFrame({"score": scores[:, graph.edges].ravel()})}

        share = 2 * len(self.train) * steps / self.cells
        return Stage("edges", score, chunked(self.train, (lambda item: 1, 8)), trial_share=share)

    def learning_stage(self, scores: Float[np.ndarray, " member"]) -> Stage:
        at, members, patching = self.graph.at, self.members, self.patching
        sizes, updates = self.sizes, self.options.updates

        def learn(runner: Runner, items: Sequence[Aligned]) -> Tables:
            order = MaskLearner(Graph(runner, at), members, patching, items).order(scores, sizes, updates)
            return baselines(runner, items) | {"order": pd.DataFrame({"member": order})}

        def baselines(runner: Runner, items: Sequence[Aligned]) -> Tables:
            """A saved folder is checked by these, since learning again would take as long as the job."""
            cells = [cell for target in patching.targets(runner, items[:2], ()) for cell in target.baselines()]
            return {"baselines": pd.DataFrame({"metric": runner.measure(cells)})}

        return Stage("fit", learn, [self.train], check=baselines)

    def _test_stage(self, ranked: Members) -> Stage:
        """Measure the top members at each size, and random circuits of that size, which each group draws anew."""
        sizes, controls = self.sizes, self.options.controls
        top = [np.arange(size) for size in sizes]
        size_columns = pd.DataFrame({self.ranking_table: sizes})
        if ranked.level == "node":
            size_columns["edges"] = [ranked.edges(chosen).sum() for chosen in top]

        def test_rows(graph: Graph, target: Target, pair: PreparedPair) -> pd.DataFrame:
            random = stream(target.patching.seed, "circuits", target.item.pair.group)
            drawn = [random.choice(len(ranked), size, replace=False) for size in sizes[1:-1] for _ in range(controls)]
            of_top, of_drawn = np.hsplit(measure_circuits(graph, pair, top + drawn, ranked.edges), [len(top)])
            # The empty circuit and the whole model are their own controls.
            of_controls = of_top.copy()
            of_controls[:, 1:-1] = of_drawn.reshape(2, -1, controls).mean(2) if controls else np.nan
            (metric, kl), (random_metric, random_kl) = of_top, of_controls
            clean, corrupt = graph.runner.measure(target.baselines())
            rows = size_columns.assign(metric_clean=clean, metric_corrupt=corrupt, metric_empty=metric[0])
            rows = rows.assign(metric_circuit=metric, metric_random=random_metric, effect=metric - metric[0])
            return rows.assign(kl=kl, random_kl=random_kl)

        return Stage("table", self.task_for("table", test_rows), chunked(self.test, (lambda item: 1, 4)))

    def stages_to_recheck(self, finished: Result) -> list[Stage]:
        names = finished.tables[self.ranking_table][self.members.names.columns]
        return [self._test_stage(Members(self.graph, names))]


def _split(
    runner: Runner, items: list[Aligned], held_out: PairSource | None, seed: int
) -> tuple[list[Aligned], list[Aligned]]:
    """Give the pairs to train on and those to test on."""
    if held_out is None:
        folds = even_folds((item.pair.group for item in items), 2, seed)
        warn_of_twins(items, folds)
        train = [item for item in items if folds[item.pair.group] == 0]
        return train, [item for item in items if folds[item.pair.group] == 1]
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


def _ranking(members: Members, scores: np.ndarray, order: pd.Series | None) -> pd.DataFrame:
    """List the members with their estimated effects: in this `order`, or else the largest first."""
    effects = members.sum_scores(scores)
    rows = np.argsort(-np.abs(effects), kind="stable") if order is None else order
    return members.names.assign(estimated_effect=effects).take(rows).reset_index(drop=True)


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


class CheckCircuitJob(GraphJob):
    other_tables = ("members", "subsets", "curve")

    def __init__(self, options: CheckCircuit) -> None:
        runner, self.items = runner_and_items(options.model, options.pairs)
        circuit = circuit_from(options.circuit, Graph(runner).shape, options.size)
        if circuit.members.empty:
            raise InputError("The circuit has no members. If it is a file of scores, choose how many with size=.")
        member_places = [at for at in circuit.members.get("at", pd.Series()).unique() if at not in ("", OTHER)]
        at = (circuit.places or member_places or None) if options.at is None else options.at
        super().__init__(runner, self.items, at, options.metric, options.seed)
        if unknown := [place for place in member_places if place not in self.graph.places]:
            raise InputError(f'The circuit has members at "{unknown[0]}", which is not among the places of at=.')
        if options.at is None and not circuit.places:
            self._warn_of_overlap()

        self.members = Members(self.graph, circuit.members)
        # A circuit with scores has two rankings: by their size, and by their signed value.
        rankings = (circuit.ranking, circuit.by_sign)
        self.rankings = [Members(self.graph, names) for names in rankings if names is not None]
        # By default minimality takes about 256 runs a pair, unless the circuit is large.
        subsets = int(np.clip(256 // len(self.members), 2, 32)) if options.subsets is None else options.subsets
        circuits: list[tuple[Members, Sequence[int]]] = [(self.members, range(len(self.members)))]
        for number in range(options.controls):
            control = self.members.random_like(self.graph, stream(options.seed, "random circuit", number))
            # Of a control only the weakest member is reported, and none is weaker than one with no path to the logits.
            dead_ends = np.flatnonzero(~control.reach_logits(self.graph, np.arange(len(control))))
            circuits.append((control, dead_ends[:1].tolist() or range(len(control))))
        self.knockouts = Knockouts(circuits, _draw_subsets(len(self.members), subsets, stream(options.seed, "subsets")))

        self.cells = len(self.items) * self.knockouts.n_runs
        by_size, by_sign = [digest(ranked.names.to_csv()) for ranked in self.rankings] or (None, None)
        self.arguments = {
            "circuit": digest(self.members.names.to_csv()),
            "level": self.members.level,
            "size": len(self.members),
            "at": self.graph.at,
            "subsets": subsets,
            "ranking": by_size,
            "signed_ranking": by_sign,
        }
        self.marked_item = mark_circuit(runner, self.items[0])

    def _warn_of_overlap(self) -> None:
        for item in self.items:
            positions = [position for span in self.graph.spans(item) for position in span]
            if len(set(positions)) < len(positions):
                warn(f"{item.where}: the circuit's places overlap, and a token is only in the narrowest that holds it.")
                return

    def stages(self) -> Stages:
        knockouts = self.knockouts
        # A dry run, and the check of a saved folder, leave out the controls and switch only two members.
        few = Knockouts([(self.members, range(len(self.members))[:2])], knockouts.subsets)
        task, quick_task = self.task_for("table", knockouts.measure), self.task_for("table", few.measure)
        chunks = chunked(self.items, (lambda item: knockouts.n_runs, RUNS_PER_CHUNK))
        share = few.n_runs / knockouts.n_runs
        tables = yield Stage("table", task, chunks, check=quick_task, trial=quick_task, trial_share=share)
        tables["members"] = self.members.names
        tables["subsets"] = pd.DataFrame(np.argwhere(knockouts.subsets), columns=["subset", "member"])
        # MIB's areas need a score for every member of the model.
        if self.rankings and len(self.rankings[0]) == len(self.graph.all_members(self.members.level, by_place=True)):
            tables |= yield self.curve_stage(self.items, *self.rankings)
        return tables


@dataclass(frozen=True, eq=False)
class Knockouts:
    """The runs that check a circuit, after Wang et al. (2022).

    Several *subsets* of the members are taken out in turn, of which the first is empty. For each there is a run of:

    - the circuit without the subset. Against the empty circuit, the first of these shows whether it is *faithful*.
    - the whole model without the subset. If the circuit is *complete*, the two runs agree.
    - the circuit without the subset and with one member switched, out if it was in and in if it was out. If the circuit
      is *minimal*, each member has an effect beside some subset.
    """

    # The user's circuit and then the random controls, each with the numbers of the members to switch.
    circuits: Sequence[tuple[Members, Sequence[int]]]
    subsets: Bool[np.ndarray, "subset member"]

    @property
    def n_runs(self) -> int:
        return 1 + len(self.subsets) * sum(2 + len(to_switch) for _, to_switch in self.circuits)

    def _edges(self, run: tuple[int, int, int]) -> KeptEdges:
        control, subset, switched = run
        members, _ = self.circuits[control]
        if switched == EMPTY_RUN:
            return members.edges(np.arange(0))
        kept = ~self.subsets[subset]
        if switched >= 0:
            kept[switched] = not kept[switched]
        return members.edges(kept, outside=switched == MODEL_RUN)

    def measure(self, graph: Graph, target: Target, pair: PreparedPair) -> pd.DataFrame:
        """Give each check's `effect`, in the metric's own unit, beside the pair's `gap`."""
        runs = [
            (control, subset, switched)
            for control, (_, to_switch) in enumerate(self.circuits)
            for subset in range(len(self.subsets))
            for switched in (CIRCUIT_RUN, MODEL_RUN, *to_switch)
        ]
        measured = measure_circuits(graph, pair, [*runs, (0, 0, EMPTY_RUN)], self._edges)
        (metric, kl), (empty_metric, empty_kl) = measured[:, :-1], measured[:, -1]
        table = pd.DataFrame(runs, columns=["control", "subset", "switched"])
        switched = table.pop("switched")
        # Each run is compared with the CIRCUIT_RUN of its control and subset, which is the first of them.
        change = metric - pd.Series(metric).groupby([table["control"], table["subset"]]).transform("first")
        # An effect is the metric with a member minus that without it, or the circuit's minus the model's.
        is_put_back = (switched >= 0) & self.subsets[table["subset"], switched.clip(lower=0)]
        is_whole = (switched == CIRCUIT_RUN) & (table["subset"] == 0)
        table.insert(0, "check", switched.map({CIRCUIT_RUN: "faithful", MODEL_RUN: "complete"}).fillna("minimal"))
        table["member"] = switched.where(switched >= 0).astype("Int64")
        table["effect"] = np.select([is_whole, is_put_back], [metric - empty_metric, change], -change)
        table["gap"] = metric[runs.index((0, 0, MODEL_RUN))] - empty_metric
        table["kl"] = np.where(is_whole, kl, np.nan)
        table["empty_kl"] = np.where(is_whole, empty_kl, np.nan)
        return table[is_whole | (switched != CIRCUIT_RUN)]


def _draw_subsets(n_members: int, count: int, random: np.random.Generator) -> Bool[np.ndarray, "subset member"]:
    """Give the empty subset and up to `count` distinct others, of at most half of the members and more often of few."""
    subsets: dict[tuple[int, ...], None] = {(): None}
    if 2 * n_members <= count:
        subsets |= {(member,): None for member in range(n_members)}
    # A small circuit may have too few subsets, so the attempts are limited.
    for _ in range(20 * count):
        if len(subsets) > count:
            break
        size = int(np.exp(random.uniform(0, np.log((n_members + 1) // 2 + 1))))
        subsets[tuple(sorted(random.choice(n_members, size, replace=False)))] = None
    return np.array([np.isin(range(n_members), subset) for subset in subsets])
