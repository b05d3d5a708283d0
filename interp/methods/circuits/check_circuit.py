"""Is a given circuit faithful, complete and minimal?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Unpack

import pandas as pd

from interp.arguments import checked
from interp.edits.alignment import Aligned
from interp.edits.options import At, MetricChoice
from interp.edits.patching import Patching
from interp.engine.runner import Runner
from interp.errors import InputError, require_count, warn
from interp.jobs.chunks import chunked
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.circuits.check_circuit_result import CheckResult
from interp.methods.circuits.graph import OTHER, Graph
from interp.methods.circuits.knockouts import Knockouts, default_subsets
from interp.methods.circuits.members import Members
from interp.methods.circuits.rewiring import prepare_pairs
from interp.methods.circuits.stages import MOST_CONTROLS, checked_graph, curve
from interp.methods.circuits.with_circuit import circuit_from
from interp.methods.inputs import PairSource, pairs_of, prepare, with_columns
from interp.methods.marking import mark_circuit
from interp.model import Model
from interp.results.files import Tables
from interp.results.meta import digest

MOST_SUBSETS, CHUNK_RUNS = 10_000, 2048


@checked()
def check_circuit(
    model: Model,
    pairs: PairSource,
    circuit: Any,
    *,
    size: int | None = None,
    at: At | Iterable[At] | None = None,
    subsets: int | None = None,
    controls: int = 2,
    metric: MetricChoice = None,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> CheckResult:
    """Run a circuit on all the pairs, whole and with parts taken out, beside random circuits of its size.

    Args:
        circuit: a result of `circuit`; a list of sites, such as "head.9.9@last", or of edges, such as
            ("head.9.9", "logits"); or the JSON file of EAP-IG, of MIB or of `to_json`.
        size: take so many of its best members, if it has scores. By default, a result's is that of its finding.
        at: the places that the tokens are divided among. By default, the circuit's own.
        subsets: how many are taken out, besides none. By default from 32 for a small circuit to 2 for a large one.
    """
    runner, items = prepare(model, pairs)
    require_count("controls", controls, least=0, most=MOST_CONTROLS)
    given = circuit_from(circuit, Graph(runner).shape, size)
    if given.members.empty:
        raise InputError("The circuit has no members. If it is a file of scores, choose how many with size=.")
    named = [place for place in given.members.get("at", pd.Series()).unique() if place not in ("", OTHER)]
    patching = Patching("necessity", metric=metric, seed=seed)
    graph = checked_graph(runner, items, patching, (given.places or named or None) if at is None else at)
    if unknown := [place for place in named if place not in graph.places]:
        raise InputError(f'The circuit has members at "{unknown[0]}", which is not among the places of at=.')
    if at is None and not given.places:
        _warn_of_overlap(graph, items)
    members = Members.from_names(graph, given.members)
    rankings = [Members.from_names(graph, names) for names in (given.ranking, given.by_sign) if names is not None]
    require_count(
        "subsets", subsets := default_subsets(len(members)) if subsets is None else subsets, least=0, most=MOST_SUBSETS
    )
    knockouts = Knockouts.draw(graph, members, subsets, controls, seed)
    task = partial(_check, at=graph.at, patching=patching, knockouts=knockouts)

    def work(job: Job) -> Tables:
        chunks = chunked(items, (lambda item: knockouts.n_runs, CHUNK_RUNS))
        first = partial(task, knockouts=knockouts.thinned())
        tables = job.map("table", task, chunks, (first, knockouts.thinned().n_runs / knockouts.n_runs), first)
        tables |= {"members": members.names, "subsets": knockouts.subsets_table()}
        if rankings and len(rankings[0]) == len(Members.all_in(graph, level)):
            tables |= curve(job, graph, patching, items, *rankings)
        return tables

    level = "edge" if "receiver" in members.names else "node"
    arguments = {"circuit": digest(members.names.to_csv()), "level": level, "size": len(members), "at": graph.at}
    arguments |= {"subsets": subsets, "controls": controls, "metric": metric, "seed": seed}
    digests = [digest(ranked.names.to_csv()) for ranked in rankings]
    arguments["ranking"], arguments["signed_ranking"] = digests or (None, None)
    cells, names = len(items) * knockouts.n_runs, ["members", "subsets", "curve"]
    shown = mark_circuit(runner, items[0])
    return run_job(
        CheckResult,
        "check_circuit",
        runner,
        pairs_of(items),
        arguments,
        cells,
        work,
        job,
        names,
        shown=shown,
        **graph.shape,
    )


def _warn_of_overlap(graph: Graph, items: Sequence[Aligned]) -> None:
    for item in items:
        tokens = [node for span in graph.spans(item) for node in span]
        if len(set(tokens)) < len(tokens):
            warn(f"{item.where}: the circuit's places overlap, and a token is only in the narrowest that holds it.")
            return


def _check(
    runner: Runner, items: Sequence[Aligned], at: Sequence[At], patching: Patching, knockouts: Knockouts
) -> Tables:
    graph = Graph(runner, at)
    frames = [knockouts.measure(graph, pair) for _, pair in prepare_pairs(graph, patching, items)]
    table = pd.concat([own.assign(index=index) for index, own in enumerate(frames)], ignore_index=True)
    return {"table": with_columns(table, pairs_of(items))}
