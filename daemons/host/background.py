"""Work that may block, done on threads. What follows from it is done in the caller's loop."""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from stepwire.daemons.host import processes

Work = Callable[[], Callable[[], None]]
"""Runs on a thread, raises nothing, and returns what the loop is to do next."""
_UNCOLLECTED = 16


class Background:
    """Callers bound what they submit. Threads start with the first work, as most daemons never have any."""

    def __init__(self, thread_count: int) -> None:
        self._unstarted = thread_count
        self._work: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self._finished: queue.Queue[Callable[[], None]] = queue.Queue(_UNCOLLECTED)
        self.fd, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        """Readable when `collect` has something to do."""

    def submit(self, work: Work) -> None:
        self._work.put(work)
        if self._unstarted:
            self._unstarted -= 1
            threading.Thread(target=self._run, daemon=True).start()

    def collect(self) -> None:
        processes.read_available(self.fd)
        for _ in range(self._finished.qsize()):
            self._finished.get()()

    def _run(self) -> None:
        while True:
            self._finished.put(self._work.get()())
            with suppress(BlockingIOError):
                os.write(self._wake, b".")
