"""The one writer of a step's journal."""

from collections.abc import Sequence

from stepwire.fabric.journal import ledger, records
from stepwire.fabric.journal.disk import Disk
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import SEGMENT_FORMAT, Segment
from stepwire.schemas import limits, wire
from stepwire.schemas.frames import Batch
from stepwire.schemas.ids import StepKey
from stepwire.schemas.steps import Outcome, StepState
from stepwire.schemas.wire import Buffer


class JournalWriter:
    """A write that raises OSError has changed neither the journal nor the state, and can be repeated."""

    def __init__(self, disk: Disk, state: StepState, segment_bytes: int) -> None:
        self.state = state
        self.end = 0
        self.time_ns = 0
        self.size_bytes = 0
        self.unsynced: list[str] = []
        """Closed segments that the caller has yet to sync."""
        self._disk = disk
        self.segment_bytes = segment_bytes
        self._starts: list[int] = []
        self._trimmed_from: int | None = None
        self._records = 0
        self._checkpoint_bytes = 0
        self._torn: tuple[str, int] | None = None
        self.path = ""

    @classmethod
    def recover(cls, disk: Disk, key: StepKey, segment_bytes: int) -> "JournalWriter":
        """Takes up a journal after its last intact record, and cuts back what follows that."""
        reader = JournalReader(disk, key)
        state, end = reader.state_at()
        writer = cls(disk, state, segment_bytes)
        writer.end = end
        for segment in reader.segments():
            if segment.trimmed:
                writer._trimmed_from = writer._trimmed_from or segment.start
                disk.truncate(writer._path(segment), 0)
            elif segment.start >= end:
                disk.remove(writer._path(segment))
            else:
                writer._starts.append(segment.start)
        last = Segment(writer._starts[-1])
        writer.path = writer._path(last)
        disk.truncate(writer.path, last.offset(end))
        writer.unsynced = [writer._path(Segment(start)) for start in writer._starts[:-1]]
        writer.size_bytes = sum(map(disk.size, [*writer.unsynced, writer.path]))
        writer._records = limits.SEGMENT_RECORDS // 2
        return writer

    @property
    def trimmed(self) -> bool:
        return self._trimmed_from is not None

    def begin(self, time_ns: int) -> None:
        self.time_ns = time_ns
        self._start_segment()

    def append(self, batch: Batch, body: Buffer, time_ns: int) -> bytes:
        """Stores an encoded batch as it came. Returns the bytes that precede it in its record."""
        self.time_ns = max(self.time_ns, time_ns)  # searches by time rely on this order
        filled = self.end - self._starts[-1]
        full = filled >= self.segment_bytes or self._records >= limits.SEGMENT_RECORDS
        if full and filled > 4 * self._checkpoint_bytes:
            self._start_segment()
        position = self.end
        head = self._write(ledger.back_links(self.state, batch), body)
        ledger.apply_batch(self.state, batch, position, self.time_ns)
        return head

    def seal(self, outcome: Outcome) -> None:
        self.state.outcome = outcome
        self.time_ns = max(self.time_ns, outcome.ended_ns)
        try:
            self._write((), wire.pack(self.state))
        except OSError:
            self.state.outcome = None
            raise

    def close(self) -> None:
        self._disk.close(self.path)

    def trim(self, quota_bytes: int, pinned_from: int) -> bool:
        """Removes the oldest segments but the first. False if a pin keeps the step over its quota."""
        while self.size_bytes > quota_bytes and len(self._starts) > 2:
            if self._starts[2] > pinned_from:
                return False
            path = self._path(Segment(self._starts[1]))
            try:
                size = self._disk.size(path)
            except FileNotFoundError:
                size = self._starts[2] - self._starts[1]
            else:
                self._drop(self._starts[1], path)
            if path in self.unsynced:
                self.unsynced.remove(path)
            self.size_bytes -= size
            del self._starts[1]
        return True

    def _drop(self, start: int, path: str) -> None:
        if self._trimmed_from is not None:
            self._disk.remove(path)
            return
        marker = self._path(Segment(start, trimmed=True))
        self._disk.rename(path, marker)
        self._trimmed_from = start
        self._disk.truncate(marker, 0)

    def _path(self, segment: Segment) -> str:
        return f"{self.state.info.key.folder}/{segment.name}"

    def _start_segment(self) -> None:
        path = self._path(Segment(self.end))
        body = wire.pack(self.state)
        head = records.record_head(self.end, self.time_ns, (), body)
        self.close()  # first, or another host could see the new segment before the end of this one
        self._append(path, 0, [SEGMENT_FORMAT.header, head, body])
        if self.path:
            self.unsynced.append(self.path)
        self.path = path
        self._starts.append(self.end)
        self._records = 0
        self._checkpoint_bytes = len(head) + len(body)
        self.end += self._checkpoint_bytes
        self.size_bytes += len(SEGMENT_FORMAT.header) + self._checkpoint_bytes

    def _write(self, links: Sequence[int], body: Buffer) -> bytes:
        head = records.record_head(self.end, self.time_ns, links, body)
        self._append(self.path, self.end - self._starts[-1] + len(SEGMENT_FORMAT.header), [head, body])
        self._records += 1
        self.end += len(head) + len(body)
        self.size_bytes += len(head) + len(body)
        return head

    def _append(self, path: str, size_before: int, parts: list[Buffer]) -> None:
        if self._torn:
            self._cut_back(*self._torn)
        try:
            self._disk.append(path, parts)
        except OSError:
            self._torn = path, size_before
            self._cut_back(path, size_before)
            raise

    def _cut_back(self, path: str, size: int) -> None:
        if size:
            self._disk.truncate(path, size)
        else:
            self._disk.remove(path)
        self._torn = None
