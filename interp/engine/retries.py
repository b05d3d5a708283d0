"""Work on some items that is done again on fewer: to fit the memory, or to find the item that is at fault."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import torch

from interp.errors import InputError, NotFinite

Item = TypeVar("Item")
Done = TypeVar("Done")


class Shrinking(Protocol):
    def shrink(self) -> bool: ...


def in_parts(work: Callable[[Sequence[Item]], Done], runner: Shrinking, items: Sequence[Item]) -> Iterator[Done]:
    """What `work` gives for all the items at once, or else for consecutive parts of them."""
    try:
        done = work(items)
    except NotFinite as error:
        if len(items) == 1:
            raise InputError(f"{getattr(items[0], 'where', 'In one of the texts')}: {error}") from None
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error) or not (runner.shrink() or len(items) > 1):
            raise
    else:
        yield done
        return
    # Outside the handlers, so that the failed attempt's tensors are freed.
    half = len(items) // 2
    for part in filter(None, (items[:half], items[half:])):
        yield from in_parts(work, runner, part)


def out_of_memory(error: Exception) -> bool:
    # On the CPU and on MPS, torch raises a plain RuntimeError.
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)
