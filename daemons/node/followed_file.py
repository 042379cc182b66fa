"""One forwarded file, followed by its inode through renames, truncation and deletion."""

import os
import stat

from xxhash import xxh3_64_intdigest

from stepwire.daemons.file_identity import file_identity
from stepwire.daemons.node.ray_logs import WorkerLog
from stepwire.schemas.messages import FileMark

_SEAM_BYTES = 256


def open_regular(path: bytes) -> int | None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return None
    if stat.S_ISREG(os.fstat(fd).st_mode):
        return fd
    os.close(fd)
    return None


class FollowedFile:
    def __init__(self, path: bytes, label: str, fd: int, worker_log: WorkerLog | None) -> None:
        status = os.fstat(fd)
        self.path = self.first_path = path
        self.label = label
        self.worker_log = worker_log
        self.inode = status.st_ino, status.st_dev
        self.identity = file_identity(status)
        self.fd: int | None = fd
        self.claim = "none"
        """none, asked, mine, busy, releasing or never."""
        self.offset = 0
        self.unread = False
        self.changed = 0.0
        self.stream: int | None = None
        self.stream_label = ""
        self.mid_line = False
        self._seam = b""
        """The bytes before `offset`. If they change, the file was truncated and has grown again."""
        self._seen = (0, 0)

    def skip_to(self, offset: int) -> None:
        self.offset = offset
        self._seam = self._bytes_before(offset)
        if self.worker_log and offset:
            self.worker_log.feed(self._read(0, min(offset, 4096)).rpartition(b"\n")[0] + b"\n")

    def take_over(self, mark: FileMark) -> None:
        """Goes on where the reader before stopped, if this is still the file that it read."""
        if mark.offset > self.offset and xxh3_64_intdigest(self._bytes_before(mark.offset)) == mark.digest:
            self.skip_to(mark.offset)

    def mark(self) -> FileMark:
        return FileMark(self.offset, xxh3_64_intdigest(self._seam))

    def look(self, now: float) -> None:
        """Sets `unread` if there may be something new."""
        status = self.status()
        if status and (seen := (status.st_size, status.st_mtime_ns)) != self._seen:
            self._seen, self.changed = seen, now
            self.unread = status.st_size != self.offset or self._bytes_before(self.offset) != self._seam

    def status(self) -> os.stat_result | None:
        if self.fd is not None:
            try:
                return os.fstat(self.fd)
            except OSError:
                return None
        return self._stat_by_name(self.path) or self._find_renamed()

    def read(self, size: int) -> tuple[bytes, bool]:
        """The next bytes, and whether the file has started over."""
        data = self._read(self.offset - len(self._seam), len(self._seam) + size)
        restarted = not data.startswith(self._seam) and self.status() is not None
        if restarted:
            self.offset, self._seam = 0, b""
            data = self._read(0, size)
        fresh = data[len(self._seam) :]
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
