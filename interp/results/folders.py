"""Which files in a result's folder are ours. No other is ever replaced."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.results.files import ARRAYS, ARRAYS_FILE

FOR_PEOPLE = ("table.csv", "summary.csv", "figure.html")


def names_of(tables: Iterable[str]) -> list[str]:
    """The files of a result that has these tables, besides its meta.json."""
    return [*(ARRAYS_FILE if name == ARRAYS else f"{name}.parquet" for name in tables), *FOR_PEOPLE]


def digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """What meta.json records under `files`. While one is being written, its entry there is null."""
    return {name: _digest(folder / name) for name in names}


def require_ours(folder: Path, names: Iterable[str], saved: Mapping[str, Any] | None) -> None:
    """Each of `names` must be free, or be as we wrote it for the result that the meta.json `saved` describes."""
    for name in names:
        if os.path.lexists(folder / name) and not _is_ours(folder / name, saved):
            raise InputError(
                f"{folder} has a {name} that interp did not write, or that was changed since, and it would be "
                "replaced. Choose another folder, or move it."
            )


def _is_ours(path: Path, saved: Mapping[str, Any] | None) -> bool:
    if saved is None or not path.is_file():
        return False
    if "files" not in saved:
        # Folders from before files were recorded list only their tables, and only once they are finished.
        return "tables" not in saved or path.name in names_of(saved["tables"])
    return path.name in saved["files"] and saved["files"][path.name] in (None, _digest(path))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
