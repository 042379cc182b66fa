"""Reading a step's journal, while it is written or long after, whole or damaged."""

from bisect import bisect_left, bisect_right
from contextlib import suppress

from msgspec import Struct

from stepwire.fabric.journal import compressed, ledger, records
from stepwire.fabric.journal.disk import Files
from stepwire.fabric.journal.records import (
    HEADER_BYTES,
    MAGIC,
    OUTAGE_FORMAT,
    SEGMENT_FORMAT,
    Record,
    Segment,
)
from stepwire.schemas import limits
from stepwire.schemas.errors import Malformed, NotFound
from stepwire.schemas.frames import Batch
from stepwire.schemas.ids import StepKey
from stepwire.schemas.steps import Placement, StepState

_BLOCK_BYTES = 64 * limits.KIB
_AHEAD_BYTES = 256 * limits.KIB
"""For a reader that goes straight on. Each read from another host costs a round trip."""
END = 2**62


class Hole(Struct, frozen=True):
    """The records from the position asked for up to `end` are gone."""

    end: int
    cause: str
    """retention, outage or damage."""
    detail: str = ""


class JournalReader:
    def __init__(self, files: Files, key: StepKey) -> None:
        self.key = key
        self._files = files
        self._folder = key.folder
        self._segments: list[Segment] = []
        self._checked: Segment | None = None
        self._block = b""
        self._block_position = 0
        self._among_large = False

    def segments(self) -> list[Segment]:
        self._segments = records.segments_among(self._files.names(self._folder))
        if not self._segments:
            raise NotFound(f"step {self.key} has no journal: it never started, or retention has removed it")
        return self._segments

    def read(self, position: int, *, backwards: bool = False) -> Record | Hole | None:
        """None means that nothing is there yet: the end of the journal, or a record half written."""
        while True:
            if record := self._record_at(position, backwards):
                return record
            before = self._segments
            if self.segments() == before:
                break
        segment = self._segment_at(position)
        if segment and segment.trimmed:
            end = next((each.start for each in before if each.start > position and not each.trimmed), None)
            return Hole(end, "retention") if end else None
        end = self._next_record(segment, position) if segment else None
        end = end or next((each.start for each in before if each.start > position), None)
        if end is None:
            return None
        # The writer may have finished this record, or trimmed the segment, since the first look.
        if self.segments() != before:
            return self.read(position)
        return self._record_at(position, False) or self._hole_before(end)

    def _hole_before(self, end: int) -> Hole:
        path = f"{self._folder}/{Segment(end).outage_name}"
        if marker := self._files.read(path, 0, _BLOCK_BYTES):
            with suppress(Malformed):
                return Hole(end, "outage", OUTAGE_FORMAT.loads(marker, path))
        return Hole(end, "damage")

    def time_at(self, position: int) -> int:
        """When the record at this position was written; 0 if there is none."""
        header = self._header_in_block(position)
        if header is None:
            if not self._segments:
                self.segments()
            self._load(position, HEADER_BYTES)
            header = self._header_in_block(position)
        return header[1] if header else 0

    def position_before(self, time_ns: int) -> int:
        """A position from which on lies all that was written since that time."""
        starts = [segment.start for segment in self.segments() if not segment.trimmed]
        index = bisect_left(starts, time_ns, key=lambda start: self.time_at(start) or END)
        return starts[index - 1] if index else 0

    def state_at(self, stop: int = END) -> tuple[StepState, int]:
        """The state after all records before `stop`, and where those end. Reads one segment."""
        state, position = self._checkpoint_before(stop)
        reached = position
        while position < stop and (found := self.read(position)):
            position = found.end
            if isinstance(found, Record):
                reached = position
                content = found.content()
                if isinstance(content, Batch):
                    ledger.apply_batch(state, content, found.position, found.time_ns)
                else:
                    state = content
            elif position == stop and found.cause != "damage" and (record := self._record_at(stop, False)):
                if isinstance(content := record.content(), StepState):
                    return content, stop  # trimmed while we read, but nothing from `stop` on is gone
        return state, reached

    def _checkpoint_before(self, stop: int) -> tuple[StepState, int]:
        for segment in reversed(self.segments()):
            if segment.start <= stop and (record := self._record_at(segment.start, False)):
                if isinstance(state := record.content(), StepState):
                    return state, segment.start
        # The first checkpoint is damaged. Any later one still says what the step is.
        position = 0
        while found := self.read(position):
            position = found.end
            if isinstance(found, Record) and isinstance(later := found.content(), StepState):
                placements: list[Placement] = later.placements()
                return ledger.first_state(later.info, placements), 0
        raise Malformed(f"the journal of step {self.key} has no readable record")

    def _segment_at(self, position: int) -> Segment | None:
        index = bisect_right(self._segments, Segment(position, True))
        return self._segments[index - 1] if index else None

    def _header_in_block(self, position: int) -> tuple[int, int, int] | None:
        start = position - self._block_position
        header = records.peek(self._block, start) if start >= 0 else None
        return header if header and header[0] == position else None

    def _record_at(self, position: int, backwards: bool) -> Record | None:
        start = position - self._block_position
        if start >= 0 and (found := records.parse(self._block, start)) and found.position == position:
            return found
        ahead = _AHEAD_BYTES if 0 < start <= len(self._block) and not backwards else _BLOCK_BYTES
        header = self._header_in_block(position)
        if header is None:
            if self._among_large:
                self._load(position, HEADER_BYTES)
            else:
                self._load(position, ahead, _BLOCK_BYTES * 7 // 8 if backwards else 0)
            header = self._header_in_block(position)
        record = None
        if header:
            size = header[2]
            self._among_large = size + HEADER_BYTES > _BLOCK_BYTES
            if position + size > self._block_position + len(self._block):
                self._load(position, size + HEADER_BYTES if self._among_large else ahead)
            record = records.parse(self._block, position - self._block_position)
        if record is None or record.position != position:
            self._block = b""  # an unfinished end may be cut back and written anew
            return None
        if self._among_large:
            self._block, self._block_position = self._block[record.end - self._block_position :], record.end
        return record

    def _load(self, position: int, size: int, before: int = 0) -> None:
        segment = self._segment_at(position)
        self._block = b""
        if segment and not segment.trimmed:
            self._block_position = max(segment.start, position - before)
            self._block = self._read_segment(segment, self._block_position, size)

    def _read_segment(self, segment: Segment, position: int, size: int) -> bytes:
        path = f"{self._folder}/{segment.name}"
        if segment != self._checked:
            if not (start := self._files.read(path, 0, 40)).startswith(SEGMENT_FORMAT.header):
                compressed.FORMAT.check_version(start, path)  # a refusal names our newest version
            self._checked = segment
        return self._files.read(path, segment.offset(position), size)

    def _next_record(self, segment: Segment, position: int) -> int | None:
        """Finds the first intact record after a damaged one. Each names its own position."""
        position += 1
        while len(block := self._read_segment(segment, position, limits.READ_BYTES)) >= HEADER_BYTES:
            start = block.find(MAGIC)
            while start >= 0:
                header = records.peek(block, start)
                if header and header[0] == position + start and self._record_at(header[0], False):
                    return header[0]
                start = block.find(MAGIC, start + 1)
            position += len(block) - HEADER_BYTES + 1
        return None
