"""Syncing journals to disk without holding up the hub's loop."""

from collections.abc import Callable
from functools import partial

from stepwire.daemons.host.background import Background
from stepwire.fabric.journal.disk import LocalDisk

_Done = Callable[[OSError | None], None]


class Syncer:
    """Full segments go to disk early on one thread, so that little is left when a step ends."""

    def __init__(self, disk: LocalDisk) -> None:
        self._disk = disk
        self._early, self._final = Background(1), Background(2)
        self.readers = {each.fd: each.collect for each in (self._early, self._final)}
        """For the loop. They call `done` for what is on disk by now."""

    def sync(self, paths: list[str], done: _Done, *, final: bool) -> None:
        (self._final if final else self._early).submit(partial(self._sync, paths, done))

    def _sync(self, paths: list[str], done: _Done) -> Callable[[], None]:
        failure = None
        for path in paths:
            try:
                self._disk.sync(path)
            except OSError as error:
                failure = error
        return partial(done, failure)
