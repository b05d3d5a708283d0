"""A dry run: how large a job is, and what a short trial says it will cost."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
import psutil
import torch

from interp.backend.budget import as_size
from interp.backend.streaming import Reader
from interp.jobs.job import Job
from interp.jobs.running import checked_items
from interp.jobs.workers import do_chunk
from interp.results import files
from interp.results.files import Tables

# A row of a table, with the copies that joining and saving it make.
ROW_BYTES = 400
# Saving is timed on a table of up to this size.
TRIAL_BYTES = 1 << 23


@dataclass(frozen=True)
class Estimate:
    cells: int
    seconds: float
    memory_bytes: int
    gpu_memory_bytes: int
    # How much of a streamed model's weights the job will read, counting each time that it reads them.
    read_bytes: int = 0

    def __str__(self) -> str:
        gpu = f", and {self.gpu_memory_bytes / 1e9:.1f} GB on the GPU" if self.gpu_memory_bytes else ""
        reading = (
            f" The time includes reading {as_size(self.read_bytes)} of streamed weights." if self.read_bytes else ""
        )
        return (
            f"{self.cells:,} cells. Expected time: {timedelta(seconds=round(self.seconds))} in one process. "
            f"Expected memory: {self.memory_bytes / 1e9:.1f} GB{gpu}.{reading}"
        )


class _Cost(NamedTuple):
    """What some work takes. The last two are as in a streamed model's `Reader`."""

    seconds: float
    bytes_read: float
    row_bytes: float


def estimate_job(job: Job, is_saved: bool) -> Estimate:
    """Time the job's middle chunk, or a share of its work, and scale that up to the whole job."""
    checked_items(job)
    runner = job.runner
    with torch.inference_mode(False), runner.working():
        stage = job.stage_to_time()
        chunk = stage.chunks[len(stage.chunks) // 2]
        runner.cache.clear()
        return _scaled_up(
            partial(do_chunk, stage.trial or stage.task, runner, chunk),
            share_of_items=len(chunk) / sum(map(len, stage.chunks)),
            share_of_work=stage.trial_share,
            cells=job.cells,
            bytes_to_cache=runner.cache.budget if len(stage.chunks) > 1 else 0,
            is_saved=is_saved,
            reader=runner.network.reader,
            batch_rows=runner.route.rows,
        )


def _scaled_up(
    trial: Callable[[], Tables],
    share_of_items: float,
    share_of_work: float,
    cells: int,
    bytes_to_cache: int,
    is_saved: bool,
    reader: Reader | None = None,
    batch_rows: int = 1,
) -> Estimate:
    """Time a trial that takes a share of the items, and does a share of the work on each."""
    with _watching_memory(with_mapped_files=reader is None) as memory_samples:
        tables, first_cost = _costed(trial, reader)
        # An item's unedited passes are made once, however many cells it has. A second trial finds them in the cache.
        cell_cost = np.minimum(first_cost, _costed(trial, reader)[1]) if share_of_work < 1 else first_cost
    passes, cells_alone = _Cost(*first_cost - cell_cost), _Cost(*cell_cost)
    seconds = float(passes.seconds + cells_alone.seconds / share_of_work) / share_of_items
    # More cells first fill the trial's batches, and only each further batch reads the weights again.
    further_reading = cells_alone.row_bytes * (1 / share_of_work - 1) / batch_rows
    read_bytes = round((passes.bytes_read + cells_alone.bytes_read + further_reading) / share_of_items)
    if is_saved:
        seconds += _saving_seconds(tables, share_of_items * share_of_work)

    memory = max(memory_samples) + cells * ROW_BYTES
    gpu_memory = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    if gpu_memory:
        return Estimate(cells, seconds, memory, gpu_memory + bytes_to_cache, read_bytes)
    return Estimate(cells, seconds, memory + bytes_to_cache, 0, read_bytes)


@contextmanager
def _watching_memory(with_mapped_files: bool) -> Iterator[list[int]]:
    """Give a list to which the size of this process is added every 20 ms."""
    process, stop = psutil.Process(), threading.Event()

    def size() -> int:
        memory = process.memory_info()
        # Only Linux says how much of a process is files, which the system drops when it needs the room.
        return memory.rss if with_mapped_files else memory.rss - getattr(memory, "shared", 0)

    samples = [size()]

    def watch() -> None:
        while not stop.wait(0.02):
            samples.append(size())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()


def _costed(trial: Callable[[], Tables], reader: Reader | None) -> tuple[Tables, np.ndarray]:
    """Give the trial's tables, and the numbers of its `_Cost`."""

    def so_far() -> np.ndarray:
        return np.array([time.perf_counter(), *((reader.bytes_read, reader.row_bytes) if reader else (0, 0))])

    start = so_far()
    return trial(), so_far() - start


def _saving_seconds(tables: Tables, share: float) -> float:
    """Write a figure, and each table as a job does: as a part, again at the end, and as a CSV if it gets one."""
    start = time.perf_counter()
    go.Figure(go.Heatmap()).to_html(include_plotlyjs=True)
    seconds = time.perf_counter() - start
    for name, table in tables.items():
        if table.empty:
            continue
        rows = len(table) / share
        rows_that_fit = TRIAL_BYTES * len(table) / table.memory_usage(deep=True).sum()
        sample = table.take(np.arange(max(min(rows, rows_that_fit), 1), dtype=int) % len(table))
        with TemporaryDirectory() as temporary:
            folder, start = Path(temporary), time.perf_counter()
            files.write_part(folder / "part", {name: sample})
            files.write_part(folder / "whole", {name: sample})
            if name == "table":
                files.write_csv(folder / "table.csv", sample)
                files.digest_of(folder / "table.csv")
            seconds += (time.perf_counter() - start) * rows / len(sample)
    return seconds
