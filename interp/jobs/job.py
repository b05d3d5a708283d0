"""What a method hands over to be run: a job, and the stages that it is made of.

A job only says what is to be done. `running.py` does it, saves it and resumes it, and `estimate.py` times a little of
it. Nothing here imports torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from interp.results.base import Result
from interp.results.files import Arrays, Tables
from interp.results.meta import Recorded

if TYPE_CHECKING:
    from interp.engine.runner import Runner

Item = TypeVar("Item")
# Gives the tables of one chunk.
Task = Callable[["Runner", Sequence[Any]], Tables]


def chunked(items: Sequence[Item], *limits: tuple[Callable[[Item], int], int]) -> list[list[Item]]:
    """Cut the items into consecutive chunks that keep within every limit. A chunk is done, and saved, at once.

    A limit is a function that gives an item's size, and the most that a chunk's sizes may add up to. So
    `(lambda item: 1, 16)` allows 16 items. An item that is over a limit by itself gets a chunk of its own.
    """
    chunks: list[list[Item]] = []
    room: list[int] = []
    for item in items:
        sizes = [size_of(item) for size_of, _ in limits]
        if not chunks or any(size > left for size, left in zip(sizes, room, strict=True)):
            chunks.append([])
            room = [most for _, most in limits]
        chunks[-1].append(item)
        room = [left - size for size, left in zip(sizes, room, strict=True)]
    return chunks


@dataclass(frozen=True)
class Rounds:
    """Work that cannot be cut by item, such as training. It is done in `count` rounds, and saved after each.

    `advance` gets a round's number, from 0, and the tables so far, and gives the new tables. Those must hold all that
    later rounds need, since a stopped job goes on from them alone. A round waits for the one before, so none goes to a
    worker.
    """

    count: int
    advance: Callable[[int, Tables], Tables]


@dataclass(frozen=True)
class Stage:
    """One task, to be done on every chunk of items.

    Each chunk's tables are saved as soon as they are made, and a chunk may go to a worker. So a chunk's rows must not
    depend on any other chunk, and the task must be something that cloudpickle can send.

    Attributes:
        name: names the saved chunks. The rows of the stage "table" are what an unfinished result shows.
        task: gives the tables of one chunk.
        chunks: the items. The cut must depend on nothing but the job, to be the same on resuming on any machine.
        check: gives a few of the task's rows for each item. Saved rows are compared with these before they are
            trusted. By default the task itself is used.
        trial: a quicker task for a dry run to time. By default the task itself is timed.
        trial_share: the share of the job's work on an item that the trial does.
        split: for a chunk that would take long, gives several tasks that each do some of its cells, and a check for
            each. Their rows are saved one after another.
        merge: for a stage that keeps only some rows, such as the best. It gets the tables so far (at first none) and
            the next chunk's, and gives the new tables so far. Only those are held and saved, and the rows of `check`
            must stay among them.
        rounds: for a stage of one chunk, the rounds that follow the task, starting from its tables. They must keep the
            rows that `check` gives.
    """

    name: str
    task: Task
    chunks: Sequence[Sequence[Any]]
    check: Task | None = None
    trial: Task | None = None
    trial_share: float = 1.0
    split: Callable[[Sequence[Any]], Sequence[tuple[Task, Task]]] | None = None
    merge: Callable[[Tables, Tables], Tables] | None = None
    rounds: Rounds | None = None


# `tables = yield stage` has the stage run, and gives its chunks' tables, joined. It returns the result's tables.
Stages = Generator[Stage, Tables, Tables]


class Job(ABC):
    """One call of a method, with its input read and checked.

    A subclass checks its options in `__init__`, so that a mistake is refused before any work, and writes `stages`.
    The other methods and attributes have defaults that suit a job of one stage.

    Attributes:
        runner: the model.
        inputs: the items that the result lists, such as pairs.
        cells: how many numbers the job will measure, for a dry run and for the limit on a job's size.
        arguments: the entries of `meta["arguments"]` that are not simply an option's value, such as the sites in full.
        facts: further entries of `meta`, which the result needs and cannot work out without the model.
        marked_item: the first item as the model sees it, from `methods/marking.py`. By default its texts are shown.
        arrays: the result's arrays. They are set to those of each stage that gives any, and `stages` may set them too.
    """

    # The tables that the job may give besides "table". A user's file of such a name is never overwritten.
    other_tables: Sequence[str] = ()

    def __init__(self, runner: "Runner", inputs: Sequence[Recorded]) -> None:
        self.runner = runner
        self.inputs = inputs
        self.cells = len(inputs)
        self.arguments: dict[str, Any] = {}
        self.facts: dict[str, Any] = {}
        self.marked_item: dict[str, Any] | None = None
        self.arrays: Arrays | None = None

    @abstractmethod
    def stages(self) -> Stages:
        """Yield each stage in turn, and return the result's tables."""

    def stage_to_time(self) -> Stage:
        """Give the stage that a dry run times."""
        return next(self.stages())

    def stages_to_recheck(self, finished: Result) -> Iterable[Stage]:
        """Give stages whose rows are in a finished result. A few are measured again before that result is returned.

        If the result's rows come from a later stage than the first, make that stage from what the result holds.
        """
        return [next(self.stages())]

    def warn_about(self, result: Result) -> None:  # noqa: B027
        """Warn of anything in the finished result that could mislead, such as items that were left out."""
