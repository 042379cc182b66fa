"""Keeps a process that passes output on from waking for each line of a tight loop."""

import time

_FREE_READS = 16
_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.004
_HURRY_SECONDS = 0.1


class ReadPace:
    """A pause lets lines gather in their pipe. Few reads cost none, nor does a writer that fills it."""

    def __init__(self) -> None:
        self._owed_until = self._hurry_until = 0.0

    def after_reading(self, size_bytes: int, pipe_bytes: int) -> None:
        now = time.monotonic()
        if size_bytes * 4 >= pipe_bytes * 3:
            self._hurry_until = now + _HURRY_SECONDS
        elif now >= self._hurry_until:
            seconds = min(_LONGEST_PAUSE_SECONDS, _PAUSE_SECONDS * pipe_bytes / 65536)
            self._owed_until = max(self._owed_until, now) + seconds
            if self._owed_until - now > _FREE_READS * seconds:
                time.sleep(seconds)
