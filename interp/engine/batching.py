"""How many rows a batch may hold, and cutting work into batches of even size."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from interp.backend.devices import free_memory
from interp.backend.network import Network
from interp.errors import InputError, NotFinite

# On a CPU, larger batches fall out of the caches and run no faster.
MOST_CPU_ROWS = 768
MOST_GPU_ROWS = 16_384
# With fewer rows, a lane would spend its time reading the weights.
FEWEST_LANE_ROWS = 24
# Work that fits one batch is halved only if neither half is more than this share of it.
MOST_LANE_SHARE = 0.6
# The passes of so many pairs are held at once.
MOST_PAIRS = 16

Thing = TypeVar("Thing")


def rows_that_fit(network: Network) -> int:
    """How many tokens a batch may hold, in a quarter of the free memory."""
    on_cpu = network.device.type == "cpu"
    widest = max((math.prod(shape) for layer in network.layers for shape in layer.shapes.values()), default=0)
    row = 4 * (3 * widest + 16 * network.d_model + (0 if on_cpu else 3 * network.d_vocab))
    return min(max(free_memory(network.device) // 4 // row, 16), MOST_CPU_ROWS if on_cpu else MOST_GPU_ROWS)


def keep_freed_memory() -> None:
    """Let a batch reuse the last one's memory, where a CPU would spend a tenth of a sweep on faulting it in again.

    glibc keeps free memory up to twice the largest block under 32 MiB that it has freed: see mallopt(3).
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def batches(
    things: Sequence[Thing] | np.ndarray,
    sizes: Sequence[int] | np.ndarray,
    most: int,
    lanes: int = 1,
    shared: Sequence[int] = (),
) -> list[Any]:
    """Consecutive runs of `things`, as even as can be, of at most `most` rows unless one thing has more.

    `shared[i]` of a thing's `sizes[i]` rows cost nothing in a batch that holds the thing before it.
    """
    free = np.array(shared) if shared else np.zeros(len(sizes), dtype=int)
    ends = [0, *np.cumsum(np.asarray(sizes, dtype=int) - free).tolist()]

    def cut(limit: int) -> list[Any]:
        found, start = [], 0
        while start < len(things):
            stop = max(bisect_right(ends, ends[start] - free[start] + limit) - 1, start + 1)
            found.append(things[start:stop])
            start = stop
        return found

    fewest = len(cut(most))
    wanted = fewest + -fewest % lanes
    limit = bisect_left(range(most), True, key=lambda limit: len(cut(limit)) <= wanted)
    if fewest == 1 and not FEWEST_LANE_ROWS <= max(limit, np.max(sizes)) <= MOST_LANE_SHARE * ends[-1]:
        return [things]
    return cut(limit)


def dealt(things: Sequence[Thing], costs: Iterable[int], lanes: int) -> list[list[Thing]]:
    """A share for each lane, about equal in cost, each in the order of `things`."""
    shares: list[list[Thing]] = [[] for _ in range(lanes)]
    loads = [0] * lanes
    for thing, cost in zip(things, costs, strict=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(thing)
        loads[lightest] += cost
    return shares


def a_few_at_a_time(pairs: Sequence[Thing]) -> list[Sequence[Thing]]:
    return [pairs[start : start + MOST_PAIRS] for start in range(0, len(pairs), MOST_PAIRS)]


def texts_that_fit(rows: int, length: int = 1) -> int:
    """A backward pass keeps every layer's activations, so with gradients a batch has a quarter of the `rows`."""
    return max(rows // (4 if torch.is_grad_enabled() else 1) // length, 1)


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
