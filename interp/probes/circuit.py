"""How few edges does the model need?"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from interp.analysis.folds import even_folds
from interp.arguments import checked, listed
from interp.engine.model import Model
from interp.engine.runner import Runner
from interp.errors import InputError, require_count
from interp.interventions.alignment import Aligned, require_both_sides, tokenise
from interp.interventions.gradients import require_slope
from interp.interventions.graph import SITES, Graph
from interp.interventions.grid import MOST_STEPS
from interp.interventions.held_out import warn_of_twins
from interp.interventions.inputs import PairSource, as_pairs, pairs_of, prepare, with_columns
from interp.interventions.metrics import MetricChoice
from interp.interventions.patching import Patching
from interp.jobs.chunks import chunked
from interp.jobs.job import Job, JobOptions, run_job
from interp.results.circuit import CircuitResult
from interp.results.files import Tables
from interp.seeds import stream
from interp.stimuli.identity import stimulus_of

MOST_CONTROLS = 10_000
SHARES = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.2)


@checked()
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
    **job: Unpack[JobOptions],
) -> CircuitResult:
    """Score every edge by integrated gradients on training pairs, and test the top ones on held-out pairs.

    Args:
        held_out: the pairs to test on. By default, half of the groups of `pairs` are set aside.
        edges: the circuit sizes to test, besides none and all. By default, from 0.1% to 20% of the edges.
        controls: how many random circuits of each size each group is also run with.
    """
    runner, items = prepare(model, pairs)
    require_count("steps", steps, most=MOST_STEPS)
    require_count("controls", controls, least=0, most=MOST_CONTROLS)
    train, test = _split(runner, items, held_out, seed)
    patching = Patching("necessity", metric=metric, seed=seed)
    require_both_sides(pairs_of(train + test), "a circuit")
    patching.check(runner, train + test, [], "all")
    graph = Graph(runner)
    runner.network.require_gradients()
    total = int(graph.edges.sum())
    sizes = [int(total * share) for share in SHARES] if edges is None else listed("edges", edges)
    for size in sizes:
        require_count("edges", size, least=0)
        if size > total:
            raise InputError(f"A circuit of {size:,} edges is larger than the model, which has {total:,}.")
    sizes = sorted({0, *sizes, total})
    cells = len(train) * steps * 2 + len(test) * len(sizes) * (1 + controls)

    senders, receivers = np.nonzero(graph.edges)
    names = pd.DataFrame({"sender": np.array(graph.senders)[senders], "receiver": np.array(graph.receivers)[receivers]})

    def rank(job: Job) -> pd.DataFrame:
        members = Counter(item.pair.group for item in train)
        weights = {group: 1 / count / len(members) for group, count in members.items()}
        task = partial(_score, patching=patching, steps=steps, weights=weights)
        parts = job.map("edges", task, chunked(train, (lambda item: 1, 8)), (task, len(train) * steps * 2 / cells))
        scores = parts["scores"]["score"].to_numpy().reshape(-1, total).sum(0)
        return names.assign(estimated_effect=scores).sort_values(
            "estimated_effect", key=abs, ascending=False, kind="stable", ignore_index=True
        )

    def work(job: Job) -> Tables:
        ranked = job.finished["edges"] if job.finished else rank(job)
        order = pd.MultiIndex.from_frame(names).get_indexer(pd.MultiIndex.from_frame(ranked[list(names)]))
        testing = partial(_test, patching=patching, order=order, sizes=sizes, controls=controls)
        return job.map("table", testing, chunked(test, (lambda item: 1, 4))) | {"edges": ranked}

    arguments = {"edges": sizes, "steps": steps, "controls": controls, "metric": metric, "seed": seed}
    arguments["held_out"] = len(test)
    shared = any(layer.shapes.get("k") != layer.shapes.get("q") for layer in runner.network.layers)
    shape = {"layers": runner.network.n_layers, "shared_keys": shared}
    return run_job(
        CircuitResult, "circuit", runner, pairs_of(train + test), arguments, cells, work, job, ["edges"], **shape
    )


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
    trained = {stimulus_of(item.pair.record()) for item in items}
    if seen := [item for item in test if stimulus_of(item.pair.record()) in trained]:
        raise InputError(f"{seen[0].where}: these texts are among the training pairs too, so they are not held out.")
    return items, test


def _score(
    runner: Runner, items: Sequence[Aligned], patching: Patching, steps: int, weights: Mapping[str, float]
) -> Tables:
    graph = Graph(runner)
    total = np.zeros(graph.edges.shape)
    for target in patching.targets(runner, items, SITES):
        require_slope(runner, target, along_the_way=True)
        runner.require_finite(scores := graph.scores(target, steps))
        total += scores.cpu().numpy() * weights[target.item.pair.group]
    return {"scores": pd.DataFrame({"score": total[graph.edges]})}


def _test(
    runner: Runner, items: Sequence[Aligned], patching: Patching, order: np.ndarray, sizes: list[int], controls: int
) -> Tables:
    graph = Graph(runner)
    frames = []
    for index, target in enumerate(patching.targets(runner, items, SITES)):
        random = stream(patching.seed, "circuits", target.item.pair.group)
        chosen = [order[:size] for size in sizes]
        chosen += [random.choice(order, size, replace=False) for size in sizes[1:-1] for _ in range(controls)]
        circuits = np.zeros((len(chosen), *graph.edges.shape), dtype=bool)
        for mask, edges in zip(circuits, chosen, strict=True):
            mask.flat[np.flatnonzero(graph.edges)[edges]] = True
        own, others = np.split(values := np.array(graph.measure(target, circuits)), [len(sizes)])
        if not np.isfinite(values).all():
            raise runner.not_finite()
        between = others.reshape(-1, controls).mean(1) if controls else np.full(len(sizes) - 2, np.nan)
        clean, corrupt = runner.measure(target.baselines())
        frame = {
            "index": index,
            "edges": sizes,
            "metric_clean": clean,
            "metric_corrupt": corrupt,
            "metric_empty": own[0],
        }
        frames.append(pd.DataFrame(frame | {"metric_circuit": own, "metric_random": [own[0], *between, own[-1]]}))
    table = pd.concat(frames, ignore_index=True)
    table["effect"] = table["metric_circuit"] - table["metric_empty"]
    return {"table": with_columns(table, [item.pair for item in items])}
