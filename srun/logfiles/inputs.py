"""The bytes of a log: a file that may still grow, a gzip file, or a pipe."""

import codecs
import gzip
import io
import os
import select
import stat
import time
import zlib
from collections import deque

from stepwire.schemas import limits
from stepwire.schemas.errors import NotFound, UsageError
from stepwire.schemas.text import printable
from stepwire.srun.logfiles.sieve import Sieve
from stepwire.srun.meter import meter

STDIN = b"-"
_PIECE_BYTES = limits.MIB
_LONGEST_LABEL_BYTES = 256
_PIPE_SECONDS = 0.02
_SEARCHED_PER_READ = 64
_READ_PER_EXCERPT = 4
_GZIP_MAGIC = b"\x1f\x8b"
_CONVERTERS = {
    (b"\xfd7zXZ\0",): ("packed with xz", "xzcat"),
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): ("packed with bzip2", "bzcat"),
    (b"\x28\xb5\x2f\xfd",): ("packed with zstd", "zstdcat"),
    (b"PK\3\4",): ("a zip archive", "funzip"),
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): ("in UTF-16", "iconv -f utf-16 -t utf-8"),
}
"""Read as they are, such files would seem to show no failure."""


class LogInput:
    """Hands out whole lines with plain line ends, as far as there are any."""

    def __init__(self, path: bytes, channel: int, *, awaited: bool = False) -> None:
        """An `awaited` file need not exist yet."""
        self.path = path
        self.channel = channel
        self.skipped_bytes = 0
        self.searched_bytes = 0
        """Of those that were skipped."""
        self.troubles: list[str] = []
        """What a reader has yet to be told."""
        self.closed = False
        """No more can come, however long we wait."""
        self.seekable = False
        self.found = False
        self._awaited = awaited
        self._raw: io.BufferedReader | None = None
        self._file: io.BufferedIOBase | None = None
        self._is_pipe = False
        self.changed_ns = time.time_ns()
        self._ahead: deque[bytes] = deque()
        self._excerpts: deque[bytes] = deque()
        self._offset = 0
        self._rest = b""
        self._at_start = True
        self._within_line = False
        self._has_line_feed = self._ends_in_return = False
        self._open()
        if not self._is_pipe:
            self._decoded()
            self._release()

    def __del__(self) -> None:
        if self._raw:
            self._raw.close()

    @property
    def name(self) -> str:
        return "stdin" if self.path == STDIN else printable(self.path)

    def anew(self) -> "LogInput":
        """For another reader, from the start. A pipe has only one."""
        return (
            self
            if self._is_pipe or self.path == STDIN
            else LogInput(self.path, self.channel, awaited=self._awaited)
        )

    def skip_to_last(self, size: int, *, keep_errors: bool = False) -> None:
        """What cannot seek is read to its end for this. `keep_errors` spares the parts around errors."""
        file = self._decoded()
        sieve = Sieve(size // _READ_PER_EXCERPT if keep_errors else 0)
        if file and self.seekable:
            start = max(0, file.seek(0, os.SEEK_END) - size)
            file.seek(0)
            while not sieve.is_full and (left := min(start, size * _SEARCHED_PER_READ) - file.tell()):
                if not (data := self._read(wait=True, size=min(left, _PIECE_BYTES))):
                    break
                sieve.add(data)
            self.skipped_bytes = file.seek(start)
            self._rest = b""
            self._release()
        elif file:
            held = 0
            while data := self._read(wait=True):
                self._ahead.append(data)
                held += len(data)
                while held - len(self._ahead[0]) >= size:
                    sieve.add(skipped := self._ahead.popleft())
                    held -= len(skipped)
                    self.skipped_bytes += len(skipped)
        self.searched_bytes, self._excerpts = sieve.searched_bytes, deque(sieve.kept)
        self._at_start, self._within_line = not self.skipped_bytes, bool(self.skipped_bytes)

    def take(self, *, wait: bool) -> bytes:
        """Empty if there is nothing for now. Without `wait`, a pipe is not waited for."""
        if self._excerpts:
            return self._plain(self._excerpts.popleft().replace(b"\0", b"").removeprefix(codecs.BOM_UTF8))
        while data := self._ahead.popleft() if self._ahead else self._read(wait):
            if self._within_line:  # whose label we have not seen
                self._within_line, data = False, data[data.find(b"\n") + 1 :]
            # Blocks that a crash or a truncation has left unwritten read as NUL.
            data = self._rest + data.replace(b"\0", b"")
            cut = data.rfind(b"\n") + 1 or (len(data) if len(data) > limits.LINE_BYTES else 0)
            self._rest = data[cut:]
            if cut:
                return self._plain(data[:cut])
        self._release()
        if self._is_pipe and not self.closed and len(self._rest) < _LONGEST_LABEL_BYTES:
            return b""
        rest, self._rest = self._rest, b""
        return self._plain(rest)

    def finish(self) -> None:
        """Notes what only the end shows."""
        if not self.found:
            self.troubles.append(f"{self.name} cannot be read on this host, or has been removed")
        elif self._ends_in_return and not self._has_line_feed:
            self.troubles.append(
                f"{self.name} has carriage returns and no line feed, so it reads as one progress bar: "
                "if those are lines, pipe it through tr '\\r' '\\n'"
            )

    def _release(self) -> None:
        """An array may have more files than can be open at once. And NFS looks anew at each opening."""
        if self._raw and self.seekable and self.path != STDIN:
            self._offset = self._raw.tell()
            self._raw.close()
            self._raw = self._file = None

    def _plain(self, text: bytes) -> bytes:
        if text and self._at_start:
            self._at_start, text = False, text.removeprefix(codecs.BOM_UTF8)
        if text and not self._has_line_feed:
            self._has_line_feed, self._ends_in_return = b"\n" in text, text.endswith(b"\r")
        return text.replace(b"\r\n", b"\n") if b"\r" in text else text  # one byte is far faster to seek

    def _open(self) -> None:
        try:
            self._raw = open(os.dup(0) if self.path == STDIN else self.path, "rb")
        except OSError as error:
            if not (self._awaited or self.found):
                raise NotFound(f"cannot read {self.name}: {error.strerror}") from None
        else:
            self.found = True
            status = os.fstat(self._raw.fileno())
            self._is_pipe, self.changed_ns = not stat.S_ISREG(status.st_mode), status.st_mtime_ns

    def _decoded(self) -> io.BufferedIOBase | None:
        if self._raw is None:
            self._open()
        if self._raw and not self._file:
            start = self._raw.peek(2)
            for magic, (form, converter) in _CONVERTERS.items():
                if start.startswith(magic) and not self._awaited:
                    raise UsageError(f"{self.name} is {form}: pipe it through `{converter}`")
            packed = start.startswith(_GZIP_MAGIC)
            self._file = gzip.GzipFile(fileobj=self._raw) if packed else self._raw
            self.seekable = not (packed or self._is_pipe)
            if self._offset:
                self._file.seek(self._offset)
        return self._file

    def _read(self, wait: bool, size: int = _PIECE_BYTES) -> bytes:
        file = self._decoded()
        if file is None or self.closed:
            return b""
        if self.seekable and os.fstat(file.fileno()).st_size < file.tell():
            self.troubles.append(f"{self.name} was truncated, and is read from its start again")
            file.seek(0)
        unread = file is self._raw and self._is_pipe and not (wait or self._at_start and not self._rest)
        if unread and not select.select([file], [], [], _PIPE_SECONDS)[0]:
            return b""
        try:
            data = file.read1(size)
        except (OSError, EOFError, zlib.error) as error:
            self.troubles.append(f"{self.name} cannot be read to its end: {printable(str(error))}")
            self.closed = True
            return b""
        self.closed = not (data or self.seekable)
        if meter.is_due and self._raw and not self._is_pipe:
            meter.show(self.name, self._raw.tell(), os.fstat(self._raw.fileno()).st_size)
        return data
