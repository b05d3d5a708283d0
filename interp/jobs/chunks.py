"""Cutting items into chunks, and doing one chunk within the memory there is."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from interp.engine.runner import Runner
from interp.results.files import Tables, joined

Item = TypeVar("Item")
Task = Callable[[Runner, Sequence[Any]], Tables]


def chunked(items: Sequence[Item], *limits: tuple[Callable[[Item], int], int]) -> list[list[Item]]:
    """Consecutive chunks, each within every (size of an item, most in all) unless it is a single item.

    The cut depends on nothing but the job, so that it is the same on resuming and on any machine.
    """
    chunks: list[list[Item]] = []
    room = [-1] * len(limits)
    for item in items:
        sizes = [size(item) for size, _ in limits]
        if any(size > left for size, left in zip(sizes, room, strict=True)):
            chunks.append([])
            room = [most for _, most in limits]
        chunks[-1].append(item)
        room = [left - size for size, left in zip(sizes, room, strict=True)]
    return chunks


def _out_of_memory(error: Exception) -> bool:
    # On the CPU and on MPS, torch raises a plain RuntimeError.
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def do_chunk(task: Task, runner: Runner, chunk: Sequence[Any]) -> Tables:
    """On running out of memory, halve the batches and the chunk, and go on."""
    try:
        return task(runner, chunk)
    except (MemoryError, RuntimeError) as error:
        if not _out_of_memory(error) or not (runner.shrink() or len(chunk) > 1):
            raise
    # Outside the handler, so that the failed attempt's tensors are freed.
    half = len(chunk) // 2
    return joined([do_chunk(task, runner, part) for part in (chunk[:half], chunk[half:]) if part], ())
