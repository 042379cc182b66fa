"""Compressing the journals of finished steps without holding up the hub's loop."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from stepwire.daemons.store.retention import measure
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.journal.records import segments_among
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import StepKey


class Compressor:
    def __init__(self, root: str) -> None:
        self._disk = LocalDisk(root)
        self._thread = ThreadPoolExecutor(1)
        self._sizes: dict[StepKey, Future[int]] = {}

    def add(self, key: StepKey) -> None:
        self._sizes[key] = self._thread.submit(self._compress, key.folder)

    def finished(self) -> dict[StepKey, int]:
        """The new sizes of the steps that are done since the last call."""
        return {key: self._sizes.pop(key).result() for key, size in list(self._sizes.items()) if size.done()}

    def _compress(self, folder: str) -> int:
        with suppress(StepwireError):
            for segment in segments_among(self._disk.names(folder)):
                self._disk.compress(f"{folder}/{segment.name}", sync=True)
        return measure(f"{self._disk.root}/{folder}")[1]
