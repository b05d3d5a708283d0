"""Before a folder's rows are trusted, a few of them are measured again.

Digests of functions, hooks, templates and weights will always miss something. The numbers themselves cannot.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from interp.engine.batching import a_few_at_a_time
from interp.engine.runner import Runner
from interp.jobs.job import Job, Stage, Task
from interp.jobs.same_numbers import require_same
from interp.jobs.users_code import digests_of_functions
from interp.jobs.workers import do_chunk
from interp.results.files import Tables, joined
from interp.results.meta import digest
from interp.results.upgrade import was_computed_by_older

FEW_ITEMS = 3


class Extent(Enum):
    """How much is measured again: a few rows of a few items, a few rows of each item, or every row."""

    A_FEW_ITEMS = auto()
    EACH_ITEM = auto()
    EVERYTHING = auto()


def setting_of(runner: Runner, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Record what can change without changing the numbers. A difference here is a reason to measure, not to refuse."""
    return {
        "template": digest(runner.tokenizer.template.source),
        "hooks": runner.network.is_hooked or bool(arguments.get("source_hooks")),
        "edit_functions": digests_of_functions([edit.arguments for edit in runner.network.standing], runner),
        "functions": digests_of_functions(arguments, runner),
    }


def extent_for(saved: dict[str, Any], asked: dict[str, Any]) -> Extent:
    """Choose how much to measure again, from the meta of a folder and that of the call."""
    old, new = saved.get("setting", {}), asked["setting"]
    # A function that is given to the probe may treat each item, and each cell, in its own way.
    if None in new["functions"].values() or old.get("functions", {}) != new["functions"]:
        return Extent.EVERYTHING
    is_out_of_sight = new["hooks"] or None in new["edit_functions"].values() or "weights_checksum" not in saved
    if is_out_of_sight or old != new or was_computed_by_older(saved):
        return Extent.EACH_ITEM
    return Extent.A_FEW_ITEMS


def _a_few(items: Sequence[Any], records: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """Choose some items from end to end, and the first of each kind of text that may be tokenised in its own way."""
    evenly_spaced = np.linspace(0, len(items) - 1, FEW_ITEMS).astype(int).tolist()
    first_of_kind: dict[tuple[bool, ...], int] = {}
    for index, item in enumerate(items):
        first_of_kind.setdefault(_kind_of_text(records[item.id]), index)
    return [items[index] for index in sorted({*evenly_spaced, *first_of_kind.values()})]


def _kind_of_text(record: Mapping[str, Any]) -> tuple[bool, ...]:
    texts = [str(record.get(name, "")) for name in ("clean", "corrupt", "answer", "foil", "context")]
    ends_in_space = any(text.endswith(" ") for text in texts)
    ends_in_other_whitespace = any(text[-1:].isspace() and not text.endswith(" ") for text in texts)
    is_ascii = all(text.isascii() for text in texts)
    may_start_with_special_token = texts[0].startswith("<")
    has_system_message = bool(record.get("system_message"))
    return ends_in_space, ends_in_other_whitespace, is_ascii, may_start_with_special_token, has_system_message


@dataclass(frozen=True)
class Rechecker:
    """Compares the rows in `folder` with those that `job` gives, and refuses the folder if they differ."""

    job: Job
    folder: Path
    extent: Extent

    def check_finished(self, stage: Stage, stored: Tables) -> None:
        """Check a finished result, whose tables have the rows of the stage's chunks end to end."""
        task = stage.check or stage.task
        if _rows_name_their_items(stage.chunks, stored):
            self._check_items(task, stage.chunks, [stored])
            return
        chunks = stage.chunks if self.extent is Extent.EACH_ITEM else stage.chunks[:1]
        self._compare(partial(self._measure, task, chunks), stored)

    def check_parts(self, task: Task, chunks: Sequence[Sequence[Any]], parts: Sequence[Tables]) -> None:
        """Check the saved tables of these chunks."""
        if _rows_name_their_items(chunks, parts[0]):
            self._check_items(task, chunks, parts)
            return
        count = len(chunks) if self.extent is Extent.EACH_ITEM else 1
        for chunk, part in zip(chunks[:count], parts, strict=False):
            self._compare(partial(self._measure, task, [chunk]), part)

    def check_whole_part(self, task: Task, chunk: Sequence[Any], stored: Tables) -> None:
        self.check_all(partial(self._measure, task, [chunk]), stored)

    def check_all(self, measure: Callable[[], Tables], stored: Tables) -> None:
        require_same(self.job.runner, measure, stored, self.folder, in_full=True)

    def _check_items(self, task: Task, chunks: Sequence[Sequence[Any]], parts: Sequence[Tables]) -> None:
        items = [item for chunk in chunks for item in chunk]
        if self.extent is not Extent.EACH_ITEM:
            items = _a_few(items, {item.id: item.record() for item in self.job.inputs})
        ids = {item.id for item in items}
        rows_of_items = (
            {name: table[table["id"].isin(ids)] for name, table in part.items() if "id" in table} for part in parts
        )
        self._compare(partial(self._measure, task, a_few_at_a_time(items)), joined(rows_of_items, ()))

    def _measure(self, task: Task, chunks: Sequence[Sequence[Any]]) -> Tables:
        return joined((do_chunk(task, self.job.runner, chunk) for chunk in chunks), ())

    def _compare(self, measure: Callable[[], Tables], stored: Tables) -> None:
        require_same(self.job.runner, measure, stored, self.folder)


def _rows_name_their_items(chunks: Sequence[Sequence[Any]], tables: Tables) -> bool:
    """Rows without an item's id, such as those of a fold, are known only by their place in a chunk."""
    return hasattr(chunks[0][0], "id") and any("id" in table for table in tables.values())
