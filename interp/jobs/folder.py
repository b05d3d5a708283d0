"""A job's folder: one writer at a time, and only ever the same job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import InputError
from interp.results import files, folders, upgrade
from interp.results.base import Result
from interp.results.folders import open_result
from interp.results.meta import call_differences

ELSEWHERE = "Choose another folder, or delete it."


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold `folder` while a job runs. If the job is stopped, its error says how to go on."""
    with folders.locked(folder):
        try:
            yield
            files.remove_parts(folder)
        except KeyboardInterrupt as stop:
            stop.add_note(f"Stopped. Finished work is in {folder}; run the same call again to go on.")
            raise
        except OSError as error:
            error.add_note(f"Finished work is safe in {folder}. Remove the cause, and run the same call again.")
            raise


def begin(folder: Path, asked: dict[str, Any], items: pd.DataFrame, tables: Sequence[str]) -> dict[str, Any]:
    """Make the folder ready for an unfinished job that will write `tables`, and give the meta.json that it then has."""
    if not os.path.lexists(folder / "meta.json"):
        folders.require_ours(folder, [*files.names_of(tables), "parts"], None)
        writers = {"items.parquet": partial(items.to_parquet, index=False)}
        folders.replace_all(folder, writers, asked | {"complete": False}, None)
        return files.read_meta(folder)
    saved = files.read_meta(folder)
    if upgrade.was_computed_by_older(saved):
        raise InputError(
            f"{folder} holds an unfinished job of an older release of interp, which this one cannot resume. "
            f"interp.open_result reads the rows that it has. {ELSEWHERE}"
        )
    _require_same_job(folder, saved, asked)
    if "tables" in saved:
        raise InputError(f"{folder} holds a copy of a partial result, which cannot be resumed. {ELSEWHERE}")
    folders.require_ours(folder, files.names_of([*tables, "items"]), saved)
    return saved


def finished_in(folder: Path, asked: dict[str, Any]) -> Result | None:
    """Open the result of this job, if the folder holds it finished. Another job's is refused."""
    if not os.path.lexists(folder / "meta.json") or not files.read_meta(folder)["complete"]:
        return None
    opened = open_result(folder)
    _require_same_job(folder, upgrade.as_asked(opened.meta, asked), asked)
    return opened


def _require_same_job(folder: Path, saved: dict[str, Any], asked: dict[str, Any]) -> None:
    if found := call_differences(saved, asked):
        raise InputError(f"{folder} holds a different job: {'; '.join(found)}. {ELSEWHERE}")
