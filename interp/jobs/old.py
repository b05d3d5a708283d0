"""The runner of the probes that are not yet a `Method`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, TypeVar

import torch

from interp.engine.batching import a_few_at_a_time
from interp.engine.runner import Runner
from interp.errors import InputError, require_count
from interp.jobs import recheck
from interp.jobs.chunks import Task
from interp.jobs.estimate import DRY_RUN, _Estimated, _scaled_up
from interp.jobs.folder import begin, claimed, finished_in
from interp.jobs.progress import Report, reporting
from interp.jobs.recheck import Extent
from interp.jobs.workers import Workers, do_chunk
from interp.results import base, files, meta, saving, upgrade
from interp.results.arrays import Arrays, Chunked, Saved
from interp.results.files import Tables

MOST_CELLS = 50_000_000
MOST_WORKERS = 4096
Kind = TypeVar("Kind", bound=base.Result)


class JobOptions(TypedDict, total=False):
    """What every probe takes. None of them changes the result."""

    out: str | PathLike[str] | None
    workers: int
    address: str | None
    progress: bool | Report


class Piece(NamedTuple):
    name: str
    items: Sequence[Any]
    task: Task
    check: Task
    share: Fraction


def _number(done: Fraction) -> float:
    return done.numerator if done.denominator == 1 else float(done)


@dataclass
class Job:
    probe: str
    runner: Runner
    records: Mapping[str, Mapping[str, Any]]
    cells: int
    folder: Path | None = None
    workers: Workers | None = None
    progress: bool | Report = True
    # In a dry run, which has no folder: whether the real one has.
    would_save: bool = False
    # The tables of a job that was finished before. Its work is then only to check them, from its last stage.
    finished: Tables | None = None
    # How much of what the folder holds is measured again before it is trusted.
    extent: Extent = Extent.A_FEW_ITEMS
    # The result's arrays: those that its chunks give, or that the work puts here.
    arrays: Arrays | None = None

    def map(
        self,
        stage: str,
        task: Task,
        chunks: Sequence[Sequence[Any]],
        trial: tuple[Task, float] | None = None,
        check: Task | None = None,
        cut: Callable[[Sequence[Any]], Sequence[tuple[Task, Task]]] | None = None,
    ) -> Tables:
        """The tables of every chunk. Those of the stage "table" are what a partial result shows.

        Args:
            trial: for a dry run, a task that does a share of each item's work, and that share.
            check: a task that gives a few of each item's rows, to compare with those that are stored.
            cut: for a chunk with many cells, the tasks that do them a piece at a time, each with its check.
        """
        total, check = sum(map(len, chunks)), check or task
        if DRY_RUN.get():
            chunk = chunks[len(chunks) // 2]
            thinner, share = trial or (task, 1.0)
            self.runner.cache.clear()
            room = self.runner.cache.budget * (len(chunks) > 1)
            work = partial(do_chunk, thinner, self.runner, chunk)
            raise _Estimated(_scaled_up(work, len(chunk) / total, share, self.cells, room, self.would_save))
        if self.finished is not None:
            self._recheck(check, chunks, [self.finished])
            return self.finished
        pieces = [
            piece
            for number, chunk in enumerate(chunks)
            for piece in self._pieces(stage, number, chunk, (task, check), cut)
        ]
        parts = self._stored(pieces)
        todo = {number: (piece.task, piece.items) for number, piece in enumerate(pieces) if number not in parts}
        alone = ((number, do_chunk(own, self.runner, items)) for number, (own, items) in todo.items())
        done = sum((pieces[number].share for number in parts), Fraction())
        with reporting(self.progress, self.probe if stage == "table" else f"{self.probe}: {stage}") as report:
            report(_number(done), total)
            for number, tables in self.workers.map(todo) if self.workers and todo else alone:
                if self.folder:
                    files.write_part(self.folder / pieces[number].name, tables)
                    tables.pop(files.ARRAYS, None)
                parts[number] = tables
                report(_number(done := done + pieces[number].share), total)
        if self.folder and (stored := files.arrays_in([self.folder / piece.name for piece in pieces])) is not None:
            self.arrays = stored
        elif held := [parts[number].pop(files.ARRAYS) for number in sorted(parts) if files.ARRAYS in parts[number]]:
            self.arrays = Chunked(held.copy)
        return files.joined([parts.pop(number) for number in range(len(pieces))], self.records)

    def _pieces(
        self,
        stage: str,
        number: int,
        chunk: Sequence[Any],
        whole: tuple[Task, Task],
        cut: Callable[[Sequence[Any]], Sequence[tuple[Task, Task]]] | None,
    ) -> list[Piece]:
        if cut is None or len(tasks := cut(chunk)) == 1:
            return [Piece(files.part_name(stage, number), chunk, *whole, Fraction(len(chunk)))]
        return [
            Piece(files.part_name(stage, number, index), chunk, *own, Fraction(len(chunk), len(tasks)))
            for index, own in enumerate(tasks)
        ]

    def _stored(self, pieces: Sequence[Piece]) -> dict[int, Tables]:
        """By their numbers, the pieces that the folder holds, once some of their rows have been measured again."""
        if self.folder is None:
            return {}
        numbers = [number for number, piece in enumerate(pieces) if (self.folder / piece.name).exists()]
        parts = dict(zip(numbers, files.read_parts([self.folder / pieces[n].name for n in numbers]), strict=True))
        if self.extent is Extent.EVERYTHING:
            for number in numbers:
                measure = partial(do_chunk, pieces[number].task, self.runner, pieces[number].items)
                recheck.require_same(self.runner, measure, parts[number], self.folder, in_full=True)
            return parts
        whole = [number for number in numbers if pieces[number].share == len(pieces[number].items)]
        if whole:
            self._recheck(pieces[whole[0]].check, [pieces[n].items for n in whole], [parts[n] for n in whole])
        # One piece of each chunk that was cut.
        cut = list({id(pieces[number].items): number for number in numbers if number not in whole}.values())
        for number in cut[:1] if self.extent is Extent.A_FEW_ITEMS else cut:
            self._recheck(pieces[number].check, [pieces[number].items], [parts[number]])
        return parts

    def require_same(self, measure: Callable[[], Tables], stored: Tables) -> None:
        recheck.require_same(self.runner, measure, stored, self.folder)

    def _recheck(self, task: Task, chunks: Sequence[Sequence[Any]], parts: Sequence[Tables]) -> None:
        if not hasattr(chunks[0][0], "id") or not any("id" in table for table in parts[0].values()):
            # These rows do not say whose they are, so they are known only by their place in a chunk.
            self._recheck_by_place(task, chunks if self.extent is Extent.EACH_ITEM else chunks[:1], parts)
            return
        items = [item for chunk in chunks for item in chunk]
        chosen = items if self.extent is Extent.EACH_ITEM else recheck._a_few(items, self.records)
        ids = {item.id for item in chosen}
        own = ({name: t[t["id"].isin(ids)] for name, t in part.items() if "id" in t} for part in parts)
        self.require_same(
            lambda: files.joined((do_chunk(task, self.runner, some) for some in a_few_at_a_time(chosen)), ()),
            files.joined(own, ()),
        )

    def _recheck_by_place(self, task: Task, chunks: Sequence[Sequence[Any]], parts: Sequence[Tables]) -> None:
        if self.finished is not None:
            # A finished table has the chunks' rows end to end.
            self.require_same(lambda: files.joined((do_chunk(task, self.runner, c) for c in chunks), ()), self.finished)
            return
        for chunk, part in zip(chunks, parts, strict=False):
            self.require_same(partial(do_chunk, task, self.runner, chunk), part)


# Tensors made in inference mode take no gradient, in this job or in a later one that finds them in the cache.
@torch.inference_mode(False)
def run_job(
    kind: type[Kind],
    probe: str,
    runner: Runner,
    inputs: Sequence[meta.Recorded],
    arguments: Mapping[str, Any],
    cells: int,
    work: Callable[[Job], Tables],
    options: JobOptions,
    tables: Sequence[str] = (),
    *,
    shown: Mapping[str, Any] | None = None,
    **facts: Any,
) -> Kind:
    """Do `work` on the items `inputs`, or as much of it as the folder `out` does not hold yet.

    `tables` names those that the work gives besides "table". `shown` is what the result needs to say what was run,
    such as the marked first item. It is kept in `meta["shown"]`, and is never a reason to refuse a folder.
    """
    require_count("workers", count := options.get("workers", 1), most=MOST_WORKERS)
    if cells > MOST_CELLS:
        raise InputError(
            f"{cells:,} cells are more than the limit of {MOST_CELLS:,}. Use fewer items, layers or positions."
        )
    items = meta.item_table(inputs)
    if items["id"].duplicated().any():
        raise InputError(f'The id "{items["id"][items["id"].duplicated()].iloc[0]}" is given to more than one item.')
    folder = None if (out := options.get("out")) is None or DRY_RUN.get() else Path(out).expanduser()
    if folder:
        facts["weights_checksum"] = runner.checksum()
    facts["setting"] = recheck.setting_of(runner, arguments)
    for_people = {"columns": meta.use_of_columns(inputs)} | ({} if shown is None else {"shown": shown})
    described = meta.new_meta(probe, runner.identity() | facts | for_people, arguments, items)
    job = Job(
        probe,
        runner,
        {item.id: item.record() for item in inputs},
        cells,
        folder,
        progress=options.get("progress", True),
        would_save=out is not None,
    )
    with runner.working(), ExitStack() as stack:
        if count > 1 or options.get("address"):
            job.workers = stack.enter_context(Workers(runner, count, options.get("address")))
        if folder is None:
            return kind(work(job) | {"items": items}, described, job.arrays)
        stack.enter_context(claimed(folder))
        # What is checked against the folder must be computed now.
        if (folder / "meta.json").exists():
            runner.cache.clear()
        if opened := finished_in(folder, described):
            _require_same_numbers(job, work, opened, described)
            kept = upgrade.as_asked(opened.meta, described) | {name: described[name] for name in for_people}
            return kind(opened.tables | {"items": items}, kept, opened.arrays or job.arrays)
        saved = begin(folder, described, items, ["table", *tables])
        job.extent = recheck.extent_for(saved, described)
        result = kind(work(job) | {"items": items}, described, job.arrays)
        saving.write(result, folder, saved)
        if result.arrays:
            result.arrays = Saved(folder / files.ARRAYS_FILE)
        return result


def _require_same_numbers(job: Job, work: Callable[[Job], Tables], opened: base.Result, asked: dict[str, Any]) -> None:
    """Refuse a finished result unless this job gives its numbers."""
    stored = opened.tables | {"table": opened.table.drop(columns=opened.meta.get("unmeasured", []))}
    job.finished, job.arrays, job.extent = stored, opened.arrays, recheck.extent_for(opened.meta, asked)
    work(job)
    if job.extent is not Extent.EVERYTHING:
        return

    # The check above is short, and skips stages such as a circuit's ranking. So the whole job is done again.
    def measure() -> Tables:
        tables = work(Job(job.probe, job.runner, job.records, job.cells, progress=job.progress))
        return {name: table for name, table in tables.items() if name in stored}

    recheck.require_same(job.runner, measure, stored, job.folder, in_full=True)
