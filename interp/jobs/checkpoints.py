"""A job's folder: one writer at a time, and only ever the same job."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from interp.errors import InputError
from interp.results import files

# What may change between a job and its resumption. The model's name may, as its weights are compared.
FREE = ("complete", "versions", "tables", "seed", "items", "revision", "model", "kinds")
NAMES = {"input_hash": "the input", "weights": "the model's weights"}
OURS = ("table.parquet", "table.csv", "summary.csv", "figure.html", "parts")


@contextmanager
def claimed(folder: Path, meta: dict[str, Any], items: pd.DataFrame) -> Iterator[bool]:
    """Hold `folder` for this job, and tell whether the job is finished already."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from None
    try:
        yield _opened(folder, meta, items)
        shutil.rmtree(folder / "parts", ignore_errors=True)
    except KeyboardInterrupt as stop:
        stop.add_note(f"Stopped. Finished work is in {folder}; run the same call again to go on.")
        raise
    except OSError as error:
        error.add_note(f"Finished work is safe in {folder}. Remove the cause, and run the same call again to go on.")
        raise
    finally:
        lock.release()


def _opened(folder: Path, meta: dict[str, Any], items: pd.DataFrame) -> bool:
    if not (folder / "meta.json").exists():
        if taken := [name for name in OURS if (folder / name).exists()]:
            raise InputError(f"{folder} has a {taken[0]} that is not of a saved result. Choose another folder.")
        files.write_table(folder, "items", items)
        files.write_meta(folder, meta | {"complete": False})
        return False
    saved = files.read_meta(folder)
    if differences := _differences(saved, meta):
        raise InputError(
            f"{folder} holds a different job: {'; '.join(differences)}. Choose another folder, or delete it."
        )
    return saved["complete"]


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
    return [
        f"{NAMES[key]} changed" if key in NAMES else f"{key} was {old[key]!r}, not {new.get(key)!r}"
        for key in old
        if old[key] != new.get(key)
    ]
