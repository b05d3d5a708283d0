"""What finding a circuit and checking one share: their pairs, places and the stage that gives MIB's areas."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from interp.arguments import listed
from interp.backend.sites import as_at
from interp.edits.alignment import Aligned, naming, require_both_sides
from interp.edits.options import At
from interp.edits.patching import Patching
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.jobs.chunks import chunked
from interp.jobs.old import Job
from interp.methods.circuits.faithfulness import MIB_SHARES
from interp.methods.circuits.graph import OTHER, Graph
from interp.methods.circuits.members import Members
from interp.methods.circuits.rewiring import PreparedPair, measure_circuits, prepare_pairs
from interp.methods.inputs import pairs_of, with_columns
from interp.results.files import Tables

MOST_PLACES, MOST_CONTROLS = 32, 10_000


def checked_graph(runner: Runner, items: Sequence[Aligned], patching: Patching, at: At | Iterable[At] | None) -> Graph:
    places = [] if at is None else listed("at", list(map(as_at, listed("at", at))))
    if {"each", "all", OTHER} & set(places) or len(places) > MOST_PLACES:
        raise InputError(
            f'A circuit has up to {MOST_PLACES} places, each a span, "last" or a position, as in at=["edit", "last"]. '
            f'The remaining tokens are the place "{OTHER}".'
        )
    require_both_sides(pairs_of(items), "a circuit")
    patching.check(runner, items, [], "all")
    graph = Graph(runner, places)
    for item in items:
        with naming(item.where):
            graph.spans(item)
    return graph


def curve(
    job: Job, graph: Graph, patching: Patching, items: Sequence[Aligned], by_size: Members, by_sign: Members
) -> Tables:
    """Measure the circuits behind MIB's areas, as the last stage of a job.

    The table "curve" has a row for each item and each of MIB's shares. Its `effect` is that of the members with the
    largest scores, and its `signed_effect` that of the most helpful ones.
    """
    if job.finished:
        return {}
    task = partial(_curve, at=graph.at, patching=patching, rankings={"effect": by_size, "signed_effect": by_sign})
    return job.map("curve", task, chunked(items, (lambda item: 1, 8)))


def _curve(
    runner: Runner, items: Sequence[Aligned], at: Sequence[At], patching: Patching, rankings: Mapping[str, Members]
) -> Tables:
    graph, frames = Graph(runner, at), []
    for index, (_, pair) in enumerate(prepare_pairs(graph, patching, items)):
        effects = {column: _effects_at_shares(graph, pair, ranked) for column, ranked in rankings.items()}
        frames.append(pd.DataFrame({"index": index, "share": MIB_SHARES, **effects, "gap": effects["effect"][-1]}))
    return {"curve": with_columns(pd.concat(frames, ignore_index=True), pairs_of(items), extra=False)}


def _effects_at_shares(graph: Graph, pair: PreparedPair, ranked: Members) -> list[float]:
    """Measure the first members at each share.

    MIB prunes the nodes with no way in or out. They can stay: one with no way in writes its corrupt output anyway, and
    nothing reads one with no way out.
    """
    sizes = [int(len(ranked) * share) for share in MIB_SHARES]
    distinct = sorted({0, *sizes})
    values = measure_circuits(graph, pair, list(map(np.arange, distinct)), ranked.edges_of)[0]
    return [values[distinct.index(size)] - values[0] for size in sizes]
