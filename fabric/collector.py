"""The receiving end: journals each batch once and in order, acknowledges, publishes, shares out credit."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from stepwire.fabric.journal import ledger
from stepwire.fabric.journal.disk import Disk
from stepwire.fabric.journal.writer import JournalWriter
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import Malformed
from stepwire.schemas.frames import NEWEST_TAG, Batch, Frame, Heartbeat, Notice, Output, Poll, SourceLost
from stepwire.schemas.ids import COLLECTOR, StepKey
from stepwire.schemas.messages import Abandon, Ack
from stepwire.schemas.steps import Outcome, Placement, StepInfo, StepState
from stepwire.schemas.wire import Buffer, Codec

_INGEST: Codec[Batch | Poll] = Codec(Batch | Poll)
_BATCH: Codec[Batch] = Codec(Batch)
_UNWRITTEN_FRAMES = 4096
_LEAST_INTERVAL_SECONDS = 0.006
_SECONDS_PER_BUSY_SOURCE = 200e-6
_CROWD_SOURCES = 256
_CROWD_BEAT_NS = 50_000_000  # each heartbeat has every viewer read the journal
_ATTENTIVE_TICKS = 7  # viewers time an unfinished line by heartbeats
_TICKS_PER_QUIET_BEAT = 4


class Inflow(Struct, gc=False):
    """What the collector remembers of a source beyond the journal. A restart may forget it."""

    granted_bytes: int = limits.FIRST_CREDIT_BYTES
    unacknowledged_bytes: int = 0
    unacknowledged_batches: int = 0
    resend_round: int = -1
    granted_interval_seconds: float = 0
    last_tick: int = -1
    heard: bool = False
    """Set by every message; for whoever watches for silence to clear."""


class LiveStep:
    def __init__(self, writer: JournalWriter) -> None:
        self.writer = writer
        self.state: StepState = writer.state
        self.key = self.state.info.key
        self.topic = self.key.topic
        self.inflows = [Inflow() for _ in self.state.sources]
        self.pins: dict[int, int] = {}
        self.viewers = 0
        self.quiet_ticks = 0
        """Since the last record, new viewer or stall."""
        self.over_quota = False
        self.draining = False
        """Its tasks are being killed, so the little that they left is taken in beyond the quota."""
        self.trouble = ""
        self.refused: set[int] = set()
        """Sources whose last record the disk did not take. A smaller one that fits ends no trouble."""
        self.unwritten: list[Frame] = []
        self.runs_on = False
        """Its tasks do not wait for a collector that cannot take their output."""

    @property
    def stalled(self) -> bool:
        return bool(self.trouble and not self.runs_on) or (self.over_quota and not self.draining)

    @property
    def unread_bytes(self) -> int:
        return max(0, self.writer.end - min(self.pins.values(), default=self.writer.end))

    @property
    def complete(self) -> bool:
        return not self.unwritten and not any(source.open for source in self.state.sources)


class Outlet(Protocol):
    """Where the collector's effects go. Replies and publications may be lost."""

    def reply(self, step: StepKey, source: int, message: Ack | Abandon) -> None: ...

    def publish(self, topic: bytes, payload: bytes) -> None:
        """The payload is a record, or an encoded Heartbeat."""

    def recorded(self, step: LiveStep, source: int, event: Frame) -> None: ...

    def polled(self, step: LiveStep, poll: Poll) -> None: ...


class Collector:
    """Has no socket and no clock, and never looks inside output."""

    def __init__(
        self,
        disk: Disk,
        outlet: Outlet,
        quota_bytes: int = limits.STEP_QUOTA_BYTES,
        segment_bytes: int = limits.SEGMENT_BYTES,
    ) -> None:
        self.steps: dict[StepKey, LiveStep] = {}
        self.quota_bytes = quota_bytes
        """What one step may keep."""
        self.unread_limit_bytes = 2**62
        """How far a holder of a pin may be behind, if that is to be less than the quota."""
        self.backlogged = False
        """Set while messages queue up. One heartbeat then stands for many records; see `announce`."""
        self._unannounced: set[LiveStep] = set()
        self._announced_ns = 0
        self._disk = disk
        self._outlet = outlet
        self._segment_bytes = self._widest_segment_bytes = min(segment_bytes, quota_bytes // 8)
        self._ticks = 0
        self._sources = 0
        self._busy_sources = 0
        self._last_busy_sources = 0

    @property
    def crowded(self) -> bool:
        return self._last_busy_sources >= _CROWD_SOURCES

    def narrow_segments(self, room_bytes: int) -> None:
        """Only whole segments are removed, so in little room they must be small."""
        self._segment_bytes = min(self._widest_segment_bytes, room_bytes // 8)
        for step in self.steps.values():
            step.writer.segment_bytes = self._segment_bytes

    def open(self, info: StepInfo, placements: Sequence[Placement]) -> LiveStep:
        writer = JournalWriter(self._disk, ledger.first_state(info, placements), self._segment_bytes)
        writer.begin(info.started_ns)
        return self._add(writer)

    def recover(self, key: StepKey) -> LiveStep:
        """Takes up a step after a restart. It may turn out to have its outcome already."""
        step = self._add(JournalWriter.recover(self._disk, key, self._segment_bytes))
        step.over_quota = step.writer.size_bytes > self.quota_bytes  # no credit until the pins are known
        return step

    def receive(self, message: Buffer, time_ns: int, node: str | None = None) -> LiveStep | None:
        """Takes a message from the ingest socket, and returns its step.

        With `node`, the sender may speak for that node only.
        Raises Malformed or VersionError for a message that must be dropped.
        """
        body = wire.payload(message)
        content = _INGEST.unpack(body)
        step = self.steps.get(content.step)
        if step is None:
            self._outlet.reply(content.step, content.source, Abandon())
            return None
        if not 0 <= content.source < len(step.inflows):
            raise Malformed("no such source")
        source, inflow = step.state.sources[content.source], step.inflows[content.source]
        if node is not None and node != source.node:
            raise Malformed("published as another node")
        inflow.heard = True
        if isinstance(content, Poll):
            if content.oldest - 1 > source.batches:
                self._pass_over(step, content.source, content.oldest, time_ns)
            if content.sent > source.batches:
                inflow.resend_round = content.round
            self.acknowledge(step, content.source)
            self._outlet.polled(step, content)
        elif self.is_next(step, content):
            if not ledger.may_send(step.state, content):
                raise Malformed("frames of another source")
            self._take(step, content, body, time_ns)
        return step

    def report(self, step: LiveStep, message: Buffer, time_ns: int) -> bool:
        """Takes a batch of one who speaks for all sources. False if the disk refuses it."""
        batch = _BATCH.decode(message)
        if batch.source != COLLECTOR:
            raise Malformed("a source's own batch")
        return batch.number <= step.state.reported or self._take_report(step, batch, time_ns)

    def speak_for(self, step: LiveStep, source: int, frames: list[Frame], time_ns: int) -> bool:
        """Records events of a source that cannot send them. False if the disk refuses."""
        batch = Batch(step.key, source, step.state.sources[source].batches, frames)
        return self._record(step, batch, time_ns)

    def is_next(self, step: LiveStep, batch: Batch) -> bool:
        """Drops duplicates, and batches behind a lost one: the next poll brings those again."""
        source = step.state.sources[batch.source]
        return batch.number == source.batches + 1 and source.open

    def acknowledge(self, step: LiveStep, source: int) -> None:
        known, inflow = step.state.sources[source], step.inflows[source]
        if known.lost:
            self._outlet.reply(step.key, source, Abandon())
            return
        share = limits.TOTAL_CREDIT_BYTES // max(1, self._sources)
        credit = 0 if step.stalled else min(limits.MOST_CREDIT_BYTES, max(limits.LEAST_CREDIT_BYTES, share))
        inflow.granted_bytes = credit
        inflow.unacknowledged_bytes = inflow.unacknowledged_batches = 0
        interval = inflow.granted_interval_seconds = self._interval_seconds()
        ack = Ack(known.batches, credit, interval, inflow.resend_round, NEWEST_TAG)
        self._outlet.reply(step.key, source, ack)

    def note(self, step: LiveStep, event: Frame, time_ns: int) -> None:
        """Records an event of the collector's own: now, or as soon as the journal can be written."""
        if len(step.unwritten) < _UNWRITTEN_FRAMES or isinstance(event, SourceLost):
            step.unwritten.append(event)
        self._write_notes(step, time_ns)

    def pin(self, step: LiveStep, holder: int, position: int | None) -> None:
        """Keeps records from `position` on for a holder. None lets go."""
        if position is None:
            step.pins.pop(holder, None)
        else:
            step.pins[holder] = position
        if step.over_quota:
            self._keep_quota(step)

    def drain(self, step: LiveStep) -> None:
        step.draining = True
        self._acknowledge_all(step)

    def seal(self, step: LiveStep, outcome: Outcome) -> bool:
        """Records the end. The caller has synced the journal first. False if the disk refuses."""
        try:
            step.writer.seal(outcome)
        except OSError as error:
            step.trouble = error.strerror or str(error)
            return False
        step.trouble = ""
        self.beat(step, outcome.ended_ns)
        return True

    def close(self, step: LiveStep) -> None:
        step.writer.close()
        self._unannounced.discard(step)
        self._sources -= len(step.inflows)
        del self.steps[step.key]

    def tick(self, time_ns: int) -> None:
        """To be called twice a second."""
        self._last_busy_sources, self._busy_sources = self._busy_sources, 0
        self._ticks += 1
        for step in list(self.steps.values()):
            if step.unwritten:
                self._write_notes(step, time_ns)
            if self._is_over_quota(step) or step.over_quota:
                self._keep_quota(step)
            step.quiet_ticks = 0 if step.stalled else step.quiet_ticks + 1
            if step.quiet_ticks <= _ATTENTIVE_TICKS or self._ticks % _TICKS_PER_QUIET_BEAT == 0:
                self.beat(step, time_ns)

    def announce(self, time_ns: int) -> None:
        """Tells viewers of the records that were taken while `backlogged`."""
        self.backlogged = False
        if self.crowded and 0 <= time_ns - self._announced_ns < _CROWD_BEAT_NS:
            return
        self._announced_ns = time_ns
        while self._unannounced:
            self.beat(self._unannounced.pop(), time_ns)

    def beat(self, step: LiveStep, time_ns: int) -> None:
        if step.viewers:
            beat = Heartbeat(step.writer.end, time_ns, True, step.stalled, step.trouble, step.viewers)
            self._outlet.publish(step.topic, bytes(wire.encode(beat)))

    def _interval_seconds(self) -> float:
        busy = max(self._busy_sources, self._last_busy_sources)
        return max(_LEAST_INTERVAL_SECONDS, busy * _SECONDS_PER_BUSY_SOURCE)

    def _add(self, writer: JournalWriter) -> LiveStep:
        step = self.steps[writer.state.info.key] = LiveStep(writer)
        self._sources += len(step.inflows)
        return step

    def _take(self, step: LiveStep, batch: Batch, body: Buffer, time_ns: int) -> None:
        if not self._append(step, batch, body, time_ns):
            return
        inflow = step.inflows[batch.source]
        inflow.unacknowledged_bytes += len(body)
        inflow.unacknowledged_batches += 1
        off_pace = False
        if inflow.last_tick != self._ticks:
            inflow.last_tick = self._ticks
            self._busy_sources += 1
            off_pace = not 0.9 < inflow.granted_interval_seconds / self._interval_seconds() < 1.1
        if self._is_over_quota(step):
            self._keep_quota(step)
        if (
            off_pace
            or inflow.unacknowledged_bytes * 4 >= inflow.granted_bytes
            or inflow.unacknowledged_batches * 4 >= limits.UNACKNOWLEDGED_BATCHES
            or step.state.sources[batch.source].done
        ):
            self.acknowledge(step, batch.source)
        self._report(step, batch)

    def _append(self, step: LiveStep, batch: Batch, body: Buffer, time_ns: int) -> bool:
        try:
            head = step.writer.append(batch, body, time_ns)
        except OSError as error:
            step.refused.add(batch.source)
            step.trouble = error.strerror or str(error)
            return False
        step.quiet_ticks = 0
        if step.trouble:
            self._recheck_trouble(step, batch.source)
        if self.backlogged:
            self._unannounced.add(step)
        elif len(body) > limits.PUBLISHED_RECORD_BYTES:
            # Viewers fetch large records from the journal: the PUB socket's queues stay small in bytes,
            # and one more viewer costs the collector no copy.
            self.beat(step, time_ns)
        elif step.viewers:
            self._outlet.publish(step.topic, head + body)
        return True

    def _pass_over(self, step: LiveStep, source: int, number: int, time_ns: int) -> None:
        """Nobody has the batches before this one any more: viewers will see the offsets jump."""
        known = step.state.sources[source]
        known.batches, known.holed = number - 1, True
        if step.runs_on:  # otherwise a damaged journal has lost them
            text = f"the output of {known.node} could not reach the journal for a while"
            self.note(step, Notice("outage", text, time_ns), time_ns)

    def _take_report(self, step: LiveStep, batch: Batch, time_ns: int) -> bool:
        """Output that no publisher has counted goes on where its stream ends."""
        sizes: dict[int, int] = {}
        for frame in batch.frames:
            if isinstance(frame, Output):
                known = step.state.streams.get(frame.stream)
                frame.offset = sizes.get(frame.stream, known.size if known else 0)
                sizes[frame.stream] = frame.offset + len(frame.data)
        return self._record(step, batch, time_ns)

    def _record(self, step: LiveStep, batch: Batch, time_ns: int) -> bool:
        if written := self._append(step, batch, wire.pack(batch), time_ns):
            self._report(step, batch)
        return written

    def _write_notes(self, step: LiveStep, time_ns: int) -> None:
        batch = Batch(step.key, COLLECTOR, 0, step.unwritten)
        if self._append(step, batch, wire.pack(batch), time_ns):
            step.unwritten = []
            self._report(step, batch)

    def _report(self, step: LiveStep, batch: Batch) -> None:
        for frame in batch.frames:
            if not isinstance(frame, Output):
                self._outlet.recorded(step, batch.source, frame)

    def _recheck_trouble(self, step: LiveStep, written: int) -> None:
        sources = step.state.sources
        step.refused = {each for each in step.refused - {written} if each == COLLECTOR or sources[each].open}
        if not step.refused:
            step.trouble = ""
            self._acknowledge_all(step)

    def _is_over_quota(self, step: LiveStep) -> bool:
        return step.writer.size_bytes > self.quota_bytes or step.unread_bytes > self.unread_limit_bytes

    def _keep_quota(self, step: LiveStep) -> None:
        try:
            within = step.writer.trim(self.quota_bytes, step.writer.end - step.unread_bytes)
        except OSError:
            within = False
        within = within and step.unread_bytes <= self.unread_limit_bytes
        if step.over_quota == within:
            step.over_quota = not within
            self._acknowledge_all(step)

    def _acknowledge_all(self, step: LiveStep) -> None:
        for source, known in enumerate(step.state.sources):
            if known.open:
                self.acknowledge(step, source)
