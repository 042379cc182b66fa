"""Keeps a process that passes output on from waking for each line of a tight loop."""

import time

_PAUSE_SECONDS = 0.001
_FREE_READS = 16
_WORTHWHILE_BYTES = 16 << 10


class ReadPace:
    """A pause lets lines gather in their pipe. Few reads, and large ones, cost none."""

    def __init__(self) -> None:
        self._owed_until = 0.0

    def after_reading(self, size_bytes: int) -> None:
        if size_bytes < _WORTHWHILE_BYTES:
            now = time.monotonic()
            self._owed_until = max(self._owed_until, now) + _PAUSE_SECONDS
            if self._owed_until - now > _FREE_READS * _PAUSE_SECONDS:
                time.sleep(_PAUSE_SECONDS)
