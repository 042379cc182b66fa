"""Timeouts of blocking calls."""

import time
from collections.abc import Callable


def deadline_check(timeout: float | None, subject: str) -> Callable[[str], None]:
    """A callback for waits, which raises TimeoutError once `timeout` seconds have passed."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout

    def check(reason: str = "") -> None:
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{subject} has not ended within {timeout} s")

    return check
