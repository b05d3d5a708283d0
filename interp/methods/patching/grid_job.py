"""The job that measures any grid, in chunks of items and parts of a chunk's cells.

A stopped job is resumed by the numbers of its chunks and parts. So the cuts depend on nothing but the job, and must
stay the same from one release to the next.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from interp.backend.network import Network
from interp.backend.sites import Site, as_at, in_encoder
from interp.edits.alignment import Aligned
from interp.edits.coders import describe_features, encoded_texts
from interp.edits.interventions import as_intervention
from interp.edits.options import Direction
from interp.edits.patching import (
    Patching,
)
from interp.edits.values import OtherRun
from interp.engine.batching import MOST_PAIRS
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.loading import source_values
from interp.methods.inputs import pairs_of
from interp.methods.marking import mark_edit
from interp.methods.patching.estimators import Estimator
from interp.methods.patching.feature_grid import FeatureGrid
from interp.methods.patching.grid import CellSubset, Grid
from interp.methods.patching.options import Localize, Sweep
from interp.results.files import Tables

# Chunks are large enough to fill batches, and small enough to hold every run and to lose little in a crash.
TOKENS_PER_CHUNK, CELLS_PER_CHUNK, ESTIMATES_PER_CHUNK = 1024, 4096, 2_000_000
# A part runs about so many tokens again, and holds at most so many attention weights of each run.
ROWS_PER_PART, WEIGHTS_PER_PART = 12_288, 1 << 24
# A dry run times about so many cells.
TRIAL_CELLS = 400


class GridJob(Job):
    """A job that measures a grid on some items."""

    def __init__(self, runner: Runner, items: list[Aligned], grid: Grid) -> None:
        super().__init__(runner, pairs_of(items))
        grid.check(runner, items)
        self.items = items
        self.grid = grid
        self.cells = self.count_grid_cells(items)
        self.arguments = grid.arguments
        self.marked_item = mark_edit(runner, items[0], grid.patching, grid.placed_sites(items[0]), grid.at)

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
    # By item and site. Only in a sweep of sentences does a site stand for several.
    sentences = np.array([grid.sentence_counts(item) for item in items])
    rows_by_site = repeats * (np.array([_rows_run_again(grid, item) for item in items]) * sentences).sum(0)
    # An estimator that follows a path runs the items again for each step of each site. Any other runs them only once.
    steps = grid.estimator.steps if grid.estimator.follows_path else 0
    rows_on_path = np.array([steps * item.size for item in items]) @ sentences
    weights_by_site = np.sum([grid.attention_weights(network, item) for item in items], axis=0).tolist()
    fewest_sentences = sentences.min(0).tolist()
    # Each group is some sites, and the number of sections that their cells are cut into.
    groups: list[tuple[list[Site], int]] = []
    room = 0.0
    for index, (site, width) in enumerate(zip(grid.sites, grid.widths(network), strict=True)):
        rows = rows_by_site[index] * width if grid.estimator.is_exact else rows_on_path[index]
        fewest_positions = min(len(grid.positions(item, site)) for item in items)
        weights, fewest_cells = weights_by_site[index], fewest_positions * fewest_sentences[index] * width
        share_of_part = max(rows / ROWS_PER_PART, weights / WEIGHTS_PER_PART)
        if not groups or share_of_part > room:
            sections = min(math.ceil(rows / ROWS_PER_PART), fewest_cells) if grid.estimator.is_exact else 1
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


def _rows_run_again(grid: Grid, item: Aligned) -> list[int]:
    """Count roughly, for each site, how many tokens are run again for one of its units."""
    tree = item.tree(grid.patching.into)
    if not tree.source and not item.sees_later_tokens:
        return [_rows_after_edits(grid, item)] * len(grid.sites)
    in_source = (len(tree.source) if in_encoder(site.name) else 0 for site in grid.sites)
    return [
        (len(tree) + count) * len(grid.positions(item, site)) for site, count in zip(grid.sites, in_source, strict=True)
    ]


def _rows_after_edits(grid: Grid, item: Aligned) -> int:
    """A decoder runs the tokens that follow each edit."""
    text = item.texts[grid.patching.into]
    end = len(text.ids) + sum(len(tokens) - 1 for tokens in text.answers + text.foils)
    values = grid.patching.intervention.values
    first = item.prefix if isinstance(values, OtherRun) and values.spares_prefix else 0
    if grid.patching.metric == "kl_all":
        # Every token is read, so every token is run.
        return end * len(grid.positions(item, grid.sites[0]))
    if grid.sentences.at:
        # On average, a sentence starts in the middle.
        return (end - first) // 2
    starts = [position for position in grid.patching.positions(item, grid.at) if position >= first]
    return sum(end - start for start in (starts if grid.at == "each" else starts[:1]))


def make_grid(runner: Runner, options: Sweep | Localize, direction: Direction, estimator: Estimator) -> Grid:
    """Make the grid of the sites' features if they have a basis, and otherwise that of their units."""
    intervention = as_intervention(options.replace_with, source_values(runner, options.source), options.seed)
    patching = Patching(direction, intervention, options.metric, options.seed, options.keys)
    sites = sites_in_layers(runner, options.sites, options.layers, options.basis)
    grid_class = FeatureGrid if sites[0].basis else Grid
    return grid_class(sites, as_at(options.at), patching, estimator)
