"""Running a stage whose chunks are merged as they finish, so that it holds and saves one set of tables in all.

The folder then has a single part. It is named for the last chunk that is in it, and holds all the chunks before.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from interp.jobs.job import Stage, Task
from interp.jobs.recheck import Rechecker
from interp.results import files
from interp.results.files import Tables

# The work between two saves takes at least so many times as long as a save.
WORK_PER_SAVE = 10
# Given chunks by their numbers, it yields each number with its tables, in any order.
DoChunks = Callable[[Mapping[int, tuple[Task, Sequence[Any]]]], Iterator[tuple[int, Tables]]]


class Merged(NamedTuple):
    """The tables into which the first `n_chunks` have been merged."""

    n_chunks: int
    tables: Tables


def run_merging(stage: Stage, do: DoChunks, rechecker: Rechecker | None, report: Callable[[int, int], Any]) -> Tables:
    """Give the stage's merged tables. With a `rechecker`, they are saved in its folder and resumed from there."""
    assert stage.merge is not None
    part = _SavedPart(rechecker.folder, stage.name) if rechecker else None
    merged = part.read() if part else Merged(0, {})
    if rechecker and merged.n_chunks:
        rechecker.check_parts(stage.check or stage.task, stage.chunks[: merged.n_chunks], [merged.tables])
    items_done, total = sum(map(len, stage.chunks[: merged.n_chunks])), sum(map(len, stage.chunks))
    report(items_done, total)
    to_do = {number: (stage.task, stage.chunks[number]) for number in range(merged.n_chunks, len(stage.chunks))}
    # A worker's chunk waits here for those before it.
    waiting: dict[int, Tables] = {}
    try:
        for number, tables in do(to_do):
            waiting[number] = tables
            while merged.n_chunks in waiting:
                items_done += len(stage.chunks[merged.n_chunks])
                merged = Merged(merged.n_chunks + 1, stage.merge(merged.tables, waiting.pop(merged.n_chunks)))
            if part and part.is_due:
                part.write(merged)
            report(items_done, total)
    finally:
        if part:
            part.write(merged)
    return merged.tables


@dataclass
class _SavedPart:
    folder: Path
    stage: str
    n_chunks: int = 0
    next_save: float = 0

    def _paths(self) -> list[Path]:
        """There are two only if the job was killed between writing a part and removing the one before."""
        return [path for path in files.parts_in(self.folder) if path.name.startswith(f"{self.stage}-")]

    def read(self) -> Merged:
        newest = self._paths()[-1:]
        if not newest:
            return Merged(0, {})
        self.n_chunks = int(newest[0].name.rpartition("-")[2]) + 1
        return Merged(self.n_chunks, files.read_parts(newest)[0])

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_save

    def write(self, merged: Merged) -> None:
        if merged.n_chunks == self.n_chunks:
            return
        start, path = time.monotonic(), self.folder / files.part_name(self.stage, merged.n_chunks - 1)
        if not path.exists():
            files.write_part(path, merged.tables)
        self.n_chunks = merged.n_chunks
        for older in self._paths()[:-1]:
            shutil.rmtree(older)
        self.next_save = time.monotonic() + WORK_PER_SAVE * (time.monotonic() - start)
