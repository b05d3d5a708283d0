"""Two batches side by side on a CPU, each in a lane with half of the threads.

Threads that share one multiply wait for each other at its end, and all wait for Python before the next.
Lanes do neither.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

import torch

Thing = TypeVar("Thing")
Done = TypeVar("Done")
_ABANDONED: ContextVar[Event | None] = ContextVar("abandoned", default=None)


def lanes_on(device: torch.device) -> int:
    """Work that is in a lane already is not split again."""
    return 2 if device.type == "cpu" and torch.get_num_threads() % 2 == 0 and _ABANDONED.get() is None else 1


def side_by_side(work: Callable[[Thing], Done], things: Sequence[Thing], lanes: int) -> list[Done]:
    """`work` on each thing, with the answers in order. In lanes, no gradients are recorded."""
    if lanes == 1 or len(things) < 2:
        return list(map(work, things))
    threads, abandoned = torch.get_num_threads(), Event()
    pool = ThreadPoolExecutor(lanes, "interp-lane", _open, (threads // lanes, abandoned))
    try:
        return list(pool.map(work, things))
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
        # A lane's number would otherwise be the default of every new thread.
        torch.set_num_threads(threads)


def stop_if_abandoned() -> None:
    """Ctrl-C and errors reach only the thread that waits for the lanes, so these must ask."""
    if (abandoned := _ABANDONED.get()) and abandoned.is_set():
        raise CancelledError


def _open(threads: int, abandoned: Event) -> None:
    # A thread takes torch's default when it first asks, which would undo the next line.
    torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    _ABANDONED.set(abandoned)
