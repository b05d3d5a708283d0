"""Running a job: its stages in turn, a chunk at a time, here or on workers, and resuming it from a folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from interp.errors import InputError
from interp.jobs import recheck
from interp.jobs.folder import begin, claimed, finished_in
from interp.jobs.job import Job, Stage, Task
from interp.jobs.merging import run_merging
from interp.jobs.progress import Report, reporting
from interp.jobs.recheck import Extent, Rechecker
from interp.jobs.rounds import run_rounds
from interp.jobs.workers import Workers, do_chunk
from interp.results import files, folders, meta, upgrade
from interp.results.base import Result
from interp.results.files import Chunked, Saved, Tables

MOST_CELLS = 50_000_000
# Entries of meta that only tell people what was run. A finished result gets those of the call that opens it.
FOR_PEOPLE = ("columns", "shown")


# Tensors made in inference mode take no gradient, in this job or in a later one that finds them in the cache.
@torch.inference_mode(False)
def run_job(
    job: Job,
    name: str,
    arguments: Mapping[str, Any],
    result_class: type[Result],
    *,
    out: Path | None,
    workers: int,
    address: str | None,
    progress: bool | Report,
) -> Result:
    """Do the job of the method `name`, or as much of it as the folder `out` does not hold yet."""
    items = checked_items(job)
    asked = _meta_of(job, name, arguments, items, is_saved=out is not None)
    result_class = result_class.class_for(asked)
    with job.runner.working(), ExitStack() as stack:
        execution = Execution(job, name, progress)
        if workers > 1 or address:
            execution.workers = stack.enter_context(Workers(job.runner, workers, address))
        if out is None:
            return result_class(execution.run() | {"items": items}, asked, job.arrays)

        stack.enter_context(claimed(out))
        if (out / "meta.json").exists():
            # What is compared with the folder must be computed anew.
            job.runner.cache.clear()
        if finished := finished_in(out, asked):
            _require_same_numbers(execution, finished, Rechecker(job, out, recheck.extent_for(finished.meta, asked)))
            kept = upgrade.as_asked(finished.meta, asked) | {key: asked[key] for key in FOR_PEOPLE if key in asked}
            return result_class(finished.tables | {"items": items}, kept, finished.arrays or job.arrays)

        saved = begin(out, asked, items, ["table", *job.other_tables])
        execution.rechecker = Rechecker(job, out, recheck.extent_for(saved, asked))
        result = result_class(execution.run() | {"items": items}, asked, job.arrays)
        folders.write(result, out, saved)
        if result.arrays:
            result.arrays = Saved(out / files.ARRAYS_FILE)
        return result


def checked_items(job: Job) -> pd.DataFrame:
    """Make the result's table of items. A job that is too large, or that has one id twice, is refused."""
    if job.cells > MOST_CELLS:
        raise InputError(
            f"{job.cells:,} cells are more than the limit of {MOST_CELLS:,}. Use fewer items, layers or positions."
        )
    items = meta.item_table(job.inputs)
    repeated = items["id"][items["id"].duplicated()]
    if len(repeated):
        raise InputError(f'The id "{repeated.iloc[0]}" is given to more than one item.')
    return items


def _meta_of(job: Job, name: str, arguments: Mapping[str, Any], items: pd.DataFrame, is_saved: bool) -> dict[str, Any]:
    facts = dict(job.facts)
    if is_saved:
        facts["weights_checksum"] = job.runner.checksum()
    facts["setting"] = recheck.setting_of(job.runner, arguments)
    facts["columns"] = meta.use_of_columns(job.inputs)
    if job.marked_item:
        facts["shown"] = job.marked_item
    return meta.new_meta(name, job.runner.identity() | facts, arguments, items)


def _require_same_numbers(execution: "Execution", finished: Result, rechecker: Rechecker) -> None:
    """Refuse a finished result unless this job gives its numbers."""
    stored = finished.tables | {"table": finished.table.drop(columns=finished.meta.get("unmeasured", []))}
    for stage in execution.job.stages_to_recheck(finished):
        rechecker.check_finished(stage, stored)
    if rechecker.extent is Extent.EVERYTHING:
        # That check is short, and skips stages such as a circuit's ranking. So the whole job is done again.
        rechecker.check_all(lambda: {name: rows for name, rows in execution.run().items() if name in stored}, stored)


class StagePart(NamedTuple):
    """What is done and saved at once: a chunk, or some of its cells. It counts as `share` items of progress."""

    file_name: str
    items: Sequence[Any]
    task: Task
    check: Task
    share: Fraction


@dataclass
class Execution:
    """A job while it runs. With a `rechecker`, its parts are saved in that one's folder and resumed from there."""

    job: Job
    name: str
    progress: bool | Report
    workers: Workers | None = None
    rechecker: Rechecker | None = None

    def run(self) -> Tables:
        """Run each stage that the job yields, hand it that stage's tables, and give what it returns in the end."""
        stages = self.job.stages()
        tables: Any = None
        while True:
            try:
                stage = stages.send(tables)
            except StopIteration as end:
                return end.value
            tables = self._run_stage(stage)

    def _run_stage(self, stage: Stage) -> Tables:
        if stage.rounds:
            with reporting(self.progress, f"{self.name}: {stage.name}") as report:
                return run_rounds(stage, self.job.runner, self.rechecker, report)
        if stage.merge:
            with reporting(self.progress, self.name) as report:
                return run_merging(stage, self._do, self.rechecker, report)
        parts = list(_parts_of(stage))
        folder = self.rechecker.folder if self.rechecker else None
        done = _saved_parts(parts, self.rechecker) if self.rechecker else {}
        to_do = {number: (part.task, part.items) for number, part in enumerate(parts) if number not in done}
        items_done = sum((parts[number].share for number in done), Fraction())
        total = sum(map(len, stage.chunks))
        with reporting(self.progress, self.name if stage.name == "table" else f"{self.name}: {stage.name}") as report:
            report(_as_number(items_done), total)
            for number, tables in self._do(to_do):
                if folder:
                    files.write_part(folder / parts[number].file_name, tables)
                    # Arrays may not fit in memory, so they are read from the folder when they are needed.
                    tables.pop(files.ARRAYS, None)
                done[number] = tables
                items_done += parts[number].share
                report(_as_number(items_done), total)

        in_order = [done.pop(number) for number in range(len(parts))]
        on_disk = files.arrays_in([folder / part.file_name for part in parts]) if folder else None
        if on_disk is not None:
            self.job.arrays = on_disk
        elif in_memory := [tables.pop(files.ARRAYS) for tables in in_order if files.ARRAYS in tables]:
            self.job.arrays = Chunked(in_memory.copy)
        return files.joined(in_order, [item.id for item in self.job.inputs])

    def _do(self, to_do: Mapping[int, tuple[Task, Sequence[Any]]]) -> Iterator[tuple[int, Tables]]:
        if self.workers and to_do:
            return self.workers.map(to_do)
        return ((number, do_chunk(task, self.job.runner, items)) for number, (task, items) in to_do.items())


def _parts_of(stage: Stage) -> Iterator[StagePart]:
    for number, chunk in enumerate(stage.chunks):
        tasks = stage.split(chunk) if stage.split else ()
        if len(tasks) < 2:
            name = files.part_name(stage.name, number)
            yield StagePart(name, chunk, stage.task, stage.check or stage.task, Fraction(len(chunk)))
            continue
        for index, (task, check) in enumerate(tasks):
            yield StagePart(
                files.part_name(stage.name, number, index), chunk, task, check, Fraction(len(chunk), len(tasks))
            )


def _saved_parts(parts: Sequence[StagePart], rechecker: Rechecker) -> dict[int, Tables]:
    """Read the parts that the folder holds, by their numbers, and measure some of their rows again."""
    paths = {number: rechecker.folder / part.file_name for number, part in enumerate(parts)}
    numbers = [number for number, path in paths.items() if path.exists()]
    saved = dict(zip(numbers, files.read_parts([paths[number] for number in numbers]), strict=True))
    if rechecker.extent is Extent.EVERYTHING:
        for number in numbers:
            rechecker.check_whole_part(parts[number].task, parts[number].items, saved[number])
        return saved

    whole = [number for number in numbers if parts[number].share == len(parts[number].items)]
    if whole:
        chunks = [parts[number].items for number in whole]
        rechecker.check_parts(parts[whole[0]].check, chunks, [saved[number] for number in whole])
    last_part_by_chunk = {id(parts[number].items): number for number in numbers if number not in whole}
    last_of_each_split_chunk = list(last_part_by_chunk.values())
    if rechecker.extent is Extent.A_FEW_ITEMS:
        last_of_each_split_chunk = last_of_each_split_chunk[:1]
    for number in last_of_each_split_chunk:
        rechecker.check_parts(parts[number].check, [parts[number].items], [saved[number]])
    return saved


def _as_number(items: Fraction) -> float:
    return items.numerator if items.denominator == 1 else float(items)
