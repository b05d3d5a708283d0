"""Running a grid of cells as a stage of a job."""

from collections.abc import Callable, Sequence

from interp.backend.network import Network
from interp.engine.batching import MOST_PAIRS
from interp.interventions.alignment import Aligned
from interp.interventions.grid import Grid
from interp.jobs.chunks import chunked
from interp.jobs.job import Job
from interp.results.files import Tables

TRIAL_CELLS = 400


def patching_chunks(items: Sequence[Aligned], cells: Callable[[Aligned], int]) -> list[list[Aligned]]:
    """Large enough to fill batches, and small enough to hold every run and to lose little in a crash."""
    return chunked(items, (lambda item: 1, MOST_PAIRS), (lambda item: item.size, 1024), (cells, 4096))


def run_grid(job: Job, grid: Grid, items: Sequence[Aligned], stage: str = "table") -> Tables:
    network = job.runner.network
    chunks = _chunks(grid, network, items)
    trial = grid.with_stride(sum(grid.size(network, item) for item in chunks[0]) // TRIAL_CELLS)
    share = sum(grid.size(network, item) for item in items) / job.cells
    return job.map(stage, grid, chunks, (trial, share / trial.stride), grid.thinned(network, items[0]))


def _chunks(grid: Grid, network: Network, items: Sequence[Aligned]) -> list[list[Aligned]]:
    if grid.method == "exact":
        return patching_chunks(items, lambda item: grid.size(network, item))
    return chunked(items, (lambda item: item.size, 1024), (lambda item: grid.size(network, item), 2_000_000))
