"""Is a circuit faithful, complete and minimal? The checks are those of Wang et al. (2022).

Several *subsets* of the members are taken out in turn, of which the first is empty. For each there is a run of:

- the circuit without the subset. Against the empty circuit, the first of these shows whether it is *faithful*.
- the whole model without the subset. If the circuit is *complete*, the two runs agree.
- the circuit without the subset and with one member switched, out if it was in and in if it was out. If the circuit is
  *minimal*, each member has an effect beside some subset.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool

from interp.edits.patching import Target
from interp.errors import InputError, warn
from interp.jobs.job import Stage, Stages, chunked
from interp.methods.circuits.graph import OTHER, Graph
from interp.methods.circuits.graph_job import GraphJob
from interp.methods.circuits.members import Members
from interp.methods.circuits.options import CheckCircuit
from interp.methods.circuits.rewiring import PreparedPair, measure_circuits
from interp.methods.circuits.with_circuit import circuit_from
from interp.methods.inputs import runner_and_items
from interp.methods.marking import mark_circuit
from interp.results.meta import digest
from interp.seeds import stream

RUNS_PER_CHUNK = 2048
# In place of the number of a switched member: a run of the circuit as it is, and one of the whole model.
CIRCUIT_RUN, MODEL_RUN = -1, -2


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

        self.members = Members.from_names(self.graph, circuit.members)
        # A circuit with scores has two rankings: by their size, and by their signed value.
        self.rankings = [
            Members.from_names(self.graph, names) for names in (circuit.ranking, circuit.by_sign) if names is not None
        ]
        # By default minimality takes about 256 runs a pair, unless the circuit is large.
        self.subsets = int(np.clip(256 // len(self.members), 2, 32)) if options.subsets is None else options.subsets
        self.knockouts = Knockouts.draw(self.graph, self.members, self.subsets, options.controls, options.seed)

        self.cells = len(self.items) * self.knockouts.n_runs
        by_size, by_sign = [digest(ranked.names.to_csv()) for ranked in self.rankings] or (None, None)
        self.arguments = {
            "circuit": digest(self.members.names.to_csv()),
            "level": self.members.level,
            "size": len(self.members),
            "at": self.graph.at,
            "subsets": self.subsets,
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
        knockouts, thinned = self.knockouts, self.knockouts.thinned()
        quick_task = self.task_for("table", thinned.measure)
        tables = yield Stage(
            "table",
            self.task_for("table", knockouts.measure),
            chunked(self.items, (lambda item: knockouts.n_runs, RUNS_PER_CHUNK)),
            check=quick_task,
            trial=quick_task,
            trial_share=thinned.n_runs / knockouts.n_runs,
        )
        tables |= {"members": self.members.names, "subsets": knockouts.subsets_table()}
        # MIB's areas need a score for every member of the model.
        if self.rankings and len(self.rankings[0]) == len(Members.all_in(self.graph, self.members.level)):
            tables |= yield self.curve_stage(self.items, *self.rankings)
        return tables


class _Candidate(NamedTuple):
    members: Members
    to_switch: Sequence[int]


@dataclass(frozen=True, eq=False)
class Knockouts:
    """The runs of the checks. The first of the `circuits` is the user's, and the others are random controls."""

    circuits: Sequence[_Candidate]
    subsets: Bool[np.ndarray, "subset member"]

    @classmethod
    def draw(cls, graph: Graph, members: Members, subsets: int, controls: int, seed: int) -> Self:
        circuits = [_Candidate(members, range(len(members)))]
        for number in range(controls):
            control = members.random_like(graph, stream(seed, "random circuit", number))
            # Of a control only the weakest member is reported, and none is weaker than one with no path to the logits.
            dead_ends = np.flatnonzero(~control.reach_logits(graph, np.ones(len(control), dtype=bool)))
            circuits.append(_Candidate(control, dead_ends[:1].tolist() or range(len(control))))
        return cls(circuits, _draw_subsets(len(members), subsets, stream(seed, "subsets")))

    def thinned(self) -> Self:
        """Keep a few of the same runs, for a dry run or a check of a saved folder."""
        members, to_switch = self.circuits[0]
        return replace(self, circuits=[_Candidate(members, to_switch[:2])])

    @property
    def n_runs(self) -> int:
        return 1 + len(self.subsets) * sum(2 + len(circuit.to_switch) for circuit in self.circuits)

    @cached_property
    def _runs(self) -> list[tuple[int, int, int]]:
        return [
            (control, subset, switched)
            for control, circuit in enumerate(self.circuits)
            for subset in range(len(self.subsets))
            for switched in (CIRCUIT_RUN, MODEL_RUN, *circuit.to_switch)
        ]

    def _edges(self, run: tuple[int, int, int] | None) -> Bool[np.ndarray, "place sender receiver"]:
        """Give the edges that a run keeps. None is the run of the empty circuit."""
        if run is None:
            return self.circuits[0].members.edges_of(np.arange(0))
        control, subset, switched = run
        kept = ~self.subsets[subset]
        if switched >= 0:
            kept[switched] = not kept[switched]
        return self.circuits[control].members.edges(kept, outside=switched == MODEL_RUN)

    def measure(self, graph: Graph, target: Target, pair: PreparedPair) -> pd.DataFrame:
        """Give each check's `effect`, in the metric's own unit, beside the pair's `gap`."""
        measured = measure_circuits(graph, pair, [*self._runs, None], self._edges)
        (metric, kl), (empty_metric, empty_kl) = measured[:, :-1], measured[:, -1]
        table = pd.DataFrame(self._runs, columns=["control", "subset", "switched"])
        switched = table.pop("switched")
        # Each run is compared with the latest run of a circuit as it is, which has the same control and subset.
        change = metric - metric[np.maximum.accumulate(np.where(switched == CIRCUIT_RUN, table.index, 0))]
        # An effect is the metric with a member minus that without it, or the circuit's minus the model's.
        is_put_back = (switched >= 0) & self.subsets[table["subset"], switched.clip(lower=0)]
        is_whole = (switched == CIRCUIT_RUN) & (table["subset"] == 0)
        table.insert(0, "check", switched.map({CIRCUIT_RUN: "faithful", MODEL_RUN: "complete"}).fillna("minimal"))
        table = table.assign(
            member=switched.where(switched >= 0).astype("Int64"),
            effect=np.select([is_whole, is_put_back], [metric - empty_metric, change], -change),
            # The second run is the model with nothing taken out.
            gap=metric[1] - empty_metric,
            kl=np.where(is_whole, kl, np.nan),
            empty_kl=np.where(is_whole, empty_kl, np.nan),
        )
        return table[is_whole | (switched != CIRCUIT_RUN)]

    def subsets_table(self) -> pd.DataFrame:
        return pd.DataFrame(np.argwhere(self.subsets), columns=["subset", "member"])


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
