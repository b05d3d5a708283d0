"""The one runner under every probe."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import torch

from interp.engine.runner import Runner
from interp.errors import InputError, require_count
from interp.jobs.checkpoints import claimed
from interp.jobs.chunks import Task, do_chunk
from interp.jobs.estimate import DRY_RUN, stop_after_trial
from interp.jobs.progress import Report, reporting
from interp.jobs.workers import Workers
from interp.results import base, files, meta
from interp.results.files import Tables
from interp.results.opening import open_result

MOST_CELLS = 50_000_000
MOST_WORKERS = 4096
Kind = TypeVar("Kind", bound=base.Result)


class JobOptions(TypedDict, total=False):
    """What every probe takes. None of them changes the result."""

    out: str | PathLike[str] | None
    workers: int
    address: str | None
    progress: bool | Report


@dataclass
class Job:
    probe: str
    runner: Runner
    ids: list[str]
    cells: int
    folder: Path | None = None
    workers: Workers | None = None
    progress: bool | Report = True

    def map(
        self, stage: str, task: Task, chunks: Sequence[Sequence[Any]], trial: tuple[Task, float] | None = None
    ) -> Tables:
        """The tables of every chunk. Those of the stage "table" are what a partial result shows.

        For a dry run, `trial` is a task that does a share of each item's work, and that share.
        """
        total = sum(map(len, chunks))
        if DRY_RUN.get():
            chunk = chunks[len(chunks) // 2]
            thinner, share = trial or (task, 1.0)
            self.runner.clear()
            room = self.runner.cache.budget * (len(chunks) > 1)
            stop_after_trial(lambda: thinner(self.runner, chunk), share * len(chunk) / total, self.cells, room)
        paths = {index: files.part_path(self.folder, stage, index) for index in range(len(chunks)) if self.folder}
        parts = {index: files.read_part(path) for index, path in paths.items() if path.exists()}
        todo = {index: chunk for index, chunk in enumerate(chunks) if index not in parts}
        alone = ((index, do_chunk(task, self.runner, chunk)) for index, chunk in todo.items())
        with reporting(self.progress, self.probe if stage == "table" else f"{self.probe}: {stage}") as report:
            report(done := total - sum(map(len, todo.values())), total)
            for index, tables in self.workers.map(task, todo) if self.workers and todo else alone:
                if paths:
                    files.write_part(paths[index], tables)
                parts[index] = tables
                report(done := done + len(chunks[index]), total)
        return files.joined([parts.pop(index) for index in range(len(chunks))], self.ids)


# Tensors made in inference mode take no gradient, in this job or in a later one that finds them in the cache.
@torch.inference_mode(False)
def run_job(
    kind: type[Kind],
    probe: str,
    runner: Runner,
    records: Sequence[Mapping[str, Any]],
    arguments: Mapping[str, Any],
    cells: int,
    work: Callable[[Job], Tables],
    options: JobOptions,
    **facts: Any,
) -> Kind:
    """Do `work` on the items `records`, or as much of it as the folder `out` does not hold yet."""
    require_count("workers", count := options.get("workers", 1), most=MOST_WORKERS)
    if cells > MOST_CELLS:
        raise InputError(
            f"{cells:,} cells are more than the limit of {MOST_CELLS:,}. Use fewer items, layers or positions."
        )
    items = meta.item_table(records)
    if items["id"].duplicated().any():
        raise InputError(f'The id "{items["id"][items["id"].duplicated()].iloc[0]}" is given to more than one item.')
    described = meta.describe(probe, runner.identity() | facts, arguments, items)
    job = Job(probe, runner, list(items["id"]), cells, progress=options.get("progress", True))
    with ExitStack() as stack:
        if count > 1 or options.get("address"):
            job.workers = stack.enter_context(Workers(runner, count, options.get("address")))
        if (out := options.get("out")) is not None and not DRY_RUN.get():
            job.folder = Path(out)
            if stack.enter_context(claimed(job.folder, described, items)):
                saved = open_result(job.folder)
                return kind(saved._tables, saved.meta)
        result = kind(work(job) | {"items": items}, described)
        if job.folder:
            base.write(result, job.folder)
        return result
