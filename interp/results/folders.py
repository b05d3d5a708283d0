"""A result's folder: saving and opening it. A *derived* result is one that is worked out from others, with no model.

A folder's files are replaced all at once, so that a crash loses nothing. New files are first written into the hidden
folder `STAGE`, with the new meta.json last. Then each old file moves into the stage, and the new one takes its place.
Moving meta.json makes the change final. Until then, readers use the old files, wherever they lie, and a writer that
finds a stage moves everything back.
"""

import ast
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module, resources
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd
from filelock import FileLock, Timeout

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.plots import theme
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
# In bytes. Larger arrays are read only where they are used, so only their file's length is checked.
LARGEST_CHECKED_ARRAYS = 1 << 28
# By a probe's name, the class of its results. Each probe adds its own when it is imported.
RESULT_CLASSES: dict[str, type["Result"]] = {}
Kind = TypeVar("Kind", bound="Result")
# Given a folder and the result that is to replace what it holds, it says what would be lost, if anything.
Lost = Callable[[Path, Kind], str | None]


# Saving.


def save(result: "Result", folder: Path) -> Path:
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
    # Each item comes from the first source that has it. One that none has is recorded by its id alone.
    ids = list(tables["table"]["id"].unique())
    records = [json.dumps({"id": id}, ensure_ascii=False) for id in ids]
    bare = pd.DataFrame({"id": ids, "record": records, "numbered": False})
    known = pd.concat([*(source.tables["items"] for source in sources.values()), bare]).drop_duplicates("id")
    items = bare[["id"]].merge(known[bare.columns], how="left")

    models = ", ".join(dict.fromkeys(source.provenance.model for source in sources.values()))
    meta = new_meta(probe, {"model": models or "no model"}, arguments, items)
    meta["sources"] = {name: source.meta for name, source in sources.items()}
    meta["complete"] = not any(source.partial for source in sources.values())
    result = kind(tables | {"items": items}, meta, vectors)
    if out is not None:
        _save_over(result, Path(out).expanduser(), lost or _lost_source)
    return result


def _save_over(result: Kind, folder: Path, lost: Lost[Kind]) -> None:
    """Save a derived result. It replaces one of its kind only if nothing is lost by that."""
    probe = result.provenance.probe
    with writing_to(folder):
        if not (folder / "meta.json").exists() or files.read_meta(folder)["probe"] != probe:
            save(result, folder)
            return
        with locked(folder):
            if what := lost(folder, result):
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
        f"{name}.parquet": partial(table.to_parquet, index=False) for name, table in result.tables.items()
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
    path.write_bytes(theme.as_page(result.figure()))


# Replacing a folder's files.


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
    old_names = [name for name in saved["files"] if _is_ours(folder / Path(name).name, saved)] if saved else []
    for name in (*old_names, "meta.json"):
        require_replaceable(folder / name)
    try:
        (folder / STAGE).mkdir()
        for name, write in writers.items():
            write_atomically(_new(folder, name), write)
        digests = {name: files.digest_of(_new(folder, name)) for name in writers}
        text = json.dumps({**meta, "files": digests}, indent=2)
        write_atomically(_new(folder, "meta.json"), lambda draft: draft.write_text(text, "utf-8"))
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


# Opening.


def import_all_methods() -> None:
    """Import every method that the package exports, so that each has registered itself."""
    exports = ast.parse(resources.files("interp").joinpath("__init__.pyi").read_text(encoding="utf-8"))
    for line in exports.body:
        if isinstance(line, ast.ImportFrom) and str(line.module).startswith("methods."):
            import_module(f"interp.{line.module}")


def kind_of_saved(meta: Mapping[str, Any]) -> type["Result"]:
    probe = meta["probe"]
    if probe not in RESULT_CLASSES:
        # The package imports an export when it is first asked for.
        getattr(import_module("interp"), probe, None)
    if probe not in RESULT_CLASSES:
        raise InputError(f'This result is of the probe "{probe}", which this interp does not have. Upgrade interp.')
    return RESULT_CLASSES[probe].class_for(dict(meta))


@checked()
def open_result(folder: str | PathLike[str]) -> "Result":
    """Read a result that a probe saved, without a model.

    Args:
        folder: what was given to the probe as `out`, or to `Result.save`.
    Returns: The `Result`. An unfinished one has `partial` set.
    Example:
        >>> interp.score(interp.load("openai-community/gpt2"), ["Dan went home."], out="runs/dan")
        >>> interp.open_result("runs/dan").summary()
    """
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
    # A change that is not yet final may have moved the file into the stage.
    is_set_aside = _new(folder, "meta.json").exists() and _old(folder, name).exists()
    path = _old(folder, name) if is_set_aside else folder / name
    is_large_array = name == files.ARRAYS_FILE and path.is_file() and path.stat().st_size > LARGEST_CHECKED_ARRAYS
    if name in digests and not is_large_array:
        files.require_unchanged(path, digests[name], files.RESTORE)
    return path
