"""One output file, which other loggers may append to as well."""

import os
import stat
import time
from collections.abc import Mapping

from stepwire.daemons.host.file_identity import file_identity
from stepwire.daemons.node.echo import Echo
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.text import printable

_PAGE_BYTES = 4096
_RESTART_SECONDS = 3.0


class WriteFailed(StepwireError):
    pass


class OutputFile:
    def __init__(
        self, path: bytes, *, truncate: bool, keep_open: bool, environ: Mapping[str, str] = os.environ
    ) -> None:
        self.path = path
        self.pending = bytearray()
        """What the next `flush` writes."""
        self.in_lines = True
        """False for the bytes of a lone task, which may end anywhere."""
        self._keep_open = keep_open
        self._fd: int | None = None
        self._own_end = 0
        """A size at which the file ends in our own bytes, or in bytes that we have waited for in vain."""
        try:
            status = os.fstat(self._open(os.O_TRUNC if truncate else 0))
        except OSError as error:
            raise WriteFailed(
                f"cannot open the output file {printable(path)}: {error.strerror}; choose another path"
            ) from None
        self._status, self._environ = status, environ
        self._echo: Echo | None = None
        self.regular = stat.S_ISREG(status.st_mode)
        self.identity = file_identity(status)
        self._rest()

    def size(self) -> int:
        try:
            return (os.stat(self.path) if self._fd is None else os.fstat(self._fd)).st_size
        except OSError:
            return 0

    def ends_mid_line(self) -> bool:
        last = self.pending[-1:] or (self._read(size - 1, 1) if (size := self.size()) else b"")
        return last not in (b"", b"\n")

    def left_mid_line(self) -> bool:
        """Whether another writer has paused in mid-line. A write that is under way ends at a page's end."""
        size = self.size() if self.regular else 0
        return size % _PAGE_BYTES != 0 and self._read(size - 1, 1) not in (b"", b"\n")

    def flush(self) -> None:
        """After a failure, `pending` holds exactly what is still to be written."""
        if self.regular and self.in_lines:
            self._await_whole_write()
        self._echo = self._echo or Echo.for_file(self._status, self._environ)
        if self._echo:
            self._echo.note([self.pending], self.size())
        try:
            while self.pending:
                del self.pending[: os.write(self._open(), self.pending)]
                if self.regular:
                    self._own_end = os.lseek(self._open(), 0, os.SEEK_CUR)
            self._rest()
        except OSError as error:
            raise WriteFailed(f"cannot write {printable(self.path)}: {error.strerror}") from None

    def close(self) -> None:
        """Network file systems may report a failed write only now."""
        fd, self._fd = self._fd, None
        try:
            if fd is not None:
                os.close(fd)
        except OSError as error:
            raise WriteFailed(f"cannot write {printable(self.path)}: {error.strerror}") from None

    def missing_part(self, data: bytes, size_before: int) -> bytes:
        """What a killed logger did not get into the file, of a write that began at that size or later."""
        if not self.regular:
            return b""
        found = self._read(size_before, len(data))
        if found == data or self._contains(data, size_before):
            return b""
        if done := self._written_at_end(data, size_before):
            self._own_end = self.size()
            return data[done:]
        done = len(os.path.commonprefix([data, found]))
        # A write cut short ends at the file's end or at a page's. Any other match is another writer's.
        if done == len(found):
            self._own_end = size_before + done
        return data[done:] if done == len(found) or (size_before + done) % _PAGE_BYTES == 0 else data

    def _await_whole_write(self) -> None:
        """SIGKILL cuts a write at a page's end. Its logger comes back for the rest, and must go first."""
        deadline = time.monotonic() + _RESTART_SECONDS
        while (size := self.size()) != self._own_end and self._ends_cut(size):
            if self._lately_written(deadline):
                time.sleep(0.002)
            else:
                self._own_end = size

    def _ends_cut(self, size: int) -> bool:
        return size > 0 and size % _PAGE_BYTES == 0 and self._read(size - 1, 1) not in (b"", b"\n")

    def _lately_written(self, deadline: float) -> bool:
        try:
            age_seconds = time.time() - os.fstat(self._open()).st_mtime
        except OSError:
            return False
        return age_seconds < _RESTART_SECONDS and time.monotonic() < deadline

    def _written_at_end(self, data: bytes, size_before: int) -> int:
        """How much of `data` the file ends in, where another writer got in before that write began."""
        size = self.size()
        if not self._ends_cut(size):  # whole lines at the end may be another writer's, however alike
            return 0
        start = max(size_before, size - len(data))
        end = self._read(start, size - start)
        at = 0
        while not data.startswith(memoryview(end)[at:]):
            at = end.find(b"\n", at) + 1 or len(end)
        return len(end) - at

    def _contains(self, data: bytes, start: int) -> bool:
        stride = max(len(data), 1 << 20)
        return any(data in self._read(at, stride + len(data)) for at in range(start, self.size(), stride))

    def _read(self, offset: int, size: int) -> bytes:
        try:
            with open(self.path if self._fd is None else f"/proc/self/fd/{self._fd}", "rb") as file:
                return os.pread(file.fileno(), size, offset)
        except OSError:
            return b""

    def _open(self, extra_flags: int = 0) -> int:
        if self._fd is None:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | extra_flags
            try:
                self._fd = os.open(self.path, flags, 0o666)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                self._fd = os.open(self.path, flags, 0o666)
        return self._fd

    def _rest(self) -> None:
        if self.regular and not self._keep_open:
            self.close()
