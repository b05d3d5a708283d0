"""Cutting items into chunks. A chunk is the items that are done, and saved, at once."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from interp.results.files import Tables

if TYPE_CHECKING:
    from interp.engine.runner import Runner

Item = TypeVar("Item")
# Gives the tables of one chunk.
Task = Callable[["Runner", Sequence[Any]], Tables]


def chunked(items: Sequence[Item], *limits: tuple[Callable[[Item], int], int]) -> list[list[Item]]:
    """Cut the items into consecutive chunks that keep within every limit.

    A limit is a function that gives an item's size, and the most that a chunk's sizes may add up to. So
    `(lambda item: 1, 16)` allows 16 items. An item that is over a limit by itself gets a chunk of its own.

    The cut depends on nothing but the job, so that it is the same on resuming and on any machine.
    """
    chunks: list[list[Item]] = []
    room: list[int] = []
    for item in items:
        sizes = [size_of(item) for size_of, _ in limits]
        if not chunks or any(size > left for size, left in zip(sizes, room, strict=True)):
            chunks.append([])
            room = [most for _, most in limits]
        chunks[-1].append(item)
        room = [left - size for size, left in zip(sizes, room, strict=True)]
    return chunks
