"""Running a stage that is done in rounds, such as training, and going on from the last round that was saved.

The folder keeps only that round's part. After 7 rounds of the stage "fit" it is `fit-7-000000`, and after all of them
it has the usual name, `fit-000000`.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from interp.engine.batching import in_parts
from interp.engine.runner import Runner
from interp.jobs.job import Stage
from interp.jobs.recheck import Extent, Rechecker
from interp.jobs.workers import do_chunk
from interp.results import files
from interp.results.files import Tables


def run_rounds(stage: Stage, runner: Runner, rechecker: Rechecker | None, report: Callable[[Any, int], Any]) -> Tables:
    """Give the tables of the stage's last round. With a `rechecker`, each round is saved in its folder."""
    (items,), rounds = stage.chunks, stage.rounds
    assert rounds is not None

    def advance(number: int, tables: Tables) -> Tables:
        # A round cannot be halved. As a chunk of one, it is tried again in smaller batches if memory runs out.
        return next(in_parts(lambda _: rounds.advance(number, tables), runner, [number]))

    def from_the_start(count: int) -> Tables:
        tables = do_chunk(stage.task, runner, items)
        for number in range(count):
            tables = advance(number, tables)
        return tables

    def part_after(count: int, folder: Path) -> Path:
        return folder / files.part_name(stage.name if count == rounds.count else f"{stage.name}-{count}", 0)

    done = 0
    if rechecker:
        # There are two parts only if the job was killed between writing one and removing the one before.
        saved = set(files.parts_in(rechecker.folder))
        done = max((n for n in range(rounds.count + 1) if part_after(n, rechecker.folder) in saved), default=0)
    if not rechecker or not done:
        tables = from_the_start(0)
    else:
        (tables,) = files.read_parts([part_after(done, rechecker.folder)])
        if rechecker.extent is Extent.EVERYTHING:
            rechecker.check_all(partial(from_the_start, done), tables)
        else:
            rechecker.check_parts(stage.check or stage.task, [items], [tables])

    for number in range(done, rounds.count):
        report(len(items) * number / rounds.count, len(items))
        tables = advance(number, tables)
        if rechecker:
            files.write_part(part_after(number + 1, rechecker.folder), tables)
            files.remove_part(part_after(number, rechecker.folder))
    report(len(items), len(items))
    return tables
