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
import pandas as pd

from interp.engine.batching import a_few_at_a_time
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.jobs.chunks import Task
from interp.jobs.job import Job, Stage
from interp.jobs.users_code import digests_of_functions
from interp.jobs.workers import do_chunk
from interp.results.files import ARRAYS, Tables, joined
from interp.results.meta import digest
from interp.results.text import counted
from interp.results.upgrade import was_computed_by_older

FEW_ITEMS = 3
# Of the largest value in a table. A difference under this is rounding, with no need to measure how much that is.
SURELY_ROUNDING = 5e-6
JITTERS = 3
# What rounding alone can change out of all proportion, and labels, which may be written better by now.
UNCHECKED = (
    "noise_floor",
    "answer_rank",
    "prediction",
    "next_tokens",
    "token",
    "word",
    "query_token",
    "key_token",
    "anchors",
)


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
        "edit_functions": digests_of_functions([edit.described for edit in runner.network.standing], runner),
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


def a_few(items: Sequence[Any], records: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """Some items from end to end, and the first of each kind of text that rendering may treat in its own way."""
    chosen = np.linspace(0, len(items) - 1, FEW_ITEMS).astype(int).tolist()
    kinds: dict[tuple[bool, ...], int] = {}
    for index, item in enumerate(items):
        record = records[item.id]
        texts = [str(record.get(name, "")) for name in ("clean", "corrupt", "answer", "foil", "context")]
        kind = (
            any(text[-1:] == " " for text in texts),
            any(text != text.rstrip() and text[-1] != " " for text in texts),
            all(text.isascii() for text in texts),
            texts[0].startswith("<"),
            bool(record.get("system_message")),
        )
        kinds.setdefault(kind, index)
    return [items[index] for index in sorted({*chosen, *kinds.values()})]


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
            items = a_few(items, {item.id: item.record() for item in self.job.inputs})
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


def require_same(
    runner: Runner, measure: Callable[[], Tables], stored: Tables, folder: object, in_full: bool = False
) -> None:
    """Each row that `measure` gives must be among those `stored`, with the same numbers but for rounding.

    With `in_full`, it must also give all the stored rows.
    """
    fresh = measure()
    in_half = runner.network.is_coarse
    jittered: list[Tables] = []
    for name, table in fresh.items():
        if name in (*UNCHECKED, ARRAYS) or (table.empty and not in_full):
            continue
        if name not in stored:
            raise InputError(
                f'{folder} is damaged: its table "{name}" is missing. Choose another folder, or delete it.'
            )
        if in_full and len(table) < len(stored[name]) and not in_half:
            raise _different(folder, f"gives {len(table):,} rows where it holds {len(stored[name]):,}")
        if table.empty:
            continue
        new, old, missing = _side_by_side(table, stored[name])
        # In half precision, rounding can turn a drawn text into another.
        if missing and not (in_half and len(new)):
            raise _different(folder, f"gives {counted(missing, 'row')} that it does not hold")
        allowed = SURELY_ROUNDING * np.abs(np.nan_to_num(old)).max(initial=0)
        if _distances(new, old).max(initial=0) > allowed:
            for seed in range(len(jittered), JITTERS):
                with runner.jittered(seed):
                    jittered.append(measure())
            moved = max(
                np.nan_to_num(_distances(*_side_by_side(table, other[name])[:2]), posinf=0).max(initial=0)
                for other in jittered
            )
            allowed += moved * (4 if in_half else 10)
        if (distances := _distances(new, old)).max(initial=0) > allowed:
            worst = np.unravel_index(distances.argmax(), distances.shape)
            raise _different(folder, f"gives {new[worst]:.6g} where it holds {old[worst]:.6g}")


def _different(folder: object, finding: str) -> InputError:
    return InputError(
        f"{folder} holds a different job: measuring its items again {finding}. A function of yours or what it reads, "
        "a hook, the weights or the release of interp has changed. Choose another folder, or delete it."
    )


def _distances(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(new) & np.isnan(old), 0, np.nan_to_num(np.abs(new - old), nan=np.inf, posinf=np.inf))


def _side_by_side(fresh: pd.DataFrame, stored: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, int]:
    """The numbers of the fresh rows that are stored, those stored for them, and how many rows are not.

    Rows with an id are matched by all that is not a number in them, and others by their order.
    """
    names = [name for name in fresh if name in stored and name not in UNCHECKED]
    if "id" not in fresh:
        count = min(len(fresh), len(stored))
        labels = [name for name in names if name != "vector" and not pd.api.types.is_numeric_dtype(fresh[name])]
        left, right = (table[labels][:count].astype(str).fillna("").to_numpy() for table in (fresh, stored))
        missing = len(fresh) - int((left == right).all(axis=1).sum())
        values = [name for name in names if name not in labels]
        return _numbers(fresh[values][:count]), _numbers(stored[values][:count]), missing
    values = [name for name in names if pd.api.types.is_float_dtype(fresh[name])]
    if "scale" in values:
        values.remove("scale")
    keys = [name for name in names if name not in values]
    stored = stored[stored["id"].isin(fresh["id"].unique())]
    left, right = (table[keys].astype(str).fillna("").assign(row_=range(len(table))) for table in (fresh, stored))
    # Rows that are alike in all of that, as a user's probe may give, go by their order.
    left["nth_"], right["nth_"] = (table.groupby(keys).cumcount() for table in (left, right))
    rows = left.merge(right, on=[*keys, "nth_"])
    return (
        _numbers(fresh[values].take(rows["row__x"])),
        _numbers(stored[values].take(rows["row__y"])),
        len(fresh) - len(rows),
    )


def _numbers(table: pd.DataFrame) -> np.ndarray:
    if "vector" in table:
        return np.frombuffer(b"".join(table["vector"]), "<f4").astype(float)
    return table.to_numpy(float, na_value=np.nan).ravel()
