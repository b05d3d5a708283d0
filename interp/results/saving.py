"""Writing a result into a folder, and making a *derived* result: one that is worked out from others, with no model."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from interp.errors import InputError, warn
from interp.plots.export import file_content
from interp.results import arrays, files, folders, upgrade
from interp.results.meta import call_differences, new_meta
from interp.stimuli.atomic import writing_to

if TYPE_CHECKING:
    from interp.results.base import Result

# Two runs of one call differ by less than this share of the largest value, also on different machines.
ROUNDING = 1e-4
Kind = TypeVar("Kind", bound="Result")
# Given a folder and the result that is to replace what it holds, it says what would be lost, if anything.
Lost = Callable[[Path, Kind], str | None]


def save(result: "Result", folder: Path) -> Path:
    """Write the result into a folder that does not hold one yet."""
    folder = folder.expanduser()
    with writing_to(folder):
        _require_free(folder)
        with folders.locked(folder):
            _require_free(folder)
            write(result, folder, None)
    return folder


def _require_free(folder: Path) -> None:
    if os.path.lexists(folder / "meta.json") or folder.is_file():
        raise InputError(f"{folder} already holds something. Choose another folder.")


def derived(
    kind: type[Kind],
    probe: str,
    tables: files.Tables,
    sources: Mapping[str, "Result"],
    arguments: Mapping[str, Any],
    out: str | PathLike[str] | None,
    vectors: arrays.Arrays | None = None,
    lost: Lost[Kind] | None = None,
) -> Kind:
    """Make a result from those in `sources`, and save it in `out` if that is given."""
    items = _items_from(sources.values(), tables["table"]["id"].unique())
    models = ", ".join(dict.fromkeys(source.provenance.model for source in sources.values()))
    meta = new_meta(probe, {"model": models or "no model"}, arguments, items)
    meta["sources"] = {name: source.meta for name, source in sources.items()}
    meta["complete"] = not any(source.partial for source in sources.values())
    result = kind(tables | {"items": items}, meta, vectors)
    if out is not None:
        _save_over(result, Path(out).expanduser(), lost or _lost_source)
    return result


def _items_from(sources: Iterable["Result"], ids: Iterable[str]) -> pd.DataFrame:
    """Take each id's item from the first source that has it. An item that none has is recorded by its id alone."""
    ids = list(ids)
    records = [json.dumps({"id": id}, ensure_ascii=False) for id in ids]
    bare = pd.DataFrame({"id": ids, "record": records, "numbered": False})
    known = pd.concat([*(source.tables["items"] for source in sources), bare]).drop_duplicates("id")
    return bare[["id"]].merge(known[bare.columns], how="left")


def _save_over(result: Kind, folder: Path, lost: Lost[Kind]) -> None:
    """Save a derived result. It replaces one of its kind only if nothing is lost by that."""
    probe = result.provenance.probe
    with writing_to(folder):
        if not (folder / "meta.json").exists() or files.read_meta(folder)["probe"] != probe:
            save(result, folder)
            return
        with folders.locked(folder):
            what = lost(folder, result)
            if what is not None:
                raise InputError(
                    f"{folder} holds another result of {probe}, and replacing it would lose {what}. "
                    "Choose another folder, or delete it."
                )
            write(result, folder, upgrade.with_digests(folder, files.read_meta(folder)))


def _lost_source(folder: Path, result: "Result") -> str | None:
    saved, sources = files.read_meta(folder), result.meta["sources"]
    for name, source in saved["sources"].items():
        if name not in sources or not is_same_call(source, sources[name]):
            return f'its values for "{name}" ({source["probe"]} on {source["model"]})'
    if not upgrade.is_older(saved) and saved["arguments"] != result.arguments:
        return "its values, which were worked out with other arguments"
    return None


def is_same_call(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Say whether the `meta` of two results records the same call on the same model and items."""
    return not call_differences(upgrade.as_asked(first, second), upgrade.as_asked(second, first))


def write(result: "Result", folder: Path, saved: Mapping[str, Any] | None) -> None:
    """Write into a folder that is locked, in place of the result whose meta.json is `saved`, and of nothing else."""
    writers: dict[str, Callable[[Path], object]] = {
        f"{name}.parquet": partial(files.write_table, table=table) for name, table in result.tables.items()
    }
    if result.arrays:
        writers[files.ARRAYS_FILE] = partial(arrays.write, arrays=result.arrays)
    writers["table.csv"] = partial(files.write_csv, table=result.table)
    if not result.table.empty:
        writers["summary.csv"] = partial(files.write_csv, table=result.default_summary)
        writers["figure.html"] = partial(_write_figure, result=result)
    folders.replace_all(folder, writers, result.meta | {"tables": list(result.tables)}, saved)
    if len(result.table) >= files.SPREADSHEET_ROWS:
        warn(
            f"{folder / 'table.csv'} takes {(folder / 'table.csv').stat().st_size / 1e6:,.0f} MB, and its "
            f"{len(result.table):,} rows are more than a spreadsheet opens. It may be deleted: "
            "table.parquet holds the same."
        )


def _write_figure(path: Path, result: "Result") -> None:
    path.write_bytes(file_content(result.figure(), ".html"))
