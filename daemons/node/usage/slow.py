"""A source that may hang, on a thread of its own."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 0.1
_HUNG_SECONDS = 5.0


class Slow(Generic[T]):
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._asked_at = 0.0
        self.newest: T | None = None

    def hangs(self, seconds: float) -> bool:
        return bool(self._thread and self._thread.is_alive()) and seconds - self._asked_at > _HUNG_SECONDS

    def ask(self, read: Callable[[], T], seconds: float) -> None:
        """Waits only a moment for the answer, and asks nothing while an earlier call is out."""

        def run() -> None:
            with suppress(Exception):  # our stderr may be the job's
                self.newest = read()

        if not (self._thread and self._thread.is_alive()):
            self._thread, self._asked_at = threading.Thread(target=run, daemon=True), seconds
            with suppress(RuntimeError):  # the user's limit of processes
                self._thread.start()
                self._thread.join(_PATIENCE_SECONDS)
