"""A dry run: how large a job is, and what a short trial says it will cost."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import psutil
import torch

from interp.arguments import checked, takes
from interp.errors import ArgumentError, InputError

DRY_RUN: ContextVar[bool] = ContextVar("dry_run", default=False)
# A row of a table, with the copies that joining and saving it make.
ROW_BYTES = 400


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
    """Check the input of `probe(*arguments, **options)` and time a little of its work. Nothing is saved."""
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


def stop_after_trial(trial: Callable[[], object], share: float, cells: int, still_to_cache: int) -> NoReturn:
    """Time `trial`, which is this `share` of the work, and end the probe with the estimate."""
    process, done = psutil.Process(), threading.Event()
    peaks = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            peaks.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        trial()
    finally:
        done.set()
    seconds = (time.perf_counter() - start) / share
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    memory = max(peaks) + cells * ROW_BYTES + (0 if gpu else still_to_cache)
    raise _Estimated(Estimate(cells, seconds, memory, gpu and gpu + still_to_cache))
