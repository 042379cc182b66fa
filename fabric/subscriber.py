"""The viewing end: hands out a step's records once and in order, and says exactly what is missing.

Late join, a dropped publication and a restarted collector all look the same here: the journal ends
beyond our position, so we read from the journal.
"""

from collections import deque
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from stepwire.fabric.journal import ledger, records
from stepwire.fabric.journal.reader import END, Hole, JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.fabric.journal.tail import Tail
from stepwire.schemas.frames import (
    Batch,
    Frame,
    Heartbeat,
    Notice,
    Output,
    SourceLost,
    StreamEnded,
    TaskExited,
    Usage,
)
from stepwire.schemas.ids import COLLECTOR, STDERR, STDOUT, task_of, task_stream
from stepwire.schemas.steps import Outcome, StepState
from stepwire.schemas.wire import Buffer, Codec

_HEARTBEAT: Codec[Heartbeat] = Codec(Heartbeat)


class Gap(Struct, frozen=True):
    """Bytes of a stream that this viewer will never get."""

    stream: int
    offset: int
    size: int | None
    """None if the stream was cut, so that nobody knows how much more there was."""
    cause: str
    """retention, outage, damage or cut."""
    detail: str = ""


class Outages:
    """Explains why a stream's offsets jump where the journal itself has no hole."""

    def __init__(self, notices: Iterable[Notice]) -> None:
        self.reasons: dict[int | None, str] = {}
        """The newest for each task. None stands for all."""
        for notice in notices:
            self.note(notice)

    def note(self, notice: Notice) -> None:
        if notice.kind == "outage" and notice.tasks:
            self.reasons.update(dict.fromkeys(notice.tasks, notice.text))
        elif notice.kind == "outage":
            self.reasons = {None: notice.text}

    def gap(self, stream: int, start: int, end: int) -> Gap:
        reason = self.reasons.get(task_of(stream), self.reasons.get(None))
        return Gap(stream, start, end - start, "damage" if reason is None else "outage", reason or "")


class Unfinished(Struct, frozen=True):
    """Nobody writes this journal any more, and it has no end record."""


Item = Frame | Gap | Outcome | Unfinished


class Delivery(Struct, gc=False):
    """What one record means to a viewer. Without items, it only says that time has passed."""

    state: StepState
    """Up to date with this record. The subscriber goes on changing it."""
    position: int
    end: int
    """The position to resume from."""
    time_ns: int
    items: list[Item]
    source: int = COLLECTOR
    """Who sent the record's batch."""


def _streams_of(tasks: Iterable[int]) -> set[int]:
    return {task_stream(task, channel) for task in tasks for channel in (STDOUT, STDERR)}


def _without_first(size: int, frame: Output) -> Output:
    return replace(frame, offset=frame.offset + size, data=frame.data[size:])


class Subscriber:
    """Has no socket and no clock."""

    def __init__(self, reader: JournalReader, start: int | Tail = 0, *, since_ns: int = 0) -> None:
        """Starts at a position or with a tail. Output read before `since_ns` is passed over."""
        self.reader = reader
        self.key = reader.key
        self.heartbeat: Heartbeat | None = None
        self._since_ns = since_ns
        self._known_end = END
        self._abandoned = False
        self._overshot = False
        self._hole: Hole | None = None
        """Passed since the last checkpoint."""
        self._state_end: int | None = None
        """Set while the journal, as far as it can be read, ends before our position."""
        self._tail = start if isinstance(start, Tail) else None
        if isinstance(start, Tail):
            self.state, self.position = start.state, start.end
            self._backlog = deque(start.positions)
            self._shown = dict(start.starts)
        else:
            self.position = start
            self._recall_state()
        self._outages = Outages(self.state.notices)
        self.finished = self._tail is None and self.state.outcome is not None and not self._overshot

    @property
    def behind(self) -> bool:
        """Whether `take` may have something."""
        return self.position < self._known_end and not self.finished

    def suspect_loss(self) -> None:
        """Publications may have been missed: look at the journal."""
        self._known_end = END

    def abandon(self) -> None:
        """No collector will write again: read what is there, then end."""
        self._abandoned = True
        self.suspect_loss()

    def next_time_ns(self) -> int:
        """For merging several steps in the order in which they were written."""
        if self._tail:
            return self.reader.time_at(self._backlog[0]) if self._backlog else 0
        return self.reader.time_at(self.position)

    def offer(self, payload: Buffer) -> Delivery | None:
        """Takes a publication. One that is not the very next record only tells how far the journal goes."""
        if header := records.peek(payload):
            if (
                header[0] == self.position
                and not self._tail
                and not self.finished
                and self._state_end is None
            ):
                if record := records.parse(payload):
                    return self._deliver(record)
            self._known_end = max(self._known_end, header[0] + header[2])
            return None
        beat = self.heartbeat = _HEARTBEAT.decode(payload)
        self._known_end = max(self._known_end, beat.end)
        if not beat.live:
            self.abandon()
        if self.behind or self.finished or beat.stalled:
            return None
        return Delivery(self.state, self.position, self.position, beat.time_ns, [])

    def take(self) -> Delivery | None:
        """The next record from the journal, or None when it has no more for now."""
        if self._tail:
            return self._take_tail(self._tail)
        if not self.behind:
            return None
        if self._state_end is not None and self.reader.read(self._state_end):
            self._recall_state()
            self._outages = Outages(self.state.notices)
            if self.state.outcome and not self._overshot:
                return Delivery(self.state, self.position, self.position, 0, self._losses_and_end(None))
        if self._overshot:
            notice = Notice("damage", "the journal was damaged, and now ends before this cursor", 0)
            return Delivery(self.state, self.position, END, 0, [notice, *self._losses_and_end(None)])
        found = self.reader.read(self.position) if self._state_end is None else None
        if isinstance(found, Record):
            return self._deliver(found)
        if isinstance(found, Hole):
            return self._skip(found)
        self._known_end = self.position
        return self._give_up() if self._abandoned else None

    def _recall_state(self) -> None:
        """A copy of the journal may lag behind what an earlier viewer had from the collector."""
        self.state, reached = self.reader.state_at(self.position)
        self._state_end = None
        if reached < self.position < END:
            self._overshot = self.state.outcome is not None
            if isinstance(found := self.reader.read(reached), Hole):
                self._hole = found  # a late publication may show the gap before a read does
            elif not self._overshot:
                self._state_end = reached

    def _give_up(self) -> Delivery:
        self.finished = True
        items: list[Item] = []
        for source, known in enumerate(self.state.sources):
            if known.open:
                items += self._cuts(source, "the journal has no end record")
        return Delivery(self.state, self.position, self.position, 0, [*items, Unfinished()])

    def _skip(self, hole: Hole) -> Delivery:
        """The sizes follow, stream by stream, from the offsets after the hole."""
        self._hole = hole
        start, self.position = self.position, hole.end
        items: list[Item] = []
        if hole.cause == "damage":
            items.append(Notice("damage", f"{hole.end - start} bytes of the journal are damaged", 0))
        # A viewer that resumed from the far side would never hear of the gaps.
        return Delivery(self.state, start, start, 0, items)

    def _deliver(self, record: Record) -> Delivery:
        content = record.content()
        items = self._apply(content, record) if isinstance(content, Batch) else self._catch_up(content)
        if self._since_ns and not self.finished:
            items = [item for item in items if self._is_recent(item, record)]
        self.position = record.end
        source = content.source if isinstance(content, Batch) else COLLECTOR
        return Delivery(self.state, record.position, record.end, record.time_ns, items, source)

    def _is_recent(self, item: Item, record: Record) -> bool:
        return (item.time_ns if isinstance(item, Output) else record.time_ns) >= self._since_ns

    def _apply(self, batch: Batch, record: Record) -> list[Item]:
        items: list[Item] = []
        for frame in batch.frames:
            if isinstance(frame, Output):
                if (seen := self._expect(frame.stream, frame.offset, items) - frame.offset) > 0:
                    # The journal lost its end after we had read it, and the source has sent that again.
                    if seen >= len(frame.data):
                        continue
                    frame = _without_first(seen, frame)
            elif isinstance(frame, StreamEnded):
                self._expect(frame.stream, frame.size, items)
            if not isinstance(frame, Usage):
                items.append(frame)
            ledger.apply_frame(self.state, batch.source, frame, record.position, record.time_ns)
            if isinstance(frame, SourceLost):
                items += self._cuts(frame.source, frame.reason)
            elif isinstance(frame, Notice) and frame.kind == "cut":
                items += self._cut_streams(_streams_of(frame.tasks), frame.text)
            elif isinstance(frame, Notice) and frame.kind == "outage":
                self._hole = None
                self._outages.note(frame)
        return items

    def _gap(self, stream: int, start: int, end: int, hole: Hole | None) -> Gap:
        if hole:
            return Gap(stream, start, end - start, hole.cause, hole.detail)
        return self._outages.gap(stream, start, end)

    def _recall(self, notices: Iterable[Notice]) -> list[Item]:
        """Notices whose own records were not read. A cut's offset is known only if no output followed."""
        items: list[Item] = []
        for notice in notices:
            items.append(notice)
            self._outages.note(notice)
            if notice.kind == "cut":
                silent = (
                    stream
                    for stream in _streams_of(notice.tasks)
                    if ledger.stream_state(self.state, stream).last_output_ns <= notice.time_ns
                )
                items += self._cut_streams(silent, notice.text)
        return items

    def _expect(self, stream: int, offset: int, items: list[Item]) -> int:
        """Announces what is missing before `offset`. Returns how far the stream had come."""
        known = self.state.streams.get(stream)
        size = known.size if known else 0
        if offset > size:
            items.append(self._gap(stream, size, offset, self._hole))
        return size

    def _catch_up(self, checkpoint: StepState) -> list[Item]:
        """Whatever a checkpoint knows and we do not was in a hole."""
        items: list[Item] = []
        before = self.state
        for stream, known in checkpoint.streams.items():
            known.size = max(known.size, self._expect(stream, known.size, items))
            if known.ended and not (stream in before.streams and before.streams[stream].ended):
                items.append(StreamEnded(stream, known.size))
        for task, state in checkpoint.tasks.items():
            if state.exit and not (task in before.tasks and before.tasks[task].exit):
                items.append(TaskExited(task, state.exit, state.exited_ns))
        for stream in before.streams.keys() - checkpoint.streams.keys():
            checkpoint.streams[stream] = before.streams[stream]
        self.state = checkpoint
        self._hole = None
        items += self._recall(notice for notice in checkpoint.notices if notice not in before.notices)
        return items + self._losses_and_end(before)

    def _losses_and_end(self, before: StepState | None) -> list[Item]:
        items: list[Item] = []
        for source, known in enumerate(self.state.sources):
            if known.lost and not (before and before.sources[source].lost):
                items += [SourceLost(source, known.lost), *self._cuts(source, known.lost)]
            elif known.holed and known.done and self.state.outcome:
                items += self._cuts(source, "its end was in a damaged record")
        if self.state.outcome:
            self.finished = True
            items.append(self.state.outcome)
        return items

    def _cuts(self, source: int, reason: str) -> list[Item]:
        state = self.state
        streams = {stream for stream in state.streams if state.source_of(stream) == source}
        tasks = (task for task, known in state.tasks.items() if known.source == source)
        return self._cut_streams(streams | _streams_of(tasks), reason)

    def _cut_streams(self, streams: Iterable[int], reason: str) -> list[Item]:
        state = self.state
        return [
            Gap(stream, ledger.stream_state(state, stream).size, None, "cut", reason)
            for stream in sorted(streams)
            if not ledger.stream_state(state, stream).ended
        ]

    def _take_tail(self, tail: Tail) -> Delivery:
        items: list[Item] = []

        def reach(stream: int, offset: int) -> None:
            if offset > (shown := self._shown[stream]):
                hole = tail.holes.get(stream) or (None if self._outages.reasons else Hole(0, "retention"))
                items.append(self._gap(stream, shown, offset, hole))

        if not self._backlog:
            self._tail = None
            for stream in self._shown:
                known = self.state.streams[stream]
                reach(stream, known.size)
                if known.ended:
                    items.append(StreamEnded(stream, known.size))
            items += [*self._recall(self.state.notices), *self._losses_and_end(None)]
            return Delivery(self.state, tail.end, tail.end, 0, items)
        position = self._backlog.popleft()
        found = self.reader.read(position)
        if not (isinstance(found, Record) and isinstance(batch := found.content(), Batch)):
            return Delivery(self.state, position, position, 0, items)
        for frame in batch.frames:
            if isinstance(frame, Output) and frame.stream in self._shown:
                skip = max(0, self._shown[frame.stream] - frame.offset)
                if skip < len(frame.data):
                    reach(frame.stream, frame.offset)
                    self._shown[frame.stream] = frame.offset + len(frame.data)
                    if frame.time_ns >= self._since_ns:
                        items.append(_without_first(skip, frame))
        return Delivery(self.state, position, found.end, found.time_ns, items, batch.source)
