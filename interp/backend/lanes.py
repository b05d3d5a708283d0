"""Two batches side by side on a CPU, each in a lane with half of the threads.

Threads that share one multiply wait for each other at its end, and then all wait for Python to start the next. With two
lanes, one multiplies while the other is in Python.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from threading import Event
from typing import TypeVar

import torch

Item = TypeVar("Item")
Done = TypeVar("Done")
_ABANDONED: ContextVar[Event | None] = ContextVar("abandoned", default=None)


def lanes_on(device: torch.device) -> int:
    """Return how many lanes to use. Work that is in a lane already is not split again."""
    return 2 if device.type == "cpu" and torch.get_num_threads() % 2 == 0 and _ABANDONED.get() is None else 1


def side_by_side(work: Callable[[Item], Done], items: Sequence[Item], lanes: int) -> list[Done]:
    """Do `work` on each item, and return the answers in order. In lanes, no gradients are recorded."""
    if lanes == 1 or len(items) < 2:
        return list(map(work, items))
    threads, abandoned = torch.get_num_threads(), Event()
    pool = ThreadPoolExecutor(lanes, "interp-lane", _open, (threads // lanes, abandoned, copy_context()))
    try:
        return list(pool.map(work, items))
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
        # A lane's number of threads would otherwise be the default of every new thread.
        torch.set_num_threads(threads)


def stop_if_abandoned() -> None:
    """Ctrl-C and errors reach only the thread that waits for the lanes, so a lane must ask whether to stop."""
    abandoned = _ABANDONED.get()
    if abandoned and abandoned.is_set():
        raise CancelledError


def _open(threads: int, abandoned: Event, callers: Context) -> None:
    # What is in force for the caller, such as the rules of relevance, is so in its lanes too.
    for variable, value in callers.items():
        variable.set(value)
    # A thread takes torch's default when it first asks, which would undo the next line.
    torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    _ABANDONED.set(abandoned)
