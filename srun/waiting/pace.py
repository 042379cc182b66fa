"""Doing something ever more rarely, so that days of waiting cost little."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_CPU_SHARE = 0.01
_SHARE_OF_AGE = 0.1
_LONGEST_SECONDS = 600.0


class Pace:
    """A pause is a tenth of the time so far, between two bounds. Costly work stretches the upper one."""

    def __init__(self, shortest_seconds: float, longest_seconds: float) -> None:
        self._shortest, self._longest = shortest_seconds, longest_seconds
        self._began = self._due = time.monotonic()

    @property
    def seconds_left(self) -> float:
        return max(0, self._due - time.monotonic())

    @contextmanager
    def turn(self) -> Iterator[None]:
        used = time.thread_time()
        try:
            yield
        finally:
            now, affordable = time.monotonic(), (time.thread_time() - used) / _CPU_SHARE
            longest = max(self._longest, min(_LONGEST_SECONDS, affordable))
            self._due = now + max(self._shortest, min(longest, (now - self._began) * _SHARE_OF_AGE))
