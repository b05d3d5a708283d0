"""The command line. It imports torch only once a command needs a model."""

import os
import sys
import warnings
from typing import NoReturn

import typer

from interp.cli import probes, tools
from interp.errors import InputError, InterpWarning, printable

app = typer.Typer(
    help="Mechanistic interpretability on minimal pairs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(tools.demo)
app.command()(tools.check)
app.command()(probes.tokens)
for name in probes.PROBES:
    app.command(name.replace("_", "-"))(probes.command(name))
for other in (
    probes.run_probe,
    probes.transfer,
    tools.mine,
    tools.agreement,
    tools.compare,
    tools.report,
    tools.explore,
):
    app.command()(other)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("default", InterpWarning)
        warnings.showwarning = lambda message, *_, **__: typer.echo(printable(f"Warning: {message}"), err=True)
        try:
            app()
        except InputError as error:
            _fail(error, 2)
        except OSError as error:
            _fail(error, 1)


def _fail(error: Exception, status: int) -> NoReturn:
    typer.echo(printable("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])])), err=True)
    sys.exit(status)
