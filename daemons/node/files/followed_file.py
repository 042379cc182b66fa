"""One forwarded file, followed by its inode through renames, truncation and deletion."""

import os
import stat

from xxhash import xxh3_64_intdigest

from stepwire.daemons.host.file_identity import file_identity
from stepwire.daemons.node.files.ray_logs import MonitorLog, WorkerLog
from stepwire.schemas.messages import FileMark

_SEAM_BYTES = 256


def open_regular(path: bytes) -> int | None:
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
    try:
        try:
            # If our read set the access time, a rewrite in the same clock tick would look like `touch`.
            fd = os.open(path, flags | os.O_NOATIME)
        except PermissionError:
            fd = os.open(path, flags)  # only its owner may ask for that
    except OSError:
        return None
    if stat.S_ISREG(os.fstat(fd).st_mode):
        return fd
    os.close(fd)
    return None


class FollowedFile:
    def __init__(self, path: bytes, label: str, fd: int, ray_log: WorkerLog | MonitorLog | None) -> None:
        status = os.fstat(fd)
        self.path = self.first_path = path
        self.label = label
        self.ray_log = ray_log
        self.inode = status.st_ino, status.st_dev
        self.identity = file_identity(status)
        self.fd: int | None = fd
        self.claim = "none"
        """none, asked, mine, busy, releasing or never."""
        self.offset = 0
        self.unread = False
        self.vanished = False
        """It went away with unread bytes, while there was no descriptor to hold it by."""
        self.changed = 0.0
        self.stream: int | None = None
        self.stream_label = ""
        self.mid_line = False
        self._seam = b""
        """The bytes before `offset`. If they change, the file was truncated and has grown again."""
        self._seen = (0, 0)
        self._inherited: tuple[int, int] | None = None
        """Size and time of what the file held when the step began, until either changes."""
        self._rewritten = False

    def leave_out(self, status: os.stat_result) -> None:
        self.skip_to(status.st_size)
        self._inherited = (status.st_size, status.st_mtime_ns) if status.st_size else None

    def skip_to(self, offset: int) -> None:
        self.offset = offset
        self._seam = self._bytes_before(offset)
        if self.ray_log and offset:
            self.ray_log.feed(self._read(0, min(offset, 4096)).rpartition(b"\n")[0] + b"\n")

    def take_over(self, mark: FileMark) -> None:
        """Goes on where the reader before stopped, if this is still the file that it read."""
        if mark.offset > self.offset and xxh3_64_intdigest(self._bytes_before(mark.offset)) == mark.digest:
            self.skip_to(mark.offset)

    def mark(self) -> FileMark:
        return FileMark(self.offset, xxh3_64_intdigest(self._seam))

    def look(self, now: float, *, last: bool = False) -> None:
        """Sets `unread` if there may be something new."""
        status = self.status()
        if status and self._inherited:
            self._notice_rewrite(status, last)
        if status and (seen := (status.st_size, status.st_mtime_ns)) != self._seen:
            self._seen, self.changed = seen, now
            self.unread = status.st_size != self.offset or self._bytes_before(self.offset) != self._seam

    def _notice_rewrite(self, status: os.stat_result, last: bool) -> None:
        """A second run of a program may replace the file with the very same bytes."""
        assert self._inherited
        size, written_ns = self._inherited
        if status.st_size < size:  # by the time it is read, it may look as it did before
            self._inherited, self.offset, self._seam = None, 0, b""
        elif status.st_size > size:
            self._inherited = None
        elif not self._rewritten and status.st_mtime_ns == status.st_atime_ns:  # only touched
            self._inherited = size, status.st_mtime_ns
        elif status.st_mtime_ns != written_ns:
            # An append sets the time before the size, so one look proves nothing while tasks run.
            if self._rewritten or last:
                self._inherited, self.offset, self._seam, self._seen = None, 0, b"", (0, 0)
            self._rewritten = True

    def is_replaced_by(self, path: bytes) -> bool:
        """For a file that is not kept open: whether its inode has gone to a new file of that name."""
        self.path = path
        return self._bytes_before(self.offset) != self._seam or not self.offset

    def status(self) -> os.stat_result | None:
        if self.fd is not None:
            try:
                return os.fstat(self.fd)
            except OSError:
                return None
        return self.status_by_name() or self._find_renamed()

    def status_by_name(self) -> os.stat_result | None:
        return self._stat_by_name(self.path)

    def read(self, size: int) -> tuple[bytes, bool]:
        """The next bytes, and whether the file has started over."""
        data = self._read(self.offset - len(self._seam), len(self._seam) + size)
        restarted = not data.startswith(self._seam) and self.status() is not None
        if restarted:
            self.offset, self._seam = 0, b""
            data = self._read(0, size)
        fresh = data[len(self._seam) :]
        if not data and self.fd is None and self.status() is None:
            self.vanished = self.offset < self._seen[0]
        self.offset += len(fresh)
        self._seam = data[-_SEAM_BYTES:] if fresh else self._seam
        self.unread = len(fresh) == size
        return fresh, restarted

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def _bytes_before(self, offset: int) -> bytes:
        return self._read(max(0, offset - _SEAM_BYTES), min(offset, _SEAM_BYTES)) if offset else b""

    def _read(self, offset: int, size: int) -> bytes:
        fd = self.fd if self.fd is not None else open_regular(self.path) if self.status() else None
        try:
            return b"" if fd is None else os.pread(fd, size, offset)
        except OSError:
            return b""
        finally:
            if fd is not None and self.fd is None:
                os.close(fd)

    def _stat_by_name(self, path: bytes) -> os.stat_result | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status if (status.st_ino, status.st_dev) == self.inode else None

    def _find_renamed(self) -> os.stat_result | None:
        try:
            with os.scandir(os.path.dirname(self.path)) as entries:
                for entry in entries:
                    if entry.inode() == self.inode[0] and (status := self._stat_by_name(entry.path)):
                        self.path = entry.path
                        return status
        except OSError:
            pass
        return None
