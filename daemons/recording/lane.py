"""Threads for one kind of the recorder's work, which may fail or hang."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stepwire.daemons.host import processes
from stepwire.daemons.host.background import Background

Then = Callable[[], object]
"""What the loop is to do with the result of a thread's work."""
_MOST_WAITING = 256


class Lane:
    def __init__(self, thread_count: int) -> None:
        self._background = Background(thread_count)
        self.fd, self.collect = self._background.fd, self._background.collect
        self.waiting = 0

    def submit(self, work: Callable[[], Then]) -> bool:
        """False if too much is waiting."""
        if self.waiting >= _MOST_WAITING:
            return False
        self.waiting += 1
        with suppress(RuntimeError):  # no thread can be started
            self._background.submit(partial(self._run, work))
        return True

    def _run(self, work: Callable[[], Then]) -> Callable[[], None]:
        try:
            then = work()
        except Exception as error:
            then = partial(_log, error)
        return partial(self._finish, then)

    def _finish(self, then: Then) -> None:
        self.waiting -= 1
        try:
            then()
        except Exception as error:  # a record must never cost a step its collector
            _log(error)


def _log(error: Exception) -> None:
    """Without its text, which could quote a secret."""
    processes.log(f"a run could not be recorded: {type(error).__name__}")
