"""Writing a result into a folder, and making a *derived* result: one that is worked out from others, with no model.

A folder's files are replaced all at once, so that a crash loses nothing. New files are first written into the hidden
folder `STAGE`, with the new meta.json last. Then each old file moves into the stage, and the new one takes its place.
Moving meta.json makes the change final. Until then, readers use the old files, wherever they lie, and a writer that
finds a stage moves everything back.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd
from filelock import FileLock, Timeout

from interp.errors import InputError, warn
from interp.plots.export import file_content
from interp.results import files, upgrade
from interp.results.meta import call_differences, new_meta
from interp.stimuli.atomic import require_replaceable, write_atomically, writing_to

if TYPE_CHECKING:
    from interp.results.base import Result

# Two runs of one call differ by less than this share of the largest value, also on different machines.
ROUNDING = 1e-4
STAGE = ".interp-saving"
# By a file's name, a function that writes it to the path that it is given.
Writers = Mapping[str, Callable[[Path], object]]
Kind = TypeVar("Kind", bound="Result")
# Given a folder and the result that is to replace what it holds, it says what would be lost, if anything.
Lost = Callable[[Path, Kind], str | None]


def save(result: "Result", folder: Path) -> Path:
    """Write the result into a folder that does not hold one yet."""
    folder = folder.expanduser()
    with writing_to(folder):
        _require_free(folder)
        with locked(folder):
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
    vectors: files.Arrays | None = None,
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
        with locked(folder):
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
        writers[files.ARRAYS_FILE] = partial(files.write_arrays, arrays=result.arrays)
    writers["table.csv"] = partial(files.write_csv, table=result.table)
    if not result.table.empty:
        writers["summary.csv"] = partial(files.write_csv, table=result.default_summary)
        writers["figure.html"] = partial(_write_figure, result=result)
    replace_all(folder, writers, result.meta | {"tables": list(result.tables)}, saved)
    if len(result.table) >= files.SPREADSHEET_ROWS:
        warn(
            f"{folder / 'table.csv'} takes {(folder / 'table.csv').stat().st_size / 1e6:,.0f} MB, and its "
            f"{len(result.table):,} rows are more than a spreadsheet opens. It may be deleted: "
            "table.parquet holds the same."
        )


def _write_figure(path: Path, result: "Result") -> None:
    path.write_bytes(file_content(result.figure(), ".html"))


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
