"""Reading streams backwards along their links, at a cost that ignores the rest of the journal."""

import heapq
from collections.abc import Iterator, Mapping

from msgspec import Struct

from stepwire.fabric.journal.reader import Hole, JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.schemas.frames import Batch, Output
from stepwire.schemas.steps import StreamState


def linked_outputs(record: Record) -> list[tuple[Output, int]]:
    """Each frame of output, with the position of its stream's previous record, or -1."""
    content = record.content()
    frames = content.frames if isinstance(content, Batch) else []
    return list(zip((frame for frame in frames if isinstance(frame, Output)), record.links(), strict=False))


class RecordVisit(Struct, gc=False):
    record: Record
    frames: list[Output]
    """Those of the streams that led here, newest first."""
    begun: list[int]
    """The streams that have no earlier record."""


class HoleVisit(Struct, gc=False):
    position: int
    hole: Hole
    sizes: dict[int, int]
    """For each stream that led here, its size before the hole."""


class BackWalk:
    """Visits the records of some streams, newest first. It steps over holes."""

    def __init__(self, reader: JournalReader, heads: Mapping[int, int], floor: int = 0) -> None:
        """`heads` has the position at which each stream starts its walk. Nothing below `floor` is read."""
        self.streams = set(heads)
        """The caller removes those of which it has had enough."""
        self._reader = reader
        self._floor = floor
        self._waiting: dict[int, set[int]] = {}
        self._heap: list[int] = []
        self._hole_end = -1
        self._before_hole: dict[int, StreamState] = {}
        for stream, position in heads.items():
            self._plan(stream, position)

    def __iter__(self) -> Iterator[RecordVisit | HoleVisit]:
        while self._heap:
            position = -heapq.heappop(self._heap)
            streams = self._waiting.pop(position) & self.streams
            found = self._reader.read(position, backwards=True) if streams else None
            if isinstance(found, Hole):
                yield self._step_over(position, found, streams)
            elif found:
                outputs = [each for each in reversed(linked_outputs(found)) if each[0].stream in streams]
                links = {frame.stream: link for frame, link in outputs}
                for stream, link in links.items():
                    if link < position:
                        self._plan(stream, link)
                begun = [stream for stream, link in links.items() if link < 0]
                yield RecordVisit(found, [frame for frame, _ in outputs], begun)

    def _plan(self, stream: int, position: int) -> None:
        if position >= self._floor:
            if position not in self._waiting:
                heapq.heappush(self._heap, -position)
            self._waiting.setdefault(position, set()).add(stream)

    def _step_over(self, position: int, hole: Hole, streams: set[int]) -> HoleVisit:
        if hole.end != self._hole_end:  # many streams meet the same hole, and this costs a segment
            self._hole_end, self._before_hole = hole.end, self._reader.state_at(position)[0].streams
        earlier = {stream: self._before_hole.get(stream, StreamState()) for stream in sorted(streams)}
        for stream, known in earlier.items():
            if known.last_record < position:
                self._plan(stream, known.last_record)
        return HoleVisit(position, hole, {stream: known.size for stream, known in earlier.items()})


def frames_back(reader: JournalReader, stream: int, position: int, size: int) -> Iterator[Output]:
    """A stream's output before the offset `size`, from the record at `position` back to the first gap."""
    for visit in BackWalk(reader, {stream: position}):
        if isinstance(visit, HoleVisit):
            return
        for frame in visit.frames:
            if frame.offset < size:
                if frame.offset + len(frame.data) != size:
                    return
                size = frame.offset
                yield frame
