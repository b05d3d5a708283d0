"""Writing a result into a folder."""

import json
import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from interp.errors import InputError, warn
from interp.results import arrays, files, folders, theme
from interp.results.meta import describe

if TYPE_CHECKING:
    from interp.results.base import Result

Kind = TypeVar("Kind", bound="Result")


def save(result: "Result", folder: Path) -> Path:
    """Write the result into a folder that does not hold one yet."""
    with files.writing_to(folder):
        if os.path.lexists(folder / "meta.json") or folder.is_file():
            raise InputError(f"{folder} already holds something. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        write(result, folder)
    return folder


def derived(
    kind: type[Kind],
    probe: str,
    tables: files.Tables,
    sources: Mapping[str, "Result"],
    arguments: Mapping[str, Any],
    out: str | PathLike[str] | None,
) -> Kind:
    """A result that is worked out from other results. It replaces only an earlier one of its kind."""
    known = pd.concat(
        [source._tables["items"] for source in sources.values()] or [pd.DataFrame(columns=["id", "record", "numbered"])]
    )
    items = pd.DataFrame({"id": tables["table"]["id"].unique()}).merge(
        known.drop_duplicates("id")[["id", "record", "numbered"]], how="left"
    )
    items["numbered"] = items["numbered"].fillna(False).astype(bool)
    items["record"] = (
        items["record"].fillna(items["id"].map(lambda name: json.dumps({"id": name}, ensure_ascii=False))).astype("str")
    )
    models = {"model": ", ".join(dict.fromkeys(source.meta["model"] for source in sources.values())) or "no model"}
    meta = describe(probe, models, arguments, items) | {"sources": {name: s.meta for name, s in sources.items()}}
    result = kind(tables | {"items": items}, meta | {"complete": not any(s.partial for s in sources.values())})
    if out is not None:
        with files.writing_to(folder := Path(out)):
            if (folder / "meta.json").exists() and files.read_meta(folder)["probe"] == probe:
                write(result, folder)
            else:
                result.save(folder)
    return result


def write(result: "Result", folder: Path) -> None:
    """In place of the result that the folder holds, if any, and of nothing else."""
    saved = files.read_meta(folder) if (folder / "meta.json").exists() else None
    names = folders.names_of([*result._tables, *[files.ARRAYS] * bool(result._arrays)])
    folders.require_ours(folder, names, saved)
    if saved:
        # After a crash from here on, these are still known to be ours.
        files.write_meta(folder, saved | {"files": dict.fromkeys(names)})
    for name, table in result._tables.items():
        files.write_table(folder, name, table)
    if result._arrays:
        files.write_atomically(folder / files.ARRAYS_FILE, lambda path: arrays.write(path, result._arrays))
    files.write_csv(folder / "table.csv", result.table)
    if not result.table.empty:
        files.write_csv(folder / "summary.csv", result._cells)
        page = result.figure().to_html(include_plotlyjs=True, config=theme.CONFIG)
        files.write_atomically(folder / "figure.html", lambda path: path.write_text(page, "utf-8"))
    written = folders.digests(folder, (name for name in names if (folder / name).exists()))
    files.write_meta(folder, result.meta | {"tables": list(result._tables), "files": written})
    if len(result.table) >= files.SPREADSHEET_ROWS:
        warn(
            f"{folder / 'table.csv'} takes {(folder / 'table.csv').stat().st_size / 1e6:,.0f} MB, and its "
            f"{len(result.table):,} rows are more than a spreadsheet opens. It may be deleted: "
            "table.parquet holds the same."
        )
