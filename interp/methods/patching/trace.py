"""The job of `trace`, which restores cells in runs that noise has corrupted."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch

from interp.backend.sites import kind_of
from interp.edits.alignment import IN_ANSWERS, Aligned, naming
from interp.edits.patching import (
    Patching,
)
from interp.engine.cells import ADD, Edit
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, warn
from interp.jobs.job import Stage, Stages, Task, chunked
from interp.methods.inputs import as_pairs, pairs_of, runner_and_items, with_columns
from interp.methods.marking import mark_typed
from interp.methods.options import PairSource
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_job import CELLS_PER_CHUNK, GridJob, split_grid
from interp.methods.patching.options import Trace
from interp.results.base import Result
from interp.results.files import Tables
from interp.seeds import stream
from interp.stimuli.pair_files import read_prompts
from interp.stimuli.pairs import Pair, Pairs

TOKENS_PER_FILTER_CHUNK = 2048


class TraceJob(GridJob):
    """Causal tracing (Meng et al. 2022): a sweep in which the corrupt run is the prompt with noise on some tokens."""

    def __init__(self, options: Trace) -> None:
        runner, prompts = runner_and_items(options.model, _as_prompts(options.prompts, options.span))
        if not options.noise > 0:
            raise InputError(f"noise must be above 0, not {options.noise}.")
        patching = Patching("sufficiency", metric=options.metric, seed=options.seed)
        grid = Grid(sites_in_layers(runner, options.sites, options.layers), "each", patching, window=options.window)
        if "embed" in map(kind_of, grid.kinds):
            raise InputError('The noise is added after "embed", so restoring that undoes nothing. Use "resid_pre".')
        super().__init__(runner, [_with_span_as_edit(prompt, options.span) for prompt in prompts], grid)
        # The result lists the prompts as they were given.
        self.inputs = pairs_of(prompts)
        self.options = options
        self.cells *= options.draws
        first = self.items[0]
        self.marked_item = mark_typed(
            runner, first, {"clean": {"noised": first.typed.positions(options.span, "clean")}}
        )

    def stages(self) -> Stages:
        items = self.items
        if self.options.only_correct:
            chunks = chunked(items, (lambda item: item.size, TOKENS_PER_FILTER_CHUNK))
            tables = yield Stage("filter", _is_correct, chunks)
            items = [item for item, is_correct in zip(items, tables["correct"]["correct"], strict=True) if is_correct]
        if not items:
            raise InputError("The model gets none of the prompts right. Pass only_correct=False to trace them anyway.")
        return (yield self._tracing_stage(items))

    def _tracing_stage(self, items: Sequence[Aligned]) -> Stage:
        network, draws = self.runner.network, self.options.draws
        deviation = self.options.noise * network.embedding_spread()

        def task_for(grid: Grid) -> Task:
            return partial(_trace, grid=grid, deviation=deviation, draws=draws, span=self.options.span)

        def split(chunk: Sequence[Aligned]) -> list[tuple[Task, Task]]:
            return [(task_for(part), task_for(check)) for part, check in split_grid(self.grid, network, chunk, draws)]

        chunks = chunked(items, (lambda item: self.grid.size(network, item) * draws, CELLS_PER_CHUNK))
        check = task_for(self.grid.spot_check(network, items[0]))
        return Stage("table", task_for(self.grid), chunks, check=check, split=split)

    def stage_to_time(self) -> Stage:
        return self._tracing_stage(self.items)

    def stages_to_recheck(self, finished: Result) -> list[Stage]:
        traced = set(finished.table["id"])
        return [self._tracing_stage([item for item in self.items if item.id in traced])]

    def warn_about(self, result: Result) -> None:
        if wrong := len(self.items) - result.table["id"].nunique():
            warn(f"{wrong} of {len(self.items)} prompts are left out, because the model does not get them right.")


def _as_prompts(source: PairSource, span: str) -> Pairs:
    """Read pairs that have the span, or else rows of a prompt, its subject and its answer."""
    if isinstance(source, Iterator):
        # It may have to be read twice.
        source = list(source)
    try:
        pairs = as_pairs(source)
    except InputError as not_pairs:
        try:
            return read_prompts(source)
        except InputError as not_prompts:
            if str(not_prompts) == str(not_pairs):
                raise
            raise InputError(f"{not_prompts} Nor can it be read as pairs: {not_pairs}") from None
    # To `read_pairs` a column "subject" is only a label. `read_prompts` makes a span of it.
    subject_is_a_label = any("subject" in pair.extra and "subject" not in pair.spans for pair in pairs)
    was_read = isinstance(source, Pair | Pairs) or (isinstance(source, Sequence) and isinstance(source[0], Pair))
    return read_prompts(source) if subject_is_a_label and not was_read and span.startswith("subject") else pairs


def _with_span_as_edit(item: Aligned, span: str) -> Aligned:
    """Make a pair that has the clean text on both sides, and whose sides count as differing in the span."""
    with naming(item.pair.where):
        if item.pair.kind != "prompt":
            raise InputError("causal tracing needs prompts with an answer. Read them with read_prompts.")
        if span == "each":
            raise InputError('the noise goes on its tokens together, so there is no span="each". Use "prompt".')
        if span.partition(":")[0] == "subject" and "subject" not in item.pair.spans:
            raise InputError(
                'there is no subject to put the noise on. Add a column "subject", or name other tokens with span=.'
            )
        nodes = item.typed.first_copy.positions(span, "clean")
        if not nodes:
            raise InputError(f'"{span}" selects no token that a scored one follows. Name a span of the prompt.')
    # The edit is the part of the span that lies in the prompt.
    end = item.typed.end("clean")
    return item.with_clean_twice(prefix=min(nodes[0], end), suffix=end - min(nodes[-1] + 1, end))


def _is_correct(runner: Runner, items: Sequence[Aligned]) -> Tables:
    """Say for each item whether every token of one of its answers is the model's top choice."""
    correct = []
    for item, run in zip(items, runner.passes([item.tree("clean") for item in items]), strict=True):
        answer_chains = item.chains("clean")[: len(item.texts["clean"].answers)]
        answers = (zip(*chain, strict=True) for chain in answer_chains)
        correct.append(any(tuple(runner.logits(run, nodes).argmax(-1).tolist()) == tokens for nodes, tokens in answers))
    return {"correct": pd.DataFrame({"correct": correct})}


@torch.no_grad()
def _trace(runner: Runner, items: Sequence[Aligned], grid: Grid, deviation: float, draws: int, span: str) -> Tables:
    """Measure the grid against `draws` noised runs of each item, and give the means over those."""
    tables, wanted = [], grid.wanted(runner.network)
    for index, item in enumerate(items):
        (clean,) = runner.passes([item.tree("clean")], wanted)
        text, network = item.typed, runner.network
        nodes = list(text.spans["clean"]["edit"] if network.is_causal else text.positions(span, "clean"))
        if span in ("last", *IN_ANSWERS):
            # These may go on past the prompt, into the tokens of the answers.
            nodes += filter(text.branches["clean"].holds, text.positions(span, "clean"))
        # A token gets the same noise in every copy of a masked model's text.
        tokens = nodes if network.is_causal else list(map(text.branches["clean"].position, nodes))
        distinct, token_of_node = np.unique(tokens, return_inverse=True)
        # An encoder may norm its embeddings before its first block, so its noise goes on the embeddings themselves.
        site = "resid_pre" if network.is_causal else f"{network.text_prefix}embed"
        width = network.layers[0].shapes[site][0]
        random = stream(grid.patching.seed, "noise", text.texts["clean"].ids)
        noises = deviation * random.standard_normal((draws, len(distinct), width), dtype=np.float32)
        targets = []
        for noise in torch.as_tensor(noises[:, token_of_node]):
            edit = Edit.in_one_cell(site, 0, nodes, noise, operation=ADD)
            (noised,) = runner.route.passes([clean.tree], wanted, [edit])
            targets.append(grid.patching.target(runner, item, clean, noised))
        table = grid.effects(runner, targets)
        values = table.select_dtypes(float)
        averages = values.to_numpy().reshape(draws, len(values) // draws, values.shape[1]).mean(0)
        tables.append(table[: len(averages)].assign(index=index, **dict(zip(values, averages.T, strict=True))))
    return {"table": with_columns(pd.concat(tables, ignore_index=True), pairs_of(items))}
