"""Running a grid of cells as a stage of a job."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.alignment import Aligned
from interp.engine.batching import MOST_PAIRS
from interp.jobs.chunks import chunked
from interp.jobs.job import Stage
from interp.jobs.old import Job
from interp.methods.patching.grid import CellSubset, Grid
from interp.results.files import Tables

TRIAL_CELLS = 400
# A piece runs so many tokens again, and holds so many attention weights of each run.
PIECE_ROWS, PIECE_WEIGHTS = 12_288, 1 << 24


def patching_chunks(items: Sequence[Aligned], cells: Callable[[Aligned], int]) -> list[list[Aligned]]:
    """Large enough to fill batches, and small enough to hold every run and to lose little in a crash."""
    return chunked(items, (lambda item: 1, MOST_PAIRS), (lambda item: item.size, 1024), (cells, 4096))


def grid_stage(name: str, grid: Grid, network: Network, items: Sequence[Aligned], cells_of_job: int) -> Stage:
    """Make the stage that measures the grid on these items. A dry run scales its time up to `cells_of_job`."""
    chunks = _chunks(grid, network, items)
    trial = grid.with_stride(sum(grid.size(network, item) for item in chunks[0]) // TRIAL_CELLS)
    share = sum(grid.size(network, item) for item in items) * (len(grid.patching.by_scale) or 1) / cells_of_job
    middle_pieces = pieces(grid, network, chunks[len(chunks) // 2])
    if len(middle_pieces) > 1 and not grid.estimator.is_exact:
        trial, share = middle_pieces[0][0], share / len(middle_pieces)
    return Stage(
        name,
        grid,
        chunks,
        check=grid.spot_check(network, items[0]),
        trial=trial,
        trial_share=share / trial.subset.stride,
        split=partial(pieces, grid, network),
    )


def run_grid(job: Job, grid: Grid, items: Sequence[Aligned], stage: str = "table") -> Tables:
    network = job.runner.network
    chunks = _chunks(grid, network, items)
    trial = grid.with_stride(sum(grid.size(network, item) for item in chunks[0]) // TRIAL_CELLS)
    share = sum(grid.size(network, item) for item in items) * (len(grid.patching.by_scale) or 1) / job.cells
    if len(some := pieces(grid, network, chunks[len(chunks) // 2])) > 1 and not grid.estimator.is_exact:
        trial, share = some[0][0], share / len(some)
    check = grid.spot_check(network, items[0])
    return job.map(stage, grid, chunks, (trial, share / trial.subset.stride), check, partial(pieces, grid, network))


def pieces(grid: Grid, network: Network, items: Sequence[Aligned], repeats: int = 1) -> list[tuple[Grid, Grid]]:
    """A chunk's cells in pieces that each take seconds and fit in memory, each with a few of its cells as a check.

    Like that into chunks, the cut depends on nothing but the job.
    """
    rows = repeats * sum(_rows(grid, item) for item in items)
    squares = sum(len(item.texts[grid.patching.into].ids) ** 2 for item in items)
    # An estimator that follows a path runs the items again for each step of each site. Any other runs them once.
    path_rows = grid.estimator.steps * sum(item.size for item in items) if grid.estimator.follows_path else 0
    groups: list[list[Site]] = []
    stretches, room = [], 0.0
    for place, width in zip(grid.sites, grid.widths(network), strict=True):
        work = rows * width if grid.estimator.is_exact else path_rows
        load = max(work / PIECE_ROWS, (place.name == "pattern") * width * squares / PIECE_WEIGHTS)
        if not groups or load > room:
            groups.append([])
            fewest = min(len(grid.positions(item)) for item in items) * width
            stretches.append(min(math.ceil(work / PIECE_ROWS), fewest) if grid.estimator.is_exact else 1)
            room = 1.0
        groups[-1].append(place)
        room -= load
    found = [
        replace(grid, sites=own, subset=CellSubset(index, count or 1))
        for own, count in zip(groups, stretches, strict=True)
        for index in range(count or 1)
    ]
    return [(own, own.spot_check(network, items[0])) for own in found]


def _rows(grid: Grid, item: Aligned) -> int:
    """About how many tokens are run again for one unit of one place."""
    side = grid.patching.into
    end = len(item.texts[side].ids) + sum(len(own) - 1 for own in item.texts[side].answers + item.texts[side].foils)
    first = item.prefix if grid.patching.intervention.values.spares_prefix else 0
    starts = [position for position in grid.patching.positions(item, grid.at) if position >= first]
    return sum(end - start for start in (starts if grid.at == "each" else starts[:1]))


def _chunks(grid: Grid, network: Network, items: Sequence[Aligned]) -> list[list[Aligned]]:
    if grid.estimator.is_exact:
        return patching_chunks(items, lambda item: grid.size(network, item))
    return chunked(items, (lambda item: item.size, 1024), (lambda item: grid.size(network, item), 2_000_000))
