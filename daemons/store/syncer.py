"""Syncing journals to disk without holding up the hub's loop."""

import os
import queue
import threading
from collections.abc import Callable

from stepwire.daemons.host import processes
from stepwire.fabric.journal.disk import LocalDisk

_Done = Callable[[OSError | None], None]


class Syncer:
    """Full segments go to disk early on one thread, so that little is left when a step ends."""

    def __init__(self, disk: LocalDisk) -> None:
        self._disk = disk
        self._early: queue.SimpleQueue[tuple[list[str], _Done]] = queue.SimpleQueue()
        self._final: queue.SimpleQueue[tuple[list[str], _Done]] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[tuple[_Done, OSError | None]] = queue.SimpleQueue()
        self.fd, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for work in (self._early, self._final, self._final):
            threading.Thread(target=self._work, args=[work], daemon=True).start()

    def sync(self, paths: list[str], done: _Done, *, final: bool) -> None:
        (self._final if final else self._early).put((paths, done))

    def collect(self) -> None:
        """Calls `done` for what is on disk by now."""
        processes.read_available(self.fd)
        while not self._finished.empty():
            done, error = self._finished.get()
            done(error)

    def _work(self, work: "queue.SimpleQueue[tuple[list[str], _Done]]") -> None:
        while True:
            paths, done = work.get()
            failure = None
            for path in paths:
                try:
                    self._disk.sync(path)
                except OSError as error:
                    failure = error
            self._finished.put((done, failure))
            try:
                os.write(self._wake, b".")
            except BlockingIOError:
                pass
