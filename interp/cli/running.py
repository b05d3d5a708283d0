"""Running a probe for a command: on each model and each file, with one model in memory at a time."""

import gc
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

import interp
from interp.errors import InputError, printable
from interp.results.text import compact


def run(probe: Callable[..., Any], *inputs: Any, dry_run: bool = False, **options: Any) -> Any:
    """Give the probe's result. A dry run prints the estimate, and gives None."""
    if dry_run:
        typer.echo(interp.estimate(probe, *inputs, **options))
        return None
    try:
        return probe(*inputs, **options)
    except KeyboardInterrupt as stop:
        notes = getattr(stop, "__notes__", ["Stopped. With --out, finished work would have been kept."])
        typer.echo(notes[0], err=True)
        raise


def show(result: Any, out: Path | None, by: Sequence[str] | None = None) -> None:
    """Print the result, and say what was run, or else which command says so."""
    if result is None:
        return
    typer.echo(repr(result))
    if by:
        typer.echo(f"\n{as_text(result.summary(by))}")
    if out is None:
        # A result that is not saved cannot be asked later.
        typer.echo(printable(f"\nWhat was run: {result.paragraph()}"))
    else:
        typer.echo(printable(f"\nSaved in {out}. To see what was run: interp describe {shlex.quote(str(out))}"))


def as_text(table: Any) -> str:
    return printable(compact(table).to_string(index=False))


def short_names(names: Sequence[str], keep_suffix: bool = False) -> dict[str, str]:
    """Map a short name for each model or file to its whole one. That is the last part, if those tell them apart."""
    for name in names:
        if names.count(name) > 1:
            raise InputError(f'"{name}" is given twice.')
    paths = [Path(name.removeprefix("dataset:")) for name in names]
    last_parts = [path.name if keep_suffix else path.stem for path in paths]
    are_distinct = len(set(last_parts)) == len(names) and all(last_parts)
    return dict(zip(last_parts if are_distinct else names, names, strict=True))


def run_each(
    probe: Callable[..., Any], models: Sequence[str], loading: dict[str, Any], items: Mapping[str, Any], **options: Any
) -> Any:
    """Run the probe with each model on each file's items, and combine the results.

    Each result goes to a folder of its own inside `out`, and `out` itself holds the combined one.
    """
    if len(models) == len(items) == 1:
        return run(probe, interp.load(models[0], **loading), *items.values(), **options)
    out, sources = options.pop("out", None), short_names(models, keep_suffix=True)
    folders = _folders_in(out, sources, items) if out else {}
    results: dict[str, dict[str, Any]] = {}
    for name, source in sources.items():
        model = interp.load(source, **loading)
        results[name] = {
            file: run(probe, model, items[file], **options, out=folders.get((name, file))) for file in items
        }
        del model
        gc.collect()
    if options.get("dry_run"):
        return None
    if len(sources) == 1:
        return interp.combine(results.popitem()[1], "file", out=out)
    if len(items) == 1:
        return interp.combine({name: by_file.popitem()[1] for name, by_file in results.items()}, "model", out=out)
    return interp.combine(
        {name: interp.combine(by_file, "file") for name, by_file in results.items()}, "model", out=out
    )


def _folders_in(out: Path, models: Iterable[str], files: Iterable[str]) -> dict[tuple[str, str], Path]:
    folders = {(model, file): out / "each" / _folder(model) / _folder(file) for model in models for file in files}
    if len({str(folder).casefold() for folder in folders.values()}) < len(folders):
        raise InputError("Two of the models or files would be saved under one name. Rename one.")
    if (out / "meta.json").exists():
        probe = interp.open_result(out).provenance.probe
        if probe != "combine":
            raise InputError(f"{out} holds a result of {probe}. Choose another folder.")
    return folders


def _folder(name: str) -> str:
    return re.sub(r"[^\w.-]+|^\.+", "_", name)[-100:]
