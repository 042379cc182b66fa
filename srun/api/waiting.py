"""Timeouts of blocking calls, and giving them up from another thread."""

import threading
import time
from collections.abc import Callable


class Abandoned(BaseException):
    """Ends a call whose result nobody waits for any more."""


class _Caller(threading.local):
    gone: threading.Event | None = None


caller = _Caller()
"""In a thread that works for another, `gone` is set once that one has stopped waiting."""


def deadline_check(timeout: float | None, subject: str) -> Callable[[str], None]:
    """A callback for waits, which raises TimeoutError once `timeout` seconds have passed."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout

    def check(reason: str = "") -> None:
        if caller.gone and caller.gone.is_set():
            raise Abandoned
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{subject} has not ended within {timeout} s")

    return check
