"""Each contender in a process of its own, so that it has its own peak memory, and run in turn."""

import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module

import numpy as np

# Set-up returns the work. Called with True, the work does only a little, to warm up.
Work = Callable[[bool], np.ndarray]
Setup = Callable[[], Work]
_work: list[Work] = []


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float
    values: np.ndarray


def peak_gigabytes() -> float:
    # macOS counts bytes, and Linux kilobytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def set_up(module: str, function: str, *arguments: object) -> Work:
    """Imported by name, so that a process holds only its own contender's libraries."""
    return getattr(import_module(f"benchmarks.{module}"), function)(*arguments)


def _set_up(setup: Setup) -> None:
    warnings.simplefilter("ignore")
    _work.append(setup())


def _run(little: bool) -> Measured:
    start = time.perf_counter()
    values = np.asarray(_work[0](little))
    seconds = time.perf_counter() - start
    return Measured(seconds, peak_gigabytes(), values)


class Contender:
    def __init__(self, setup: Setup) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ready: Future[None] = self._process.submit(_set_up, setup)

    def run(self, little: bool = False) -> Measured:
        self.ready.result()
        return self._process.submit(_run, little).result()

    def close(self) -> None:
        self._process.shutdown()
