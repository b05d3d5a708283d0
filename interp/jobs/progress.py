"""Telling the user how far a job is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

# Called with the items done and the items in all. While a long item is under way, the first is a fraction.
Report = Callable[[float, int], None]
_UNSEEN: ContextVar[bool] = ContextVar("unseen", default=False)


@contextmanager
def unseen() -> Iterator[None]:
    """A job inside another's chunk draws no bar of its own."""
    token = _UNSEEN.set(True)
    try:
        yield
    finally:
        _UNSEEN.reset(token)


@contextmanager
def reporting(progress: bool | Report, label: str) -> Iterator[Report]:
    """A bar, where there is a terminal to draw it on, or the caller's own function."""
    if callable(progress):
        yield progress
        return
    console = Console(stderr=True)
    hidden = not progress or _UNSEEN.get() or not console.is_terminal or console.is_jupyter
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
