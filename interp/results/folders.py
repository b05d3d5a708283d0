"""A result's folder: who may write to it, which of its files are ours, and how they are all replaced at once.

New files are first written into the hidden folder `STAGE`, with the new meta.json last. Then each old file moves
into the stage, and the new one takes its place. Moving meta.json makes the change final. Until then, readers use the
old files, wherever they lie, and a writer that finds a stage moves everything back.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from interp.errors import InputError
from interp.results import files
from interp.results.files import ARRAYS, ARRAYS_FILE
from interp.stimuli.atomic import require_replaceable, write_atomically

FOR_PEOPLE = ("table.csv", "summary.csv", "figure.html")
STAGE = ".interp-saving"
# By a file's name, a function that writes it to the path that it is given.
Writers = Mapping[str, Callable[[Path], object]]


def names_of(tables: Iterable[str]) -> list[str]:
    """Name the files of a result that has these tables, besides its meta.json."""
    return [*(ARRAYS_FILE if name == ARRAYS else f"{name}.parquet" for name in tables), *FOR_PEOPLE]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. What a writer that was killed left half done is undone first."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Our lock is always empty, and locking would empty a user's file of that name.
        if (folder / ".lock").is_file() and (folder / ".lock").stat().st_size:
            require_ours(folder, [".lock"], None)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from None
    try:
        _clear_stage(folder)
        yield
    finally:
        lock.release()


def require_ours(folder: Path, names: Iterable[str], saved: Mapping[str, Any] | None) -> None:
    """Each of `names` must be free, or be as we wrote it for the result that the meta.json `saved` describes."""
    for name in names:
        if os.path.lexists(folder / name) and not _is_ours(folder / name, saved):
            raise InputError(
                f"{folder} has a {name} that interp did not write, or that was changed since, and it would be "
                "replaced. Choose another folder, or move it."
            )


def _is_ours(path: Path, saved: Mapping[str, Any] | None) -> bool:
    return saved is not None and path.is_file() and saved["files"].get(path.name) == files.digest_of(path)


def replace_all(folder: Path, writers: Writers, meta: Mapping[str, Any], saved: Mapping[str, Any] | None) -> None:
    """Put new files and their meta.json in place of the result that `saved` describes. The folder must be `locked`.

    If anything fails on the way, the folder holds the old result as before.
    """
    require_ours(folder, writers, saved)
    saved_names = saved["files"] if saved else ()
    old_names = [name for name in saved_names if _is_ours(folder / Path(name).name, saved)]
    for name in (*old_names, "meta.json"):
        require_replaceable(folder / name)
    try:
        (folder / STAGE).mkdir()
        for name, write in writers.items():
            write_atomically(_new(folder, name), write)
        digests = {name: files.digest_of(_new(folder, name)) for name in writers}
        files.write_json(_new(folder, "meta.json"), {**meta, "files": digests})
        for name in old_names:
            if name in writers:
                shutil.copymode(folder / name, _new(folder, name))
            (folder / name).replace(_old(folder, name))
        for name in (*writers, "meta.json"):
            _new(folder, name).replace(folder / name)
    finally:
        # If this fails too, readers still find the right files, and the next writer tries again.
        with suppress(OSError):
            _clear_stage(folder)


def path_of(folder: Path, name: str) -> Path:
    """Find a file of the result that the folder's meta.json describes. An unfinished change may have moved it."""
    is_set_aside = _new(folder, "meta.json").exists() and _old(folder, name).exists()
    return _old(folder, name) if is_set_aside else folder / name


def _clear_stage(folder: Path) -> None:
    """Remove the stage. If its change was not made final, first undo that, by the same moves in reverse."""
    new_meta = _new(folder, "meta.json")
    if new_meta.exists():
        staged = json.loads(new_meta.read_text("utf-8"))
        for name in (Path(name).name for name in staged["files"]):
            if not _new(folder, name).exists() and _is_ours(folder / name, staged):
                (folder / name).replace(_new(folder, name))
        for path in list((folder / STAGE).glob("*.old")):
            require_ours(folder, [path.stem], None)
            path.replace(folder / path.stem)
        new_meta.unlink()
    if (folder / STAGE).exists():
        shutil.rmtree(folder / STAGE)


def _new(folder: Path, name: str) -> Path:
    return folder / STAGE / f"{name}.new"


def _old(folder: Path, name: str) -> Path:
    return folder / STAGE / f"{name}.old"
