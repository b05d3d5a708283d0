"""A job's folder: one writer at a time, and only ever the same job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from interp.errors import InputError
from interp.results import files, folders

# What may change between a job and its resumption, as long as its rows come out the same.
FREE = (
    "complete",
    "versions",
    "tables",
    "files",
    "seed",
    "items",
    "revision",
    "model",
    "kinds",
    "engine",
    "date",
    "setting",
    "variance_explained",
    "format_revision",
    "shown",
    "columns",
)
NAMES = {"input_hash": "the input", "weights": "the model's weights", "weights_checksum": "the model's weights"}
NAMES |= {
    "vector": "the edit's vector",
    "function": "the function",
    "edits": "the model's edits",
    "source": "the source",
    "source_checksum": "the source",
    "source_hooks": "the source",
    "bases": "the basis",
}


@contextmanager
def claimed(
    folder: Path, meta: dict[str, Any], items: pd.DataFrame, tables: Sequence[str]
) -> Iterator[dict[str, Any] | None]:
    """Hold `folder` for a job that will write `tables`. Gives its meta.json, if the job was begun before."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / ".lock").is_file() and (folder / ".lock").stat().st_size:
            folders.require_ours(folder, [".lock"], None)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from None
    try:
        yield _opened(folder, meta, items, tables)
        files.remove_parts(folder)
    except KeyboardInterrupt as stop:
        stop.add_note(f"Stopped. Finished work is in {folder}; run the same call again to go on.")
        raise
    except OSError as error:
        error.add_note(f"Finished work is safe in {folder}. Remove the cause, and run the same call again to go on.")
        raise
    finally:
        lock.release()


def _opened(folder: Path, meta: dict[str, Any], items: pd.DataFrame, tables: Sequence[str]) -> dict[str, Any] | None:
    if not os.path.lexists(folder / "meta.json"):
        folders.require_ours(folder, [*folders.names_of(tables), "parts"], None)
        if not _holds(folder, items):
            folders.require_ours(folder, ["items.parquet"], None)
            files.write_table(folder, "items", items)
        files.write_meta(folder, meta | {"complete": False, "files": folders.digests(folder, ["items.parquet"])})
        return None
    saved = files.read_meta(folder)
    if differences := _differences(saved, meta):
        raise InputError(
            f"{folder} holds a different job: {'; '.join(differences)}. Choose another folder, or delete it."
        )
    if not saved["complete"]:
        folders.require_ours(folder, folders.names_of([*tables, "items"]), saved)
    return saved


def _holds(folder: Path, items: pd.DataFrame) -> bool:
    """Whether this job's items are there, as a crash just after its start leaves them."""
    with suppress(InputError):
        found = files.read_table(folder / "items.parquet")
        return "record" in found and set(found) <= set(items) and found.equals(items[list(found)])
    return False


def _differences(saved: dict[str, Any], asked: dict[str, Any]) -> list[str]:
    if saved["probe"] != asked["probe"]:
        return [f"the probe was {saved['probe']}, not {asked['probe']}"]
    old, new = (
        {key: value for key, value in m.items() if key not in (*FREE, "arguments")} | m["arguments"]
        for m in (saved, asked)
    )
    if old["weights"] != new["weights"] and saved["model"] != asked["model"]:
        return [f"the model was {saved['model']}, not {asked['model']}"]
    # An argument that an earlier release did not have is not a difference.
    found = (
        f"{NAMES[key]} changed" if key in NAMES else f"{key} was {old[key]!r}, not {new.get(key)!r}"
        for key in old
        if old[key] != new.get(key)
    )
    return list(dict.fromkeys(found))
