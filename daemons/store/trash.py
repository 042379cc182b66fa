"""Removing journals without holding up the hub's loop: a disk can take 8 ms to free one segment."""

import os
import queue
import threading

from stepwire.fabric.journal.disk import LocalDisk, list_folder, remove_folder
from stepwire.fabric.net.sockets import new_token
from stepwire.schemas import limits

_SLOW_BYTES = limits.MIB
_FINISH_SECONDS = 3.0


def _remove(path: str) -> None:
    """As far as that can be done. What stays in the trash is the next hub's."""
    try:
        os.unlink(path)
    except OSError:
        remove_folder(path)


class Trash:
    def __init__(self, root: str) -> None:
        self._root = root
        self._folder = f"{root}/.removed"
        self._waiting: queue.SimpleQueue[tuple[str, int] | None] = queue.SimpleQueue()
        self._taken_bytes = self._freed_bytes = 0
        for name in list_folder(self._folder):  # what a killed hub left
            self._waiting.put((f"{self._folder}/{name}", 0))
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def take(self, name: str, size_bytes: int) -> None:
        """Renames first, so that a reader finds all of a folder or none of it."""
        path, trashed = f"{self._root}/{name}", f"{self._folder}/{new_token():x}"
        try:
            if not os.path.isdir(self._folder):
                os.mkdir(self._folder, 0o700)
            os.rename(path, trashed)
        except OSError:
            _remove(path)  # a full disk may have no room even for a name
            return
        if size_bytes < _SLOW_BYTES or self._taken_bytes - self._freed_bytes >= limits.TRASH_BYTES:
            _remove(trashed)
        else:
            self._taken_bytes += size_bytes
            self._waiting.put((trashed, size_bytes))

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_FINISH_SECONDS)

    def _work(self) -> None:
        while found := self._waiting.get():
            _remove(found[0])
            self._freed_bytes += found[1]


class TrashingDisk(LocalDisk):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.trash = Trash(root)

    def remove(self, path: str) -> None:
        self.close(path)
        try:
            self.trash.take(path, self.size(path))
        except FileNotFoundError:
            return
        super().remove(path)  # if it is still there, this raises why
