"""The commands that run a method on a model."""

import inspect
from collections.abc import Callable
from typing import Any

import interp
from interp.cli.inputs import READER_FLAGS, Files, read
from interp.cli.method_flags import flags_of, options_from
from interp.cli.options import MODEL, take, with_flags
from interp.cli.running import run_each, short_names, show
from interp.methods.method import Method


def command_for(method: type[Method[Any]]) -> Callable[..., None]:
    """Make the command that runs a method on each of some files, with each of some models."""
    reader_flags = READER_FLAGS[method.reader]

    @with_flags(*flags_of(method), "by", *reader_flags, "models", *MODEL[1:], "dry_run")
    def command(files: Files, **flags: Any) -> None:
        models, by = flags.pop("models"), flags.pop("by")
        reading, loading = take(flags, *reader_flags), take(flags, *MODEL[1:])
        options = options_from(flags, method, loading, reading)
        items = {name: read(method.reader_for(options), file, reading) for name, file in short_names(files).items()}
        show(run_each(getattr(interp, method.name), models, loading, items, **options), options.get("out"), by)

    command.__name__, command.__doc__ = method.name, inspect.getdoc(method)
    return command
