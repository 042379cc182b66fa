"""A progress bar for long reads. Readers say where they are, and commands say whether that may show."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stepwire.schemas.text import size_text

_QUIET_SECONDS, _REDRAW_SECONDS = 0.7, 0.2
_CELLS = 20
_NEVER = float("inf")


class _Meter:
    def __init__(self) -> None:
        self._draw_at = _NEVER
        self._is_drawn = False

    @contextmanager
    def allowed(self, wanted: bool = True) -> Iterator[None]:
        """Not before a pipe, whose reader may use the terminal too."""
        with suppress(OSError):
            is_ours = os.tcgetpgrp(2) == os.getpgrp() and not stat.S_ISFIFO(os.fstat(1).st_mode)
            if wanted and is_ours and os.environ.get("TERM") != "dumb":
                self._draw_at = time.monotonic() + _QUIET_SECONDS
        try:
            yield
        finally:
            self.make_way(2)
            self._draw_at = _NEVER

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._draw_at

    def show(self, name: str, done_bytes: int, total_bytes: int) -> None:
        if total_bytes and self.is_due:
            self._draw_at, self._is_drawn = time.monotonic() + _REDRAW_SECONDS, True
            share = min(1.0, done_bytes / total_bytes)
            bar = f"[{'#' * round(share * _CELLS):{_CELLS}}] {share:4.0%} of {size_text(total_bytes)}"
            os.write(2, f"\r\x1b[?7l{bar}  {name}\x1b[K\x1b[?7h".encode(errors="replace"))

    def make_way(self, fd: int) -> None:
        """Before anything is written there."""
        if self._draw_at < _NEVER and os.isatty(fd):
            self._draw_at = time.monotonic() + _QUIET_SECONDS
            if self._is_drawn:
                self._is_drawn = False
                os.write(2, b"\r\x1b[K")


meter = _Meter()
