"""Is a circuit faithful, complete and minimal? `knockouts.py` says which runs show that."""

from typing import Any

import pandas as pd

from interp.errors import InputError, warn
from interp.jobs.chunks import chunked
from interp.jobs.job import Stage, Stages
from interp.methods.circuits.graph import OTHER, Graph
from interp.methods.circuits.graph_job import GraphJob
from interp.methods.circuits.knockouts import Knockouts, default_subsets
from interp.methods.circuits.members import Members
from interp.methods.circuits.options import CheckCircuit
from interp.methods.circuits.with_circuit import circuit_from
from interp.methods.inputs import prepare
from interp.methods.marking import Shown, mark_circuit
from interp.results.meta import digest

RUNS_PER_CHUNK = 2048


class CheckCircuitJob(GraphJob):
    other_tables = ("members", "subsets", "curve")

    def __init__(self, options: CheckCircuit) -> None:
        runner, self.items = prepare(options.model, options.pairs)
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
        self.subsets = default_subsets(len(self.members)) if options.subsets is None else options.subsets
        self.knockouts = Knockouts.draw(self.graph, self.members, self.subsets, options.controls, options.seed)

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

    def count_cells(self) -> int:
        return len(self.items) * self.knockouts.n_runs

    def arguments(self) -> dict[str, Any]:
        by_size, by_sign = [digest(ranked.names.to_csv()) for ranked in self.rankings] or (None, None)
        return {
            "circuit": digest(self.members.names.to_csv()),
            "level": self.members.level,
            "size": len(self.members),
            "at": self.graph.at,
            "subsets": self.subsets,
            "ranking": by_size,
            "signed_ranking": by_sign,
        }

    def marked_item(self) -> Shown:
        return mark_circuit(self.runner, self.items[0])
