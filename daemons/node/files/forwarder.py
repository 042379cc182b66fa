"""Publishing node-local files as streams of a step. It polls, since NFS sends no change events."""

import glob
import os
import re
import resource
import stat
import time
from collections.abc import Callable, Iterator, Mapping

from stepwire.daemons.node.files.followed_file import FollowedFile, open_regular
from stepwire.daemons.node.files.ray_logs import RaySessions, log_filter
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits
from stepwire.schemas.frames import FileNamed, Notice
from stepwire.schemas.ids import file_stream
from stepwire.schemas.messages import ClaimFiles, FileClaims
from stepwire.schemas.specs import Forwarding

_SCAN_SECONDS = 0.1
_ASK_AGAIN_SECONDS = 1.0
_FORGET_SECONDS = 60.0
_READ_BYTES = 128 * limits.KIB
_LAST_ROUNDS = 3
_FILE_CLOCK_LAG_NS = 30_000_000
_CLAIMS_PER_MESSAGE = 1024
_ESCAPED = re.compile(rb"\[[*?\[]\]")


def _label(pattern: bytes | None, path: bytes) -> str:
    """The path from where the pattern's wildcards begin."""
    pattern = pattern or glob.escape(path)
    parts = [part for part in _ESCAPED.sub(b"_", pattern).split(b"/") if part]
    fixed = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    name = b"/".join([part for part in path.split(b"/") if part][fixed:])
    return name.decode(errors="backslashreplace")


class Forwarder:
    """Make it before the tasks start: what the files hold by then is left out."""

    wake_fd = None

    def __init__(
        self,
        forwarding: Forwarding,
        job: int,
        environment: Mapping[bytes, bytes],
        home: str,
        root: bytes = b"",
        started_ns: int | None = None,
    ) -> None:
        """For tasks that run already: where their file system is, and when they started."""
        self._forwarding = forwarding
        self._root = root
        self._late = started_ns is not None
        self._started_ns = (started_ns or time.time_ns()) - _FILE_CLOCK_LAG_NS
        self._ray = RaySessions(job, environment, root) if forwarding.ray else None
        self._state_folder = os.fsencode(home) + b"/"
        self._files: dict[tuple[int, int], FollowedFile] = {}
        self._ignored = set(forwarding.never)
        self._open_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._open_files = 0
        self._streams = 0
        self._scan_at = self._ask_at = 0.0
        self._last_rounds: int | None = None
        self._end_sizes: dict[FollowedFile, int] = {}
        self._overflowed = self._overflow_told = False
        self._discover(time.monotonic(), at_start=not self._late)

    @property
    def finished(self) -> bool:
        return self._last_rounds is not None and self._last_rounds < 0

    def deadline(self, may_read: bool) -> float:
        reading = may_read and any(file.unread and file.claim == "mine" for file in self._files.values())
        return float("inf") if self.finished else 0 if reading else self._scan_at

    def finish(self) -> None:
        if self._last_rounds is None:
            self._last_rounds, self._scan_at = _LAST_ROUNDS, 0

    def receive(self, claims: FileClaims) -> None:
        for file in self._files.values():
            if file.claim == "asked" and file.identity in claims.granted:
                file.claim = "mine"
                if mark := claims.granted[file.identity]:
                    file.take_over(mark)
            elif file.claim == "asked" and file.identity in claims.never:
                file.claim, file.unread = "never", False
            elif file.claim == "asked" and file.identity in claims.busy:
                file.claim = "busy"
            elif file.claim == "releasing" and file.identity in claims.released:
                file.claim = "none"
        if self._last_rounds is not None:
            self._scan_at = 0

    def pump(self, publisher: Publisher, send: Callable[[ClaimFiles], None], now: float) -> None:
        if self.finished:
            return
        if now >= self._scan_at:
            if self._last_rounds is None:
                self._scan(publisher, now)
            else:
                self._wind_up(publisher, now)
            self._scan_at = now + max(_SCAN_SECONDS, 10 * (time.monotonic() - now))
            self._ask(publisher, send, now)
        waiting: set[bytes] = set()
        for file in self._files.values():
            # A rotated file is read to its end before the one that took its name.
            if file.unread and file.claim == "mine" and file.first_path not in waiting:
                if (room := publisher.room(now)) <= 0:
                    break
                self._read(file, publisher, min(room, _READ_BYTES))
            if file.unread and file.claim in ("mine", "asked"):
                waiting.add(file.first_path)

    def _matches(self, now: float) -> Iterator[tuple[bytes, bytes | None]]:
        for pattern in [self._root + each for each in self._forwarding.globs]:
            yield from ((path, pattern) for path in sorted(glob.iglob(pattern, recursive=True)))
        if self._ray:
            yield from ((path, None) for path in self._ray.log_files(now))

    def _discover(self, now: float, *, at_start: bool = False) -> set[tuple[int, int]]:
        present = set()
        for path, pattern in self._matches(now):
            try:
                status = os.stat(path)
            except OSError:
                continue
            inode = status.st_ino, status.st_dev
            present.add(inode)
            if known := self._files.get(inode):
                if known.fd is None and known.path != path and not known.status_by_name():
                    self._rename(known, path, pattern)
            elif stat.S_ISREG(status.st_mode) and inode not in self._ignored:
                # A Ray session may turn out to be ours long after an earlier attempt has written to it.
                older = (self._late or pattern is None) and status.st_mtime_ns < self._started_ns
                self._follow(path, pattern, status if at_start or older else None)
        return present

    def _rename(self, file: FollowedFile, path: bytes, pattern: bytes | None) -> None:
        if file.is_replaced_by(path):
            file.first_path, file.label = path, _label(pattern, path)
            file.ray_log = None if pattern else log_filter(path)

    def _follow(self, path: bytes, pattern: bytes | None, before: os.stat_result | None) -> None:
        if len(self._files) >= limits.FILES_PER_NODE:
            self._overflowed = True
        elif (
            not os.path.realpath(path.removeprefix(self._root)).startswith(self._state_folder)
            and (fd := open_regular(path)) is not None
        ):
            ray_log = None if pattern else log_filter(path)
            file = FollowedFile(path, _label(pattern, path), fd, ray_log)
            if before:
                file.leave_out(before)
            if self._open_files >= self._open_limit or file.inode in self._files:
                file.close()  # it is opened for each read instead
            self._open_files += file.fd is not None
            self._files.setdefault(file.inode, file)

    def _scan(self, publisher: Publisher, now: float) -> None:
        present = self._discover(now)
        for file in list(self._files.values()):
            if file.claim != "never":
                file.look(now, last=self._last_rounds is not None)
            gone = file.inode not in present and now - file.changed > _FORGET_SECONDS
            if gone and not (file.unread and file.claim != "busy") and not self._has_a_name(file):
                self._drop(file, publisher)
        if self._overflowed and not self._overflow_told:
            self._overflow_told = True
            text = (
                f"more than {limits.FILES_PER_NODE} files match on one node: further ones are not forwarded"
            )
            publisher.add(Notice("files", text, time.time_ns()))

    def _has_a_name(self, file: FollowedFile) -> bool:
        """A file that was moved away may get a matching name again, and must not be read twice then."""
        status = file.status()
        return status is not None and status.st_nlink > 0

    def _drop(self, file: FollowedFile, publisher: Publisher) -> None:
        if file.claim == "mine":
            file.claim = "releasing"
        elif file.claim != "releasing":
            self._end_stream(file, publisher)
            self._open_files -= file.fd is not None
            file.close()
            del self._files[file.inode]

    def _wind_up(self, publisher: Publisher, now: float) -> None:
        """Reads, hands back, and looks again: another node may have written while the file was ours."""
        assert self._last_rounds is not None
        files = self._files.values()
        if any(
            file.claim in ("asked", "releasing") or (file.unread and file.claim == "mine") for file in files
        ):
            return
        if mine := [file for file in files if file.claim == "mine"]:
            for file in mine:
                file.claim = "releasing"
            return
        self._scan(publisher, now)
        for file in files:
            if file.claim == "busy" and self._last_rounds == _LAST_ROUNDS:
                file.claim = "none"
        wanted = [file for file in files if file.unread and file.claim == "none"]
        self._end_sizes = {file: status.st_size for file in wanted if (status := file.status())}
        self._last_rounds = self._last_rounds - 1 if wanted else -1
        if self.finished:
            for file in files:
                self._end_stream(file, publisher)

    def _ask(self, publisher: Publisher, send: Callable[[ClaimFiles], None], now: float) -> None:
        if self.finished:
            return
        files = self._files.values()
        fresh = [file for file in files if file.unread and file.claim == "none"]
        if now >= self._ask_at:
            self._ask_at = now + _ASK_AGAIN_SECONDS
            again = ("asked", "busy") if self._last_rounds is None else ("asked",)
            fresh += [file for file in files if file.claim in again]
        for file in fresh:
            file.claim = "asked"
        releasing = [file for file in files if file.claim == "releasing"]
        for start in range(0, max(len(fresh), len(releasing)), _CLAIMS_PER_MESSAGE):
            part = slice(start, start + _CLAIMS_PER_MESSAGE)
            marks = {file.identity: file.mark() for file in releasing[part]}
            send(ClaimFiles(publisher.step, publisher.source, [file.identity for file in fresh[part]], marks))

    def _read(self, file: FollowedFile, publisher: Publisher, size: int) -> None:
        data, restarted = file.read(size)
        if file.vanished:
            file.vanished = False
            text = f"file {file.label} was removed before it was read to its end: raise `ulimit -Hn`"
            publisher.add(Notice("files", text, time.time_ns()))
        if restarted and file.mid_line:
            self._end_stream(file, publisher)
        for label, piece in file.ray_log.feed(data) if file.ray_log else [(file.label, data)]:
            self._publish(file, label, piece, publisher)
        if self._last_rounds is not None:
            # Something outside the step may write for ever, so the end has to stand still.
            status = None if file in self._end_sizes else file.status()
            end = self._end_sizes.setdefault(file, status.st_size if status else 0)
            file.unread = file.unread and file.offset < end
            if not file.unread:
                self._scan_at = 0

    def _publish(self, file: FollowedFile, label: str, data: bytes, publisher: Publisher) -> None:
        if not data:
            return
        if file.stream is not None and label != file.stream_label:
            publisher.end_stream(file.stream)
            file.stream = None
        if file.stream is None:
            if self._streams >= limits.FILES_PER_NODE:
                self._overflowed = True
                return
            file.stream, file.stream_label = file_stream(publisher.source, self._streams), label
            self._streams += 1
            publisher.add(FileNamed(file.stream, file.path.removeprefix(self._root), label))
        publisher.write(file.stream, data, time.time_ns(), _READ_BYTES)
        file.mid_line = not data.endswith(b"\n")

    def _end_stream(self, file: FollowedFile, publisher: Publisher) -> None:
        if file.ray_log:
            self._publish(file, file.ray_log.label, file.ray_log.rest(), publisher)
        if file.stream is not None:
            publisher.end_stream(file.stream)
            file.stream = None
