"""The caller's stdout and stderr as sinks."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from stepwire.daemons.node.echo import Echo
from stepwire.daemons.node.pipes import enlarge
from stepwire.fabric.journal.disk import write_all
from stepwire.fabric.render.lines import LineSink, Sink
from stepwire.fabric.render.terminal import TerminalSink
from stepwire.schemas import limits
from stepwire.schemas.wire import Buffer
from stepwire.srun.meter import meter

_BUSY_BYTES = 64 * limits.KIB


def _same_place(first: int, second: int) -> bool:
    try:
        return os.path.samestat(os.fstat(first), os.fstat(second))
    except OSError:
        return False


def _rows(fd: int) -> int:
    try:
        return os.get_terminal_size(fd).lines or 24
    except OSError:
        return 24


class Screen:
    """If both descriptors lead to one place, they share a sink, so that neither tears the other's lines."""

    def __init__(self, on_error: Callable[[int, OSError], None]) -> None:
        """`on_error` hears of the first failed write to a descriptor. Later ones are dropped."""
        self._on_error = on_error
        self._broken: set[int] = set()
        self._enlarged: set[int] = set()
        self._echoes: dict[int, Echo | None] = {}
        self.shared = _same_place(1, 2)
        self.stdout = self._sink(1)
        self.stderr = self.stdout if self.shared else self._sink(2)
        self.line_end = b"\n"

    def say(self, text: str) -> None:
        self.stderr.remark(text.encode(errors="backslashreplace") + self.line_end)

    def close(self) -> None:
        self.stdout.close()
        self.stderr.close()

    def _sink(self, fd: int) -> Sink:
        if os.isatty(fd) and os.environ.get("TERM") != "dumb":
            return TerminalSink(partial(self._write, fd), partial(_rows, fd))
        return LineSink(partial(self._write, fd))

    def _write(self, fd: int, parts: Sequence[Buffer]) -> None:
        if fd in self._broken:
            return
        meter.make_way(fd)
        if len(parts[-1]) > _BUSY_BYTES and fd not in self._enlarged:
            self._enlarged.add(fd)
            enlarge(fd)
        if fd not in self._echoes:
            self._echoes[fd] = Echo.for_descriptor(fd, os.environ)
        if echo := self._echoes[fd]:
            echo.note(parts)
        try:
            write_all(fd, parts)
        except OSError as error:
            self._broken.add(fd)
            self._on_error(fd, error)


def die_of_broken_pipe(fd: int, error: OSError) -> None:
    """What a viewer does when its reader has gone: end quietly, as `cat` would."""
    if isinstance(error, BrokenPipeError):
        os._exit(128 + signal.SIGPIPE)
    raise error


@contextmanager
def raw_terminal(wanted: bool) -> Iterator[bool]:
    if not (wanted and os.isatty(0)):
        yield False
        return
    import termios
    import tty

    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield True
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, saved)
