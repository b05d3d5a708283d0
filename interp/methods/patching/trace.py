"""Causal tracing (Meng et al. 2022): which clean activations restore a prompt that noise has corrupted?"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from interp.arguments import checked
from interp.edits.alignment import IN_ANSWERS, Aligned, naming
from interp.edits.options import MetricChoice
from interp.edits.patching import Patching
from interp.engine.cells import ADD, Edit
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, require_count, warn
from interp.jobs.chunks import Task, chunked
from interp.jobs.estimate import DRY_RUN
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.inputs import PairSource, as_pairs, pairs_of, prepare, with_columns
from interp.methods.marking import mark_item
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_stage import pieces
from interp.methods.patching.sweep_result import TraceResult
from interp.model import Model
from interp.results.files import Tables
from interp.seeds import stream
from interp.stimuli.pair_files import read_prompts
from interp.stimuli.pairs import SIDES, Pair, Pairs


@checked()
def trace(
    model: Model,
    prompts: PairSource,
    sites: str | Iterable[str] = "resid_post",
    *,
    span: str = "subject",
    noise: float = 3.0,
    draws: int = 10,
    window: int = 1,
    layers: int | Iterable[int] | None = None,
    only_correct: bool = True,
    metric: MetricChoice = "prob",
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> TraceResult:
    """Add Gaussian noise to a span's embeddings, then restore one cell at a time, averaging over `draws`.

    Args:
        prompts: a file or rows with `prompt`, `subject` and `answer`, or pairs, of which only the clean side is used.
        span: the tokens that get the noise, named as in the `at` of `patch`.
        noise: the noise's standard deviation, in standard deviations of the model's token embeddings.
        window: how many neighbouring layers each cell restores together.
        only_correct: leave out prompts whose answer is not the model's top choice, token by token.
    """
    runner, items = prepare(model, _as_prompts(prompts, span))
    require_count("draws", draws)
    if not noise > 0:
        raise InputError(f"noise must be above 0, not {noise}.")
    grid = Grid(
        sites_in_layers(runner, sites, layers), "each", Patching("sufficiency", metric=metric, seed=seed), window=window
    )
    given, items = pairs_of(items), [_noised_in(item, span) for item in items]
    grid.check(runner, items)

    def work(job: Job) -> Tables:
        kept = items
        if job.finished:
            traced = set(job.finished["table"]["id"])
            kept = [item for item in items if item.id in traced]
        elif only_correct and not DRY_RUN.get():
            right = job.map("filter", _is_correct, chunked(items, (lambda item: item.size, 2048)))["correct"]
            kept = [item for item, correct in zip(items, right["correct"], strict=True) if correct]
            if not kept:
                raise InputError(
                    "The model gets none of the prompts right. Pass only_correct=False to trace them anyway."
                )
        task = partial(_trace, grid=grid, scale=noise * runner.network.embedding_spread(), draws=draws, span=span)
        chunks = chunked(kept, (lambda item: grid.size(runner.network, item) * draws, 4096))
        check = partial(task, grid=grid.spot_check(runner.network, kept[0]))

        def cut(chunk: Sequence[Aligned]) -> list[tuple[Task, Task]]:
            return [
                (partial(task, grid=piece), partial(task, grid=few))
                for piece, few in pieces(grid, runner.network, chunk, draws)
            ]

        return job.map("table", task, chunks, check=check, cut=cut)

    arguments = grid.arguments | {"span": span, "noise": noise, "draws": draws, "only_correct": only_correct}
    cells = draws * sum(grid.size(runner.network, item) for item in items)
    shown = mark_item(runner, items[0], {"clean": {"noised": items[0].positions(span, "clean")}})
    result = run_job(TraceResult, "trace", runner, given, arguments, cells, work, job, shown=shown)
    if wrong := len(items) - result.table["id"].nunique():
        warn(f"{wrong} of {len(items)} prompts are left out, because the model does not get them right.")
    return result


def _as_prompts(source: PairSource, span: str) -> Pairs:
    """Read pairs that have the span, or else rows of a prompt, its subject and its answer."""
    source = list(source) if isinstance(source, Iterator) else source
    try:
        pairs = as_pairs(source)
    except InputError as not_pairs:
        try:
            return read_prompts(source)
        except InputError as not_prompts:
            if str(not_prompts) == str(not_pairs):
                raise
            raise InputError(f"{not_prompts} Nor can it be read as pairs: {not_pairs}") from None
    has_column = any("subject" in pair.extra and "subject" not in pair.spans for pair in pairs)
    is_read = isinstance(source, Pair | Pairs) or (isinstance(source, Sequence) and isinstance(source[0], Pair))
    return read_prompts(source) if has_column and not is_read and span.startswith("subject") else pairs


def _noised_in(item: Aligned, span: str) -> Aligned:
    """The clean text on both sides, with the span as its edit."""
    with naming(item.pair.where):
        if item.pair.kind != "prompt":
            raise InputError("causal tracing needs prompts with an answer. Read them with read_prompts.")
        if span == "each":
            raise InputError('the noise goes on its tokens together, so there is no span="each". Use "prompt".')
        if span.partition(":")[0] == "subject" and "subject" not in item.pair.spans:
            raise InputError(
                'there is no subject to put the noise on. Add a column "subject", or name other tokens with span=.'
            )
        if not (nodes := item.positions(span, "clean")):
            raise InputError(f'"{span}" selects no token that a scored one follows. Name a span of the prompt.')
    text = item.texts["clean"]
    # The edit is the part of the span that lies in the prompt.
    start, stop = min(nodes[0], len(text.ids)), min(nodes[-1] + 1, len(text.ids))
    return replace(
        item,
        pair=replace(item.pair, single=False),
        texts={"clean": text, "corrupt": text},
        prefix=start,
        suffix=len(text.ids) - stop,
        lone_spaces=frozenset(SIDES if "clean" in item.lone_spaces else ()),
    )


def _is_correct(runner: Runner, items: Sequence[Aligned]) -> Tables:
    trees, chains = [item.tree("clean") for item in items], [item.chains("clean") for item in items]
    correct = []
    for item, run, item_chains in zip(items, runner.passes(trees), chains, strict=True):
        answers = (list(zip(*chain, strict=True)) for chain in item_chains[: len(item.texts["clean"].answers)])
        correct.append(any(tuple(runner.logits(run, nodes).argmax(-1).tolist()) == tokens for nodes, tokens in answers))
    return {"correct": pd.DataFrame({"correct": correct})}


@torch.no_grad()
def _trace(runner: Runner, items: Sequence[Aligned], grid: Grid, scale: float, draws: int, span: str) -> Tables:
    tables, wanted = [], grid.wanted(runner.network)
    for index, item in enumerate(items):
        clean = runner.passes([item.tree("clean")], wanted)[0]
        nodes = list(item.spans["clean"]["edit"])
        if span in ("last", *IN_ANSWERS):
            nodes += filter(item.branches["clean"].holds, item.positions(span, "clean"))
        random = stream(grid.patching.seed, "noise", item.texts["clean"].ids)
        noises = torch.as_tensor(
            scale * random.standard_normal((draws, len(nodes), runner.network.d_model), dtype=np.float32)
        )
        noised = (
            runner.route.passes([clean.tree], wanted, [Edit.in_one_cell("resid_pre", 0, nodes, n, operation=ADD)])[0]
            for n in noises
        )
        table = grid.effects(runner, [grid.patching.target(runner, item, clean, corrupt) for corrupt in noised])
        values = table.select_dtypes(float)
        means = values.to_numpy().reshape(draws, len(values) // draws, values.shape[1]).mean(0)
        tables.append(table[: len(means)].assign(index=index, **dict(zip(values, means.T, strict=True))))
    return {"table": with_columns(pd.concat(tables, ignore_index=True), [item.pair for item in items])}
