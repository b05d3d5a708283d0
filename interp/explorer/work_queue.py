"""The queue in front of the model, which can do only one thing at a time."""

import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Lock
from time import monotonic
from typing import Any

from interp.errors import InterpWarning

# It is told how much is done, and of how much.
ProgressReport = Callable[[float, int], None]
Work = Callable[[ProgressReport], Any]
# Tabs that were closed never collect their answers.
MOST_TICKETS = 256
# One for the process, since two explorers in a notebook may share a model.
_WORKER = ThreadPoolExecutor(1, thread_name_prefix="interp-explorer")


@dataclass
class Ticket:
    """One request in the queue, with its progress and the warnings that it gave."""

    request: object
    future: Future[Any] = field(init=False)
    started: float | None = None
    done: float = 0
    total: int = 0
    stopped: bool = False
    cautions: list[str] = field(default_factory=list)

    def run(self, work: Work) -> Any:
        self.started = monotonic()
        self.report(0, 0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InterpWarning)
            answer = work(self.report)
        messages = [str(warning.message) for warning in caught if warning.category is InterpWarning]
        self.cautions = list(dict.fromkeys(messages))
        return answer

    def report(self, done: float, total: int) -> None:
        """Note the progress. This is also where work that has been stopped ends."""
        if self.stopped:
            raise CancelledError
        self.done, self.total = done, total


class WorkQueue:
    """Each asker, a card in a tab, has one ticket at most. A new request stops its earlier work."""

    def __init__(self) -> None:
        self._tickets: dict[Hashable, Ticket] = {}
        self._lock = Lock()

    def ask(self, asker: Hashable, request: object, work: Work) -> Ticket:
        """Asking for the same again gives the same ticket, so a page can poll with its request alone."""
        with self._lock:
            ticket = self._tickets.pop(asker, None)
            if ticket is None or ticket.request != request:
                if ticket:
                    ticket.stopped = True
                ticket = Ticket(request)
                ticket.future = _WORKER.submit(ticket.run, work)
            self._tickets[asker] = ticket
            if len(self._tickets) > MOST_TICKETS:
                self._tickets.pop(next(iter(self._tickets))).stopped = True
            return ticket

    def forget(self, asker: Hashable, only: Ticket | None = None) -> None:
        """Stop the asker's work, unless `only` has been replaced by a newer ticket meanwhile."""
        with self._lock:
            ticket = self._tickets.get(asker)
            if ticket and (only is None or only is ticket):
                self._tickets.pop(asker).stopped = True

    def close(self) -> None:
        for asker in list(self._tickets):
            self.forget(asker)
