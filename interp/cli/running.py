"""Running a probe for a command: on each model and each file, with one model in memory at a time."""

import gc
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

import interp
from interp.cli.options import MODEL, take
from interp.errors import InputError, printable


def load(flags: dict[str, Any]) -> Any:
    options = take(flags, *MODEL)
    return interp.load(options.pop("model"), **options)


def run(probe: Callable[..., Any], *inputs: Any, **flags: Any) -> Any:
    """The probe's result; or in a dry run None, with the estimate printed."""
    if flags.pop("dry_run", False):
        typer.echo(interp.estimate(probe, *inputs, **flags))
        return None
    try:
        return probe(*inputs, **flags)
    except KeyboardInterrupt as stop:
        typer.echo(
            getattr(stop, "__notes__", ["Stopped. With --out, finished work would have been kept."])[0], err=True
        )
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
    from interp.results.text import compact

    return printable(compact(table).to_string(index=False))


def short_names(names: Sequence[str], suffixes: bool = False) -> dict[str, str]:
    """Map a short name for each model or file to its whole one. That is the last part, if those tell them apart."""
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'"{twice[0]}" is given twice.')
    paths = [Path(name.removeprefix("dataset:")) for name in names]
    short = [path.name if suffixes else path.stem for path in paths]
    return dict(zip(short if len(set(short)) == len(short) and all(short) else names, names, strict=True))


def run_each(
    probe: Callable[..., Any], models: Sequence[str], loading: dict[str, Any], items: Mapping[str, Any], **flags: Any
) -> Any:
    """Of several, each result goes to a folder of its own inside `out`, which holds them combined."""
    if len(models) == len(items) == 1:
        return run(probe, load(loading | {"model": models[0]}), *items.values(), **flags)
    out, named = flags.pop("out", None), short_names(models, suffixes=True)
    folders = {(model, file): Path(_folder(model), _folder(file)) for model in named for file in items}
    if out and len({str(folder).casefold() for folder in folders.values()}) < len(folders):
        raise InputError("Two of the models or files would be saved under one name. Rename one.")
    if out and (out / "meta.json").exists() and (saved := interp.open_result(out).provenance.probe) != "combine":
        raise InputError(f"{out} holds a result of {saved}. Choose another folder.")
    results: dict[str, Any] = {}
    for name, source in named.items():
        model = load(loading | {"model": source})
        own = {
            file: run(probe, model, read, **flags, out=out and out / "each" / folders[name, file])
            for file, read in items.items()
        }
        del model
        gc.collect()
        if not flags.get("dry_run"):
            results[name] = own
    if not results:
        return None
    if len(named) == 1:
        return interp.combine(results.popitem()[1], "file", out=out)
    parts = {name: interp.combine(own, "file") if len(own) > 1 else own.popitem()[1] for name, own in results.items()}
    return interp.combine(parts, "model", out=out)


def _folder(name: str) -> str:
    return re.sub(r"[^\w.-]+|^\.+", "_", name)[-100:]
