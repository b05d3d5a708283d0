"""A dry run: how large a job is, and what a short trial says it will cost."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import numpy as np
import plotly.graph_objects as go
import psutil
import torch

from interp.arguments import checked, takes
from interp.errors import ArgumentError, InputError
from interp.results import files
from interp.results.files import Tables

DRY_RUN: ContextVar[bool] = ContextVar("dry_run", default=False)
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

    def __str__(self) -> str:
        gpu = f", and {self.gpu_memory_bytes / 2**30:.1f} GB on the GPU" if self.gpu_memory_bytes else ""
        return (
            f"{self.cells:,} cells. Expected time: {timedelta(seconds=round(self.seconds))} in one process. "
            f"Expected memory: {self.memory_bytes / 2**30:.1f} GB{gpu}."
        )


class _Estimated(Exception):
    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate


@checked()
def estimate(probe: Callable[..., object], *arguments: Any, **options: Any) -> Estimate:
    """Check the input of `probe(*arguments, **options)` and time a little of its work. Nothing is saved.

    With `out=`, the time includes that of saving.
    """
    if not takes(probe, *arguments, **options):
        raise ArgumentError(f"{getattr(probe, '__name__', 'The probe')} cannot be called with these arguments.")
    token = DRY_RUN.set(True)
    try:
        probe(*arguments, **options)
    except _Estimated as stop:
        return stop.estimate
    finally:
        DRY_RUN.reset(token)
    raise InputError(f"{getattr(probe, '__name__', 'This')} runs no model, so there is nothing to estimate.")


@contextmanager
def for_real() -> Iterator[None]:
    """Probes that a user's probe calls must run, also while it is being timed."""
    token = DRY_RUN.set(False)
    try:
        yield
    finally:
        DRY_RUN.reset(token)


def stop_after_trial(
    trial: Callable[[], Tables], items: float, thinned: float, cells: int, still_to_cache: int, saves: bool
) -> NoReturn:
    """Time `trial` and end the probe with the estimate.

    The trial takes the share `items` of the items, and does the share `thinned` of the work on each.
    """
    process, done = psutil.Process(), threading.Event()
    peaks = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            peaks.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        tables, first = _timed(trial)
        # The items' own passes are made once however many cells they have. A second trial finds them in the cache.
        again = min(first, _timed(trial)[1]) if thinned < 1 else first
    finally:
        done.set()
    seconds = (first - again + again / thinned) / items + (_saving_seconds(tables, items * thinned) if saves else 0)
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    memory = max(peaks) + cells * ROW_BYTES + (0 if gpu else still_to_cache)
    raise _Estimated(Estimate(cells, seconds, memory, gpu and gpu + still_to_cache))


def _timed(trial: Callable[[], Tables]) -> tuple[Tables, float]:
    start = time.perf_counter()
    return trial(), time.perf_counter() - start


def _saving_seconds(tables: Tables, share: float) -> float:
    """Write a figure, and each table as a job does: as a part, again at the end, and as a CSV if it gets one."""
    start = time.perf_counter()
    go.Figure(go.Heatmap()).to_html(include_plotlyjs=True)
    seconds = time.perf_counter() - start
    for name, table in tables.items():
        if table.empty:
            continue
        rows = len(table) / share
        fitting = TRIAL_BYTES * len(table) / table.memory_usage(deep=True).sum()
        some = table.take(np.arange(max(min(rows, fitting), 1), dtype=int) % len(table))
        with TemporaryDirectory() as temporary:
            folder, start = Path(temporary), time.perf_counter()
            files.write_part(folder / "part", {name: some})
            files.write_part(whole := folder / "whole", {name: some})
            if name == "table":
                files.write_csv(whole / "table.csv", some)
                files.digest_of(whole / "table.csv")
            seconds += (time.perf_counter() - start) * rows / len(some)
    return seconds
