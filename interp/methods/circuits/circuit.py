"""How few edges or nodes does the model need?"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from interp.arguments import checked, listed, only_with
from interp.edits.alignment import Aligned, tokenise
from interp.edits.options import At, MetricChoice
from interp.edits.patching import Patching
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError, require_choice, require_count
from interp.jobs.chunks import chunked
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.circuits.circuit_result import MOST_DRAWN, CircuitResult
from interp.methods.circuits.graph import SENDER_SITES, Graph
from interp.methods.circuits.learning import PAIRS_PER_UPDATE, MaskLearner
from interp.methods.circuits.members import Members
from interp.methods.circuits.rewiring import edge_scores, measure_circuits, prepare_pairs
from interp.methods.circuits.searches import helpful_first
from interp.methods.circuits.stages import MOST_CONTROLS, checked_graph, curve
from interp.methods.holding_out import warn_of_twins
from interp.methods.inputs import PairSource, as_pairs, pairs_of, prepare, with_columns
from interp.methods.marking import mark_circuit
from interp.methods.patching.estimators import MOST_STEPS
from interp.methods.patching.gradients import require_gradient
from interp.methods.reading.one_text import pattern_rows
from interp.model import Model
from interp.results.files import Tables
from interp.seeds import stream
from interp.stats.folds import even_folds
from interp.stimuli.items import stimulus_key

SHARES = {"edge": (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.2), "node": (0.025, 0.05, 0.1, 0.2, 0.5)}
MOST_UPDATES = 1_000_000
# Of the first held-out text, the attention among so many last tokens is kept, for the explorer.
KEPT_TOKENS = 40


@checked(updates=only_with("method", "learned"), nodes=only_with("level", "node"))
def circuit(
    model: Model,
    pairs: PairSource,
    *,
    held_out: PairSource | None = None,
    edges: int | Iterable[int] | None = None,
    steps: int = 5,
    controls: int = 2,
    metric: MetricChoice = None,
    seed: int = 0,
    method: str = "integrated",
    level: str = "edge",
    at: At | Iterable[At] | None = None,
    nodes: int | Iterable[int] | None = None,
    updates: int = 400,
    **job: Unpack[JobOptions],
) -> CircuitResult:
    """Rank every edge or node on training pairs, and test the top ones exactly on held-out pairs.

    Args:
        held_out: the pairs to test on. By default, half of the groups of `pairs` are set aside.
        edges: the circuit sizes to test, besides none and all. By default, from 0.1% to 20% of the edges.
        steps: of integrated gradients.
        controls: how many random circuits of each size each group is also run with.
        method: "integrated" ranks by those gradients, and "learned" trains masks that start from them.
        level: "edge", or "node" for whole heads and MLPs.
        at: places, such as ["edit", "last"]. Each then has edges of its own, as do the other tokens together.
        nodes: with level="node", the circuit sizes to test. By default, from 2.5% to 50% of the nodes.
        updates: of the masks, shared among the sizes.
    """
    runner, items = prepare(model, pairs)
    require_count("steps", steps, most=MOST_STEPS)
    require_count("controls", controls, least=0, most=MOST_CONTROLS)
    require_count("updates", updates, most=MOST_UPDATES)
    require_choice("method", method, ("integrated", "learned"))
    require_choice("level", level, SHARES)
    train, test = _split(runner, items, held_out, seed)
    patching = Patching("necessity", metric=metric, seed=seed)
    graph = checked_graph(runner, train + test, patching, at)
    runner.network.require_gradients()
    every = {name: Members.all_in(graph, name) for name in {"edge", level}}
    members, learns = every[level], method == "learned"
    sizes = _sizes(level, edges, nodes, len(members))
    with_gradients = len(train) * steps + (updates * min(PAIRS_PER_UPDATE, len(train)) if learns else 0)
    cells = 2 * with_gradients + len(test) * len(sizes) * (1 + controls)

    def rank(job: Job) -> Tables:
        counts = Counter(item.pair.group for item in train)
        weights = {group: 1 / count / len(counts) for group, count in counts.items()}
        task = partial(_score, at=graph.at, patching=patching, steps=steps, weights=weights)
        parts = job.map("edges", task, chunked(train, (lambda item: 1, 8)), (task, len(train) * steps * 2 / cells))
        scores = np.zeros(members.member_of_edge.shape)
        scores[:, graph.edges] = (
            parts["scores"]["score"].to_numpy().reshape(-1, len(graph.places), graph.edges.sum()).sum(0)
        )
        tables = {name: own.names.assign(estimated_effect=own.sum_scores(scores)) for name, own in every.items()}
        orders = {name: np.argsort(-own["estimated_effect"].abs(), kind="stable") for name, own in tables.items()}
        if learns:
            training = partial(
                _learn, at=graph.at, members=members, patching=patching, scores=members.sum_scores(scores)
            )
            check = partial(_baselines, patching=patching)
            orders[level] = job.map("fit", partial(training, sizes=sizes, updates=updates), [train], check=check)[
                "order"
            ]["member"]
        return {f"{name}s": own.take(orders[name]).reset_index(drop=True) for name, own in tables.items()}

    def work(job: Job) -> Tables:
        tables = job.finished or rank(job)
        ranked = Members.from_names(graph, tables[f"{level}s"][members.names.columns])
        testing = partial(_test, at=graph.at, patching=patching, ranked=ranked, sizes=sizes, controls=controls)
        tables |= job.map("table", testing, chunked(test, (lambda item: 1, 4)))
        if job.finished:
            return job.finished
        by_sign = Members.from_names(graph, helpful_first(tables[f"{level}s"], arguments))
        tables |= curve(job, graph, patching, test, ranked, by_sign)
        return tables | _attention(runner, test[0], tables["edges"])

    arguments = {f"{level}s": sizes, "steps": steps, "controls": controls, "metric": metric, "seed": seed}
    arguments |= {
        "held_out": len(test),
        "method": method,
        "level": level,
        "at": graph.at,
        "updates": updates if learns else None,
    }
    names = ["edges", f"{level}s", "curve", "attention"]
    shown = mark_circuit(runner, test[0])
    return run_job(
        CircuitResult,
        "circuit",
        runner,
        pairs_of(train + test),
        arguments,
        cells,
        work,
        job,
        names,
        shown=shown,
        **graph.shape,
    )


def _sizes(level: str, edges: int | Iterable[int] | None, nodes: int | Iterable[int] | None, total: int) -> list[int]:
    if level == "node" and edges is not None:
        raise InputError(
            'edges= counts edges, and level="node" makes circuits of whole heads and MLPs. '
            "For so many of those, use nodes=. For so many edges, leave level out."
        )
    given = nodes if level == "node" else edges
    sizes = [int(total * share) for share in SHARES[level]] if given is None else listed(f"{level}s", given)
    for size in sizes:
        require_count(f"{level}s", size, least=0)
        if size > total:
            raise InputError(f"A circuit of {size:,} {level}s is larger than the model, which has {total:,}.")
    return sorted({0, *sizes, total})


def _split(
    runner: Runner, items: list[Aligned], held_out: PairSource | None, seed: int
) -> tuple[list[Aligned], list[Aligned]]:
    if held_out is None:
        folds = even_folds((item.pair.group for item in items), 2, seed)
        warn_of_twins(items, folds)
        return [i for i in items if folds[i.pair.group] == 0], [i for i in items if folds[i.pair.group] == 1]
    test = tokenise(runner, as_pairs(held_out))
    if both := sorted({item.pair.group for item in items} & {item.pair.group for item in test}):
        raise InputError(
            f'The group "{both[0]}" is among both the training and the held-out pairs. Give them ids of their own.'
        )
    trained = {stimulus_key(item.pair.record()) for item in items}
    if seen := [item for item in test if stimulus_key(item.pair.record()) in trained]:
        raise InputError(f"{seen[0].where}: these texts are among the training pairs too, so they are not held out.")
    return items, test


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


def _baselines(runner: Runner, items: Sequence[Aligned], patching: Patching) -> Tables:
    """A folder is checked by these, as training again would take as long as the job."""
    cells = [cell for target in patching.targets(runner, items[:2], ()) for cell in target.baselines()]
    return {"baselines": pd.DataFrame({"metric": runner.measure(cells)})}


def _learn(
    runner: Runner,
    items: Sequence[Aligned],
    at: Sequence[At],
    members: Members,
    patching: Patching,
    scores: np.ndarray,
    sizes: list[int],
    updates: int,
) -> Tables:
    order = MaskLearner(Graph(runner, at), members, patching, items).order(scores, sizes, updates)
    return _baselines(runner, items, patching) | {"order": pd.DataFrame({"member": order})}


def _test(
    runner: Runner,
    items: Sequence[Aligned],
    at: Sequence[At],
    patching: Patching,
    ranked: Members,
    sizes: list[int],
    controls: int,
) -> Tables:
    graph, frames = Graph(runner, at), []
    counts = (
        {"edges": sizes}
        if "receiver" in ranked.names
        else {"nodes": sizes, "edges": [ranked.edges_of(np.arange(size)).sum() for size in sizes]}
    )
    for index, (target, pair) in enumerate(prepare_pairs(graph, patching, items)):
        random = stream(patching.seed, "circuits", target.item.pair.group)
        chosen = [np.arange(size) for size in sizes]
        chosen += [random.choice(len(ranked), size, replace=False) for size in sizes[1:-1] for _ in range(controls)]
        own, others = np.split(measure_circuits(graph, pair, chosen, ranked.edges_of).T, [len(sizes)])
        between = others.reshape(-1, controls, 2).mean(1) if controls else np.full((len(sizes) - 2, 2), np.nan)
        (metric, kl), (random_metric, random_kl) = own.T, np.vstack([own[:1], between, own[-1:]]).T
        clean, corrupt = runner.measure(target.baselines())
        frame = {"index": index, **counts, "metric_clean": clean, "metric_corrupt": corrupt, "metric_empty": metric[0]}
        frame |= {"metric_circuit": metric, "metric_random": random_metric, "effect": metric - metric[0]}
        frames.append(pd.DataFrame(frame | {"kl": kl, "random_kl": random_kl}))
    return {"table": with_columns(pd.concat(frames, ignore_index=True), pairs_of(items))}


def _attention(runner: Runner, item: Aligned, edges: pd.DataFrame) -> Tables:
    """Of the heads that send the edges that can be drawn, if the model's patterns can be read."""
    heads: dict[int, list[int]] = {}
    for kind, *numbers in edges["sender"][:MOST_DRAWN].drop_duplicates().str.split("."):
        if kind == "head":
            heads.setdefault(int(numbers[0]), []).append(int(numbers[1]))
    with suppress(InputError):
        as_sites(runner, [f"pattern.{layer}" for layer in heads])
        return {"attention": pattern_rows(runner, item, "clean", heads, KEPT_TOKENS)}
    return {}
