"""The jobs of `sweep`, `trace` and `patch`. `GridJob` runs any grid, in chunks of items and parts of a chunk's cells.

A stopped job is resumed by the numbers of its chunks and parts. So the cuts depend on nothing but the job, and must
stay the same from one release to the next.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from interp.backend.network import Network
from interp.backend.sites import Site, as_at
from interp.edits.alignment import IN_ANSWERS, Aligned, naming
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.interventions import as_intervention
from interp.edits.options import At, Direction
from interp.edits.patching import (
    Patching,
    Target,
    activations_to_keep,
    at_each_scale,
    distinct_ats,
    joint_effects,
    measure_effects,
)
from interp.edits.values import OtherRun
from interp.engine.batching import MOST_PAIRS
from interp.engine.cells import ADD, Cells, Edit
from interp.engine.runner import Runner
from interp.engine.selection import as_sites, sites_in_layers
from interp.errors import InputError, warn
from interp.jobs.job import Job, Stage, Stages, Task, chunked
from interp.loading import source_values
from interp.methods.inputs import as_pairs, pairs_of, runner_and_items, with_columns
from interp.methods.marking import mark_edit, mark_item
from interp.methods.options import PairSource
from interp.methods.patching import grouping
from interp.methods.patching.estimators import ESTIMATORS, Estimator
from interp.methods.patching.feature_grid import FeatureGrid
from interp.methods.patching.grid import CellSubset, Grid
from interp.methods.patching.options import Localize, Patch, Sweep, Trace
from interp.results.base import Result
from interp.results.files import Tables
from interp.seeds import stream
from interp.stats.statistics import means
from interp.stimuli.pair_files import read_prompts
from interp.stimuli.pairs import SIDES, Pair, Pairs

# Chunks are large enough to fill batches, and small enough to hold every run and to lose little in a crash.
TOKENS_PER_CHUNK, CELLS_PER_CHUNK, ESTIMATES_PER_CHUNK = 1024, 4096, 2_000_000
TOKENS_PER_FILTER_CHUNK = 2048
# A part runs about so many tokens again, and holds at most so many attention weights of each run.
ROWS_PER_PART, WEIGHTS_PER_PART = 12_288, 1 << 24
# A dry run times about so many cells.
TRIAL_CELLS = 400
DESCRIBED_FEATURES = 20


class GridJob(Job):
    """A job that measures a grid on some items."""

    def __init__(self, runner: Runner, items: list[Aligned], grid: Grid) -> None:
        super().__init__(runner, pairs_of(items))
        grid.check(runner, items)
        self.items = items
        self.grid = grid
        self.cells = self.count_grid_cells(items)
        self.arguments = grid.arguments
        self.marked_item = mark_edit(runner, items[0], grid.patching, grid.sites, grid.at)

    def stages(self) -> Stages:
        return (yield self.grid_stage("table", self.grid.prepared(self.runner, self.items), self.items))

    def count_grid_cells(self, items: Sequence[Aligned]) -> int:
        scales = len(self.grid.patching.by_scale) or 1
        return scales * sum(self.grid.size(self.runner.network, item) for item in items)

    def features_table(self, rows: pd.DataFrame) -> Tables:
        """Describe the features that these rows name by their `site`, `layer` and `unit`."""
        features = [replace(self.grid.site(row.site, row.layer), unit=int(row.unit)) for row in rows.itertuples()]
        return describe_features(self.runner, encoded_texts(self.items), features)

    def grid_stage(self, name: str, grid: Grid, items: Sequence[Aligned]) -> Stage:
        """Make the stage that measures the prepared `grid` on these items."""
        network = self.runner.network
        size = partial(grid.size, network)
        if grid.estimator.is_exact:
            chunks = patching_chunks(items, size)
            trial = grid.with_stride(sum(map(size, chunks[0])) // TRIAL_CELLS)
            trial_share = 1 / trial.subset.stride
        else:
            chunks = chunked(items, (lambda item: item.size, TOKENS_PER_CHUNK), (size, ESTIMATES_PER_CHUNK))
            parts = split_grid(grid, network, chunks[len(chunks) // 2])
            trial, trial_share = parts[0][0], 1 / len(parts)
        trial_share *= self.count_grid_cells(items) / self.cells
        check, split = grid.spot_check(network, items[0]), partial(split_grid, grid, network)
        return Stage(name, grid, chunks, check=check, trial=trial, trial_share=trial_share, split=split)


def patching_chunks(items: Sequence[Aligned], count_cells: Callable[[Aligned], int]) -> list[list[Aligned]]:
    return chunked(
        items, (lambda item: 1, MOST_PAIRS), (lambda item: item.size, TOKENS_PER_CHUNK), (count_cells, CELLS_PER_CHUNK)
    )


def split_grid(grid: Grid, network: Network, items: Sequence[Aligned], repeats: int = 1) -> list[tuple[Grid, Grid]]:
    """Split a chunk's cells into parts that each take seconds and fit in memory. Give each with its spot check.

    Sites are added to a part until it is full. A site that is too much for one part is cut into sections. Each cell
    is run `repeats` times.
    """
    rows_per_unit = repeats * sum(_rows_run_again(grid, item) for item in items)
    # An estimator that follows a path runs the items again for each step of each site. Any other runs them only once.
    rows_on_path = grid.estimator.steps * sum(item.size for item in items) if grid.estimator.follows_path else 0
    weights_per_head = sum(len(item.texts[grid.patching.into].ids) ** 2 for item in items)
    fewest_positions = min(len(grid.positions(item)) for item in items)
    # Each group is some sites, and the number of sections that their cells are cut into.
    groups: list[tuple[list[Site], int]] = []
    room = 0.0
    for site, width in zip(grid.sites, grid.widths(network), strict=True):
        rows = rows_per_unit * width if grid.estimator.is_exact else rows_on_path
        weights = weights_per_head * width if site.name == "pattern" else 0
        share_of_part = max(rows / ROWS_PER_PART, weights / WEIGHTS_PER_PART)
        if not groups or share_of_part > room:
            sections = min(math.ceil(rows / ROWS_PER_PART), fewest_positions * width) if grid.estimator.is_exact else 1
            groups.append(([], max(sections, 1)))
            room = 1.0
        groups[-1][0].append(site)
        room -= share_of_part
    parts = [
        replace(grid, sites=sites, subset=CellSubset(section, sections))
        for sites, sections in groups
        for section in range(sections)
    ]
    return [(part, part.spot_check(network, items[0])) for part in parts]


def _rows_run_again(grid: Grid, item: Aligned) -> int:
    """Count roughly how many tokens are run again for one unit of one site: all that follow each edit."""
    text = item.texts[grid.patching.into]
    end = len(text.ids) + sum(len(tokens) - 1 for tokens in text.answers + text.foils)
    values = grid.patching.intervention.values
    first = item.prefix if isinstance(values, OtherRun) and values.spares_prefix else 0
    starts = [position for position in grid.patching.positions(item, grid.at) if position >= first]
    return sum(end - start for start in (starts if grid.at == "each" else starts[:1]))


def make_grid(
    runner: Runner, options: Sweep | Localize, direction: Direction, estimator: Estimator, window: int = 1
) -> Grid:
    """Make the grid of the sites' features if they have a basis, and otherwise that of their units."""
    intervention = as_intervention(options.replace_with, source_values(runner, options.source), options.seed)
    patching = Patching(direction, intervention, options.metric, options.seed, options.keys)
    sites = sites_in_layers(runner, options.sites, options.layers, options.basis)
    grid_class = FeatureGrid if sites[0].basis else Grid
    return grid_class(sites, as_at(options.at), patching, estimator, window)


class SweepJob(GridJob):
    other_tables = ("features",)

    def __init__(self, options: Sweep) -> None:
        runner, items = runner_and_items(options.model, options.pairs)
        estimator = replace(ESTIMATORS[options.method], steps=options.steps)
        grid = make_grid(runner, options, options.direction, estimator, options.window)
        if options.verify and estimator.is_exact:
            raise InputError('verify checks estimates. Use it with method="attribution" or "integrated".')
        if options.verify and grid.patching.by_scale:
            raise InputError("verify ranks the cells of one edit. Give Add one scale.")
        super().__init__(runner, items, grid)
        self.options = options
        self.facts = basis_facts(runner, encoded_texts(items), grid.sites)

    def stages(self) -> Stages:
        grid = self.grid.prepared(self.runner, self.items)
        table = (yield self.grid_stage("table", grid, self.items))["table"]
        of_features, verify = self.options.basis is not None, self.options.verify
        if not of_features and not verify:
            return {"table": table}
        # The cells with the largest mean effects are then measured exactly, or have their features described.
        rows, keys = grouping.rows_and_keys(table)
        average = grouping.means_with_inactive if of_features else means
        largest = grouping.largest_first(average(rows, keys, ["effect"]))
        if verify:
            labels = ["id", "site", "layer", "position", "unit"]
            if grid.anchor_cells:
                labels.append("paired_by")
            to_verify = rows.merge(largest[keys][:verify], on=keys)[labels].drop_duplicates()
            task = partial(_exact_effects, grid=grid, rows=to_verify)
            exact = yield Stage("verify", task, patching_chunks(self.items, lambda item: verify))
            table = table.merge(exact["table"], on=labels, how="left")
        if not of_features:
            return {"table": table}
        top = largest.drop_duplicates(grouping.SITE_COLUMNS)[:DESCRIBED_FEATURES]
        return {"table": table} | self.features_table(top)


def _exact_effects(runner: Runner, items: Sequence[Aligned], grid: Grid, rows: pd.DataFrame) -> Tables:
    """Measure the cells that these items have among `rows`, which are labels from the sweep's table."""

    def cell_of(target: Target, row: dict[str, Any]) -> Cells:
        site = grid.site(row["site"], row["layer"])
        position, unit = (None if pd.isna(row[name]) else int(row[name]) for name in ("position", "unit"))
        if row.get("paired_by", grouping.BY_POSITION) == grouping.BY_POSITION:
            return grid.single_cell(target, site, position, unit)
        return grid.at_anchor(row["paired_by"]).single_cell(target, site, None, unit)

    sites = [grid.site(kind, layer) for kind, layer in set(zip(rows["site"], rows["layer"], strict=True))]
    targets = grid.patching.targets(runner, items, activations_to_keep(sites))
    rows_by_item = [rows[rows["id"] == item.id] for item in items]
    cells = [
        [cell_of(target, row) for row in item_rows.to_dict("records")]
        for target, item_rows in zip(targets, rows_by_item, strict=True)
    ]
    effects = measure_effects(runner, targets, cells)["effect"]
    return {"table": pd.concat(rows_by_item, ignore_index=True).assign(exact_effect=effects)}


class TraceJob(GridJob):
    """Causal tracing (Meng et al. 2022): a sweep in which the corrupt run is the prompt with noise on some tokens."""

    def __init__(self, options: Trace) -> None:
        runner, prompts = runner_and_items(options.model, _as_prompts(options.prompts, options.span))
        if not options.noise > 0:
            raise InputError(f"noise must be above 0, not {options.noise}.")
        patching = Patching("sufficiency", metric=options.metric, seed=options.seed)
        grid = Grid(sites_in_layers(runner, options.sites, options.layers), "each", patching, window=options.window)
        super().__init__(runner, [_with_span_as_edit(prompt, options.span) for prompt in prompts], grid)
        # The result lists the prompts as they were given.
        self.inputs = pairs_of(prompts)
        self.options = options
        self.cells *= options.draws
        first = self.items[0]
        self.marked_item = mark_item(runner, first, {"clean": {"noised": first.positions(options.span, "clean")}})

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
        nodes = item.positions(span, "clean")
        if not nodes:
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
        nodes = list(item.spans["clean"]["edit"])
        if span in ("last", *IN_ANSWERS):
            # These may go on past the prompt, into the tokens of the answers.
            nodes += filter(item.branches["clean"].holds, item.positions(span, "clean"))
        random = stream(grid.patching.seed, "noise", item.texts["clean"].ids)
        noises = deviation * random.standard_normal((draws, len(nodes), runner.network.d_model), dtype=np.float32)
        targets = []
        for noise in torch.as_tensor(noises):
            edit = Edit.in_one_cell("resid_pre", 0, nodes, noise, operation=ADD)
            (noised,) = runner.route.passes([clean.tree], wanted, [edit])
            targets.append(grid.patching.target(runner, item, clean, noised))
        table = grid.effects(runner, targets)
        values = table.select_dtypes(float)
        averages = values.to_numpy().reshape(draws, len(values) // draws, values.shape[1]).mean(0)
        tables.append(table[: len(averages)].assign(index=index, **dict(zip(values, averages.T, strict=True))))
    return {"table": with_columns(pd.concat(tables, ignore_index=True), pairs_of(items))}


class PatchJob(Job):
    other_tables = ("features", "next_tokens")

    def __init__(self, options: Patch) -> None:
        runner, self.items = runner_and_items(options.model, options.pairs)
        super().__init__(runner, pairs_of(self.items))
        self.sites = as_sites(runner, options.sites, options.basis)
        self.at = as_at(options.at)
        if "each" in distinct_ats(self.sites, self.at):
            raise InputError('A joint patch is one cell, so it has no at="each". Use "all", or sweep.')
        intervention = as_intervention(options.replace_with, source_values(runner, options.source), options.seed)
        self.patching = Patching(options.direction, intervention, options.metric, options.seed)
        self.patching.check(runner, self.items, self.sites, self.at)
        self.next_tokens = options.next_tokens
        self.cells = len(self.items) * (len(self.patching.by_scale) or 1)
        self.arguments = {"sites": self.sites, "at": self.at} | self.patching.arguments
        self.facts = basis_facts(runner, encoded_texts(self.items), self.sites)
        self.marked_item = mark_edit(runner, self.items[0], self.patching, self.sites, self.at)

    def stages(self) -> Stages:
        patching = self.patching.prepared(self.runner, self.items, self.sites, self.at)
        task = partial(_patch, patching=patching, sites=self.sites, at=self.at, next_tokens=self.next_tokens)
        tables = yield Stage("table", task, patching_chunks(self.items, lambda item: 1))
        return tables | describe_features(self.runner, encoded_texts(self.items), self.sites)


def _patch(
    runner: Runner, items: Sequence[Aligned], patching: Patching, sites: list[Site], at: At, next_tokens: int
) -> Tables:
    def effects(targets: Sequence[Target]) -> pd.DataFrame:
        return joint_effects(runner, targets, sites, lambda target, chosen: target.patched(chosen, at))

    def likeliest_tokens(targets: Sequence[Target]) -> pd.DataFrame:
        rows = []
        for index, target in enumerate(targets):
            clean, corrupt = target.baselines()
            runs = {"clean": clean, "corrupt": corrupt, "patched": target.patched(sites, at)}
            for run, cell in runs.items():
                last = target.item.last(patching.into if run == "patched" else run)
                probabilities = runner.logits(cell.base, [last], cell.edits)[0].softmax(-1)
                tokens = probabilities.topk(min(next_tokens, len(probabilities))).indices.tolist()
                for rank, token in enumerate(tokens, 1):
                    rows.append((index, run, rank, runner.tokenizer.label(token), probabilities[token].item()))
        return pd.DataFrame(rows, columns=["index", "run", "rank", "token", "probability"])

    targets = patching.targets(runner, items, activations_to_keep(sites))
    tables = {"table": at_each_scale(targets, effects)}
    if next_tokens:
        tables["next_tokens"] = at_each_scale(targets, likeliest_tokens)
    return {name: with_columns(table, pairs_of(items)) for name, table in tables.items()}
