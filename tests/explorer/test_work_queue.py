from concurrent.futures import CancelledError
from threading import Event

from interp.errors import warn
from interp.explorer.work_queue import WorkQueue


def test_work_is_done_once_in_turn_and_a_replaced_request_is_never_started():
    queue, release, ran = WorkQueue(), Event(), []
    first = queue.ask("one tab", "slow", lambda progress: release.wait(60) and ran.append("slow"))
    assert queue.ask("one tab", "slow", lambda progress: ran.append("again")) is first
    replaced = queue.ask("another", "old", lambda progress: ran.append("old"))
    newer = queue.ask("another", "new", lambda progress: ran.append("new") or warn("Mind this."))
    queue.forget("another", replaced)
    release.set()
    newer.future.result()
    assert ran == ["slow", "new"]
    assert isinstance(replaced.future.exception(), CancelledError)
    assert (first.cautions, newer.cautions) == ([], ["Mind this."])
