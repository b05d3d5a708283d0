"""Cutting items into chunks, and doing one chunk within the memory there is."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple, TypeVar

from interp.engine.batching import in_parts
from interp.engine.runner import Runner
from interp.results.files import Tables, joined

Item = TypeVar("Item")
Task = Callable[[Runner, Sequence[Any]], Tables]


class Piece(NamedTuple):
    """What is done and stored at once: a chunk, or some of its cells. It counts as `share` items of progress."""

    name: str
    items: Sequence[Any]
    task: Task
    check: Task
    share: Fraction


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


def do_chunk(task: Task, runner: Runner, chunk: Sequence[Any]) -> Tables:
    return joined(in_parts(partial(task, runner), runner, chunk), ())
