"""Reading a saved result back."""

import ast
from collections.abc import Mapping
from importlib import import_module, resources
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from interp.arguments import checked
from interp.errors import InputError
from interp.results import files, saving, upgrade
from interp.results.base import Result

# In bytes. Larger arrays are read only where they are used, so only their file's length is checked.
LARGEST_CHECKED_ARRAYS = 1 << 28
# By a probe's name, the class of its results. Each probe adds its own when it is imported.
RESULT_CLASSES: dict[str, type[Result]] = {}


def import_all_methods() -> None:
    """Import every method that the package exports, so that each has registered itself."""
    exports = ast.parse(resources.files("interp").joinpath("__init__.pyi").read_text(encoding="utf-8"))
    for line in exports.body:
        if isinstance(line, ast.ImportFrom) and str(line.module).startswith("methods."):
            import_module(f"interp.{line.module}")


def kind_of_saved(meta: Mapping[str, Any]) -> type[Result]:
    """Find the class of the result that `meta` describes."""
    probe = meta["probe"]
    if probe not in RESULT_CLASSES:
        # The package imports an export when it is first asked for.
        getattr(import_module("interp"), probe, None)
    if probe not in RESULT_CLASSES:
        raise InputError(f'This result is of the probe "{probe}", which this interp does not have. Upgrade interp.')
    return RESULT_CLASSES[probe].class_for(dict(meta))


@checked()
def open_result(folder: str | PathLike[str]) -> Result:
    """Read a result that a probe saved, without a model. An unfinished one opens with `partial` set."""
    folder = Path(folder).expanduser()
    meta = files.read_meta(folder)
    kind = kind_of_saved(meta)
    digests, names = meta.pop("files", {}), meta.pop("tables", None)
    if not names:
        items = files.read_table(_checked_path(folder, "items.parquet", digests))
        paths = [path for path in files.parts_in(folder) if path.name.startswith("table-")]
        parts = files.joined(files.read_parts(paths), items["id"])
        tables = {"table": pd.DataFrame({"id": []})} | parts | {"items": items}
        return kind(*upgrade.upgraded(tables, meta), files.arrays_in(paths))
    tables = {name: files.read_table(_checked_path(folder, f"{Path(name).name}.parquet", digests)) for name in names}
    if not digests:
        upgrade.require_all_rows(folder, tables, meta)
    vectors = files.Saved(_checked_path(folder, files.ARRAYS_FILE, digests)) if files.ARRAYS_FILE in digests else None
    return kind(*upgrade.upgraded(tables, meta), vectors)


def _checked_path(folder: Path, name: str, digests: Mapping[str, str]) -> Path:
    """Find one of the result's files, and refuse it if it has changed since it was saved."""
    path = saving.path_of(folder, name)
    is_large_array = name == files.ARRAYS_FILE and path.is_file() and path.stat().st_size > LARGEST_CHECKED_ARRAYS
    if name in digests and not is_large_array:
        files.require_unchanged(path, digests[name], files.RESTORE)
    return path
