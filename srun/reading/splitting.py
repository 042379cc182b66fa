"""From one step's deliveries to events, moving the step's mark along with them."""

import time
from collections.abc import Callable, Iterator

from msgspec import Struct

from stepwire.fabric import subscriber as viewing
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.walk import frames_back
from stepwire.fabric.render.lines import whole_characters
from stepwire.fabric.render.remarks import gap_text, remark_on
from stepwire.schemas import frames, limits
from stepwire.schemas.ids import StepKey, is_file, rank_of, stream_kind, task_of
from stepwire.schemas.steps import Outcome, StreamState
from stepwire.srun.needles import Needles
from stepwire.srun.reading.cursors import Mark, Scope, within_line
from stepwire.srun.reading.events import Event, Frame, Gap, Line, Notice, StepEnd, TaskExit
from stepwire.srun.reading.selection import Selection

_MOST_HELD_BYTES = limits.LINE_BYTES + limits.BATCH_BYTES


class OpenLine(Struct):
    """The start of a line."""

    offset: int
    time_ns: int
    data: bytearray
    held_since: float
    newest_ns: int = 0
    worker: int | None = None


def read_back(reader: JournalReader, stream: int, known: StreamState, first: int, since_ns: int) -> OpenLine:
    """What a stream has after its last newline, but not before the offset `first`."""
    line = OpenLine(known.size, 0, bytearray(), time.monotonic())
    for frame in frames_back(reader, stream, known.last_record, known.size):
        if line.offset <= first or len(line.data) > _MOST_HELD_BYTES or frame.time_ns < since_ns:
            break
        if line.data and frame.rank != line.worker:
            break
        data, line.worker = bytes(frame.data), frame.rank
        cut = max(data.rfind(b"\n") + 1, first - frame.offset)
        if cut < len(data):
            line.data[:0] = data[cut:]
            line.newest_ns = line.newest_ns or frame.time_ns
            line.offset, line.time_ns = frame.offset + cut, frame.time_ns
        if cut:
            break
    return line


class Splitter:
    """Whenever it yields an event, the mark and the event's cursor stand just behind that event."""

    def __init__(
        self,
        subscriber: viewing.Subscriber,
        mark: Mark,
        scope: Scope,
        selection: Selection,
        cursor: Callable[[StepKey], str],
    ) -> None:
        self.state = subscriber.state
        self.unfinished: dict[int, OpenLine] = {}
        self.held_bytes = 0
        self.current_stream = 0
        self.replaying = mark.item > 0 or mark.position > mark.start
        """It is passing over what an earlier reader has handed out."""
        self._key = subscriber.key
        self._mark = mark
        self._frames = scope.frames
        self._selection = selection
        self._cursor = cursor
        self._tail_end = subscriber.position
        self._pattern = pattern = selection.pattern
        self._needles = pattern and Needles(pattern)
        if mark.start and not (mark.in_tail or scope.frames):
            self._read_back(subscriber.reader, scope.since_ns)

    def split(self, delivery: viewing.Delivery) -> Iterator[Event]:
        mark, position = self._mark, delivery.position
        self.state = delivery.state
        # What is said of a journal without an end belongs to no record, and one may yet be written there.
        recorded = not (delivery.items and isinstance(delivery.items[-1], viewing.Unfinished))
        for index, item in enumerate(delivery.items):
            self.replaying = recorded and (position, index) < (mark.position, mark.item)
            if self.replaying:
                self._replay(item)
                continue
            if recorded:
                mark.position, mark.item = position, index
            yield from self._lines(item)
            mark.item += recorded
            if event := self._event(item):
                yield event
            if isinstance(item, frames.Output) and (line := self.unfinished.get(item.stream)):
                if len(line.data) > limits.LINE_BYTES:
                    yield from self.release(item.stream)
        if mark.done:
            return
        if mark.in_tail:
            passed = position == self._tail_end
        else:  # a hole is not passed before the record after it has told what is missing
            passed = bool(delivery.time_ns) and delivery.end > mark.position
        if passed:
            mark.start, mark.position, mark.item, mark.in_tail = delivery.end, delivery.end, 0, False
            self.replaying = False

    def release(self, stream: int, *, entirely: bool = False) -> Iterator[Line]:
        """Hands out an unfinished line, as far as its characters are whole unless `entirely`."""
        line = self.unfinished.get(stream)
        if line and (size := len(line.data) if entirely else whole_characters(line.data)):
            data, offset, time_ns = bytes(line.data[:size]), line.offset, line.time_ns
            line.time_ns, line.held_since = line.newest_ns, time.monotonic()
            del line.data[:size]
            self.held_bytes -= size
            self._mark.handed_out[stream] = line.offset = offset + size
            if not line.data:
                del self.unfinished[stream]
            if self._selection.covers_rank(rank := rank_of(stream, line.worker)):
                if not self._pattern or self._pattern.search(data.decode(errors="replace")):
                    yield Line(*self._origin(stream), offset, time_ns, data, self._cursor(self._key), rank)

    def _read_back(self, reader: JournalReader, since_ns: int) -> None:
        if reader.state_at(self._mark.start)[1] != self._mark.start:
            return  # the place has been removed since, and a gap will say so
        for stream, known in self.state.streams.items():
            if not known.ended and self._selection.covers(self.state, stream):
                line = read_back(reader, stream, known, self._mark.handed_out.get(stream, 0), since_ns)
                if line.data:
                    self.unfinished[stream] = line
                    self.held_bytes += len(line.data)

    def _replay(self, item: viewing.Item) -> None:
        if isinstance(item, frames.StreamEnded | viewing.Gap):
            self._take(item.stream)
        elif isinstance(item, frames.Output) and not self._frames:
            if self._selection.covers(self.state, item.stream):
                if self._interrupts(item):
                    self._take(item.stream)
                self._absorb(item)
                if (line := self.unfinished.get(item.stream)) and len(line.data) > _MOST_HELD_BYTES:
                    self._take(item.stream)  # no reader holds this much: its end is still to be replayed

    def _lines(self, item: viewing.Item) -> Iterator[Line]:
        """The lines that this item completes."""
        if isinstance(item, frames.Output):
            if not self._frames and self._selection.covers(self.state, item.stream):
                if self._interrupts(item):
                    yield from self.release(item.stream, entirely=True)
                yield from self._whole_lines(item)
        elif isinstance(item, frames.StreamEnded):
            yield from self.release(item.stream, entirely=True)
            self._mark.handed_out.pop(item.stream, None)
        elif isinstance(item, viewing.Gap):
            yield from self.release(item.stream, entirely=True)
        elif isinstance(item, Outcome | viewing.Unfinished):
            for stream in list(self.unfinished):
                yield from self.release(stream, entirely=True)

    def _interrupts(self, frame: frames.Output) -> bool:
        line = self.unfinished.get(frame.stream)
        return line is not None and line.worker != frame.rank

    def _take(self, stream: int) -> OpenLine | None:
        line = self.unfinished.pop(stream, None)
        self.held_bytes -= len(line.data) if line else 0
        return line

    def _absorb(self, frame: frames.Output) -> tuple[int, int, bytes]:
        """Keeps the frame's unfinished end. Returns the offset, first time and bytes of whole lines."""
        stream, handed_out = frame.stream, self._mark.handed_out
        skip = max(0, handed_out.get(stream, 0) - frame.offset)
        data, offset = bytes(frame.data[skip:]), frame.offset + skip
        cut = data.rfind(b"\n") + 1
        if cut or (skip == len(frame.data) and bytes(frame.data[-1:]) == b"\n"):
            handed_out.pop(stream, None)
        start = self._take(stream) if cut else None
        if cut < len(data):
            if stream not in self.unfinished:
                self.unfinished[stream] = OpenLine(offset + cut, frame.time_ns, bytearray(), time.monotonic())
            self.unfinished[stream].data += data[cut:]
            self.unfinished[stream].newest_ns = frame.time_ns
            self.unfinished[stream].worker = frame.rank
            self.held_bytes += len(data) - cut
        if start:
            return start.offset, start.time_ns, bytes(start.data) + data[:cut]
        return offset, frame.time_ns, data[:cut]

    def _whole_lines(self, frame: frames.Output) -> Iterator[Line]:
        offset, first_ns, body = self._absorb(frame)
        if not body or (self._needles and not self._needles.may_match(body)):
            return
        stream, pattern, rank = frame.stream, self._pattern, rank_of(frame.stream, frame.rank)
        if not self._selection.covers_rank(rank):
            return
        origin, cursor = self._origin(stream), self._cursor(self._key)
        start = 0
        while end := body.find(b"\n", start) + 1:
            if not pattern or pattern.search(body[start : end - 1].decode(errors="replace")):
                after = cursor and within_line(cursor, stream, offset + end)
                yield Line(
                    *origin,
                    offset + start,
                    frame.time_ns if start else first_ns,
                    body[start:end],
                    after,
                    rank,
                )
            start = end

    def _origin(self, stream: int) -> tuple[StepKey, str, int | None, str, str | None]:
        self.current_stream = stream
        known = self.state.streams.get(stream)
        file = (known and known.label or "file") if is_file(stream) else None
        if self.state.is_mixed(stream):
            return self._key, "", None, stream_kind(stream), file
        return self._key, self.state.node_of(stream), task_of(stream), stream_kind(stream), file

    def _event(self, item: viewing.Item) -> Event | None:
        key, state = self._key, self.state
        if isinstance(item, frames.Output):
            rank = rank_of(item.stream, item.rank)
            if (
                self._frames
                and self._selection.covers(state, item.stream)
                and self._selection.covers_rank(rank)
            ):
                origin = self._origin(item.stream)
                return Frame(*origin, item.offset, item.time_ns, bytes(item.data), self._cursor(key), rank)
        elif isinstance(item, viewing.Gap):
            if self._selection.covers(state, item.stream):
                origin, text = self._origin(item.stream), gap_text(state, item)
                return Gap(*origin, item.offset, item.size, item.cause, text, self._cursor(key))
        elif isinstance(item, frames.TaskExited):
            if self._selection.covers_task(state, item.task):
                node = state.node_of_task(item.task)
                return TaskExit(key, node, item.task, item.exit, item.time_ns, self._cursor(key))
        elif isinstance(item, Outcome):
            mark = self._mark
            mark.start, mark.position, mark.item, mark.in_tail = 0, 0, 0, False
            mark.done, mark.handed_out = True, {}
            return StepEnd(key, item, self._cursor(key))
        elif remark := remark_on(state, item):
            lost = isinstance(item, frames.SourceLost)
            kind = item.kind if isinstance(item, frames.Notice) else "lost" if lost else "unfinished"
            return Notice(key, kind, remark, self._cursor(key))
        return None
