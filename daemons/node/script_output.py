"""Publishing a batch script's streams by following the files that it writes to."""

import ctypes
import fcntl
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct

from stepwire.daemons.host import processes
from stepwire.daemons.node.checkpoint_file import CheckpointFile
from stepwire.daemons.node.echo import DIRECT, PIPED, RECORD, RING_RECORDS, UNNOTED, records_folder
from stepwire.daemons.node.echo_filter import Chunk, EchoFilter
from stepwire.fabric.journal.disk import list_folder, remove_file, remove_folder
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits
from stepwire.schemas.errors import Malformed
from stepwire.schemas.frames import Notice
from stepwire.schemas.messages import ClaimFiles, FileClaims
from stepwire.schemas.wire import FileFormat

_IN_MODIFY = 2
_POLL_SECONDS = 0.05
_IDLE_AFTER_SECONDS = 60.0
_IDLE_POLL_SECONDS = 1.0
"""Writes from other hosts raise no event."""
_READ_BYTES = limits.MIB
_TAIL_BYTES = 64
_RECORDS_PER_READ = 256
_KEPT_SPANS = 1024
_NEVER = float("inf")
_REPEATS = "has lines that may be shown twice here: the runtime folder was full"


class _Checkpoint(Struct):
    """Saved before anything is published that a successor could not work out from the one before."""

    offset: int
    """How much of the file is judged."""
    size: int = 0
    """How much of the stream that makes."""
    spans: list[tuple[int, int]] = []
    """Offset and length in the file of the stream's newest pieces."""
    through: dict[str, int] = {}
    """For each writer, how many of its records are dealt with."""


_FORMAT: FileFormat[_Checkpoint] = FileFormat("followed", 1, _Checkpoint)


class _ScriptFile:
    def __init__(self, fd: int, start: int, echo_folder: str, published: int) -> None:
        self.fd = fd
        self.folder = records_folder(echo_folder, os.fstat(fd))
        self.ready: deque[memoryview] = deque()
        """The script's bytes that wait for the publisher."""
        self.at_end = False
        self.troubles: set[str] = set()
        self._checkpoints: CheckpointFile | None = None
        try:
            self._checkpoints = CheckpointFile(path := f"{self.folder}/checkpoints")
            self._saved = _FORMAT.loads(self._checkpoints.found, path)
        except (OSError, Malformed):
            self._saved = _Checkpoint(start)
        if published and not self._checkpoints:
            self._complain(_REPEATS)
        self._tail = b""
        self._records_read = dict(self._saved.through)
        self._resume(published)
        self.filter = EchoFilter(self._saved.offset)

    def size(self) -> int:
        try:
            return os.lseek(self.fd, 0, os.SEEK_END)
        except OSError:
            return 0

    def read(self, now: float, limit: float) -> None:
        """Judges the next piece of the file. `limit` is where the file counts as ending for good."""
        start, tail = self.filter.end, self._tail
        size = int(max(0, min(_READ_BYTES, limit - start)))
        try:
            data = os.pread(self.fd, len(tail) + size, start - len(tail))
        except OSError as error:
            self.at_end = True
            self._complain(f"cannot be read ({error.strerror}): the script's later lines may be missing here")
            return
        if not data.startswith(tail) or (not data and self.size() < start):
            self._complain("was truncated: lines that the script wrote just before may be missing here")
            self.filter.start_over()
            self._tail, self.at_end = b"", False
            self._save([], changed=True)
            return
        self._tail, data = data[-_TAIL_BYTES:], data[len(tail) :]
        self.at_end = not data
        self._read_records(now)  # after the bytes, so that none of theirs is missing
        own = self.filter.feed(data, now, last=self.at_end and limit != _NEVER)
        self.ready.extend(memoryview(piece) for _, piece in own)
        judged = self.filter.offset - self._saved.offset
        self._save(own, changed=judged != sum(len(piece) for _, piece in own))

    def _complain(self, text: str) -> None:
        self.troubles.add(f"the job's output file {text}")

    def _resume(self, published: int) -> None:
        saved = self._saved
        if published >= saved.size:  # all since the checkpoint was the script's own
            self._add_span(saved.offset, published - saved.size)
            saved.offset += published - saved.size
            saved.size = published
            return
        missing = saved.size - published
        for offset, length in reversed(saved.spans):
            if wanted := min(length, missing):
                with suppress(OSError):
                    self.ready.appendleft(memoryview(os.pread(self.fd, wanted, offset + length - wanted)))
                missing -= wanted
        if lost := saved.size - published - sum(map(len, self.ready)):
            self._complain(f"has {lost} bytes of the script's that are missing here: their reader was killed")

    def _add_span(self, offset: int, length: int) -> None:
        spans = self._saved.spans
        if spans and sum(spans[-1]) == offset:
            spans[-1] = spans[-1][0], spans[-1][1] + length
        elif length:
            spans.append((offset, length))
            del spans[:-_KEPT_SPANS]

    def _save(self, own: list[tuple[int, bytes]], *, changed: bool) -> None:
        saved = self._saved
        for offset, piece in own:
            self._add_span(offset, len(piece))
            saved.size += len(piece)
        saved.offset = self.filter.offset
        if changed:
            saved.through = {
                writer: chunks[0].number - 1 if chunks else self._records_read[writer]
                for writer, chunks in self.filter.expected.items()
            }
            with suppress(OSError):
                if self._checkpoints:
                    self._checkpoints.save(_FORMAT.dumps(saved))

    def _read_records(self, now: float) -> None:
        with suppress(OSError):
            for writer in list_folder(self.folder):
                if writer.endswith((DIRECT, PIPED)):
                    with open(f"{self.folder}/{writer}", "rb", buffering=0) as file:
                        self._read_writer(writer, file.fileno(), now)
                elif writer == UNNOTED:
                    self._complain(_REPEATS)

    def _read_writer(self, writer: str, fd: int, now: float) -> None:
        count = self._records_read.get(writer, 0)
        ended = False
        if count and not self.filter.expected.get(writer):  # a writer locks its file before its first record
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                ended = True
        chunks: list[Chunk] = []
        room = RING_RECORDS - len(self.filter.expected.get(writer, ()))
        while len(chunks) < room:
            data = os.pread(fd, _RECORDS_PER_READ * RECORD.size, count % RING_RECORDS * RECORD.size)
            before = count
            for number, earliest, length, digest, prefix in RECORD.iter_unpack(
                data[: len(data) - len(data) % RECORD.size]
            ):
                if number <= count:
                    break
                count = number
                chunks.append(
                    Chunk(number, earliest, length, digest, prefix[:length], writer.endswith(PIPED), now)
                )
            if count == before:
                break
        if ended and not chunks:
            remove_file(f"{self.folder}/{writer}")
            self.filter.expected.pop(writer, None)
            del self._records_read[writer]
        else:
            self._records_read[writer] = count
            self.filter.expect(writer, chunks)


def _watch_for_writes(fds: list[int]) -> int | None:
    """None if the user's share of inotify is used up."""
    libc = ctypes.CDLL(None)
    events: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if events < 0:
        return None
    if all(libc.inotify_add_watch(events, b"/proc/self/fd/%d" % fd, _IN_MODIFY) >= 0 for fd in fds):
        return events
    os.close(events)
    return None


class ScriptOutput:
    """A reader of files for a `Source`. It ends the streams that it publishes."""

    def __init__(
        self,
        files: Mapping[int, tuple[int, int]],
        echo_folder: str,
        published: Mapping[int, int] | None = None,
    ) -> None:
        """`files` has what `reopen_for_reading` gave for each stream before the script started.

        Streams that share a file are published as the first of them. A successor gets the same `files`,
        and the size of each stream so far as `published`.
        """
        self._files: dict[int, _ScriptFile] = {}
        for stream, (fd, start) in sorted(files.items()):
            if not any(os.path.sameopenfile(fd, other.fd) for other in self._files.values()):
                self._files[stream] = _ScriptFile(fd, start, echo_folder, (published or {}).get(stream, 0))
        self.streams = list(self._files)
        self.finished = False
        self._events = _watch_for_writes([file.fd for file in self._files.values()])
        self._poll_at = self._grew = 0.0
        self._limits: dict[int, int] = {}
        self._waiting: list[tuple[dict[int, int], Callable[[], None]]] = []
        self._finishing = False
        self._told: set[str] = set()

    @property
    def wake_fd(self) -> int | None:
        return None if self.finished else self._events

    def deadline(self, may_read: bool) -> float:
        if self.finished or not may_read:
            return _NEVER
        files = self._files.values()
        if any(file.ready or not file.at_end for file in files):
            return 0
        return min([self._poll_at, *(f.filter.deadline for f in files)])

    def when_read(self, callback: Callable[[], None]) -> None:
        """Calls back once all that the files hold now is published, as the script's exit must wait for."""
        self._waiting.append((self._sizes(), callback))

    def finish(self) -> None:
        """Something outside the job may write for ever, so the files end where they do now."""
        if not self._finishing:
            self._finishing, self._limits = True, self._sizes()

    def remove_records(self) -> None:
        """Once no successor will be needed."""
        for file in self._files.values():
            remove_folder(file.folder)

    def receive(self, claims: FileClaims) -> None:
        pass

    def pump(self, publisher: Publisher, send: Callable[[ClaimFiles], None], now: float) -> None:
        if self.finished or publisher.room(now) <= 0:
            return
        if self._events is not None:
            processes.read_available(self._events)
        for stream, file in self._files.items():
            if not file.ready:
                file.read(now, self._limits.get(stream, _NEVER))
            if not file.at_end:
                self._grew = now
            self._publish(stream, file, publisher, now)
        idle = self._events is not None or now - self._grew > _IDLE_AFTER_SECONDS
        self._poll_at = now + (_IDLE_POLL_SECONDS if idle else _POLL_SECONDS)
        while self._waiting and self._has_published(self._waiting[0][0]):
            self._waiting.pop(0)[1]()
        if self._finishing and all(file.at_end and not file.ready for file in self._files.values()):
            self.finished = True
            for stream in self._files:
                publisher.end_stream(stream)

    def _publish(self, stream: int, file: _ScriptFile, publisher: Publisher, now: float) -> None:
        while file.troubles:
            if (text := file.troubles.pop()) not in self._told:
                self._told.add(text)
                publisher.add(Notice("output", text, time.time_ns()))
        while file.ready and (room := publisher.room(now)) > 0:
            piece = file.ready.popleft()
            if len(piece) > room:
                file.ready.appendleft(piece[room:])
            publisher.write(stream, piece[:room], time.time_ns())

    def _sizes(self) -> dict[int, int]:
        for file in self._files.values():
            file.at_end = False
        return {stream: file.size() for stream, file in self._files.items()}

    def _has_published(self, sizes: dict[int, int]) -> bool:
        return all(
            not file.ready and (file.at_end or file.filter.offset >= sizes[stream])
            for stream, file in self._files.items()
        )
