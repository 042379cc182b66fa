"""The sending end: numbers batches, keeps them until acknowledged, and spends credit."""

from collections import deque
from collections.abc import Callable

from stepwire.fabric.pace import Pace
from stepwire.schemas import limits, wire
from stepwire.schemas.frames import Batch, Frame, Output, Poll, SourceDone, StreamEnded
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack
from stepwire.schemas.wire import Buffer, Codec

_BUSY_POLL_SECONDS = 0.5
_FRAMES_PER_BATCH = 256
_BATCHES_PER_POLL = 30
_BATCH: Codec[Batch] = Codec(Batch)


def _shift(frames: list[Frame], offset_ns: int) -> None:
    for frame in frames:
        if hasattr(frame, "time_ns"):
            frame.time_ns += offset_ns


class Publisher:
    """Has no socket and no clock. Any message that it hands out may be lost, delayed or doubled."""

    def __init__(self, step: StepKey, source: int, now: float) -> None:
        self.step = step
        self.source = source
        self.last_order = 0
        self.answered = False
        self.unacknowledged_bytes = 0
        self.credit_bytes = limits.FIRST_CREDIT_BYTES
        self.on_frame: Callable[[Frame], None] | None = None
        self._offset_ns = self._newest_tag = 0
        self._sizes: dict[int, int] = {}
        self._frames: list[Frame] = []
        self._frame_bytes = 0
        self._kept: deque[bytearray] = deque()
        self._outbox: list[Buffer] = []
        self._sent = 0
        self._round = 0
        self._done = False
        self.pace = Pace(now)
        self._fill = 0.0
        self._polled = now
        self._asking_since: float | None = now

    @property
    def settled(self) -> bool:
        """The source is done, and all that it sent is in the journal."""
        return self._done and not self._kept and not self._frames

    @property
    def acknowledged(self) -> int:
        """The number of the newest batch that the journal has."""
        return self._sent - len(self._kept)

    @property
    def blocked(self) -> bool:
        """Out of credit: reading must wait for an acknowledgement."""
        free = self.credit_bytes - self.unacknowledged_bytes - self._frame_bytes
        return free * 4 <= self.credit_bytes or len(self._kept) >= limits.UNACKNOWLEDGED_BATCHES

    def may_send(self, kind: type[Frame]) -> bool:
        """A collector refuses the whole batch for one frame that it does not know."""
        return not self._done and int(kind.__struct_config__.tag or 0) <= self._newest_tag

    def room(self, now: float, *, paced: bool = True) -> int:
        """How many bytes may be written now. Unread output waits in its pipe, which forms the batches."""
        if self.blocked or (paced and now < self.pace.ready_at):
            return 0
        return min(limits.FRAME_BYTES, self.credit_bytes - self.unacknowledged_bytes) - self._frame_bytes

    def write(
        self,
        stream: int,
        data: Buffer,
        time_ns: int,
        buffer_bytes: int = limits.FRAME_BYTES,
        rank: int | None = None,
    ) -> None:
        """`data` must stay unchanged until the next call of `outgoing`.

        `buffer_bytes` is how much of the stream can wait unread before its writer has to.
        """
        self._fill = max(self._fill, len(data) / buffer_bytes)
        offset = self._sizes.get(stream, 0)
        self._sizes[stream] = offset + len(data)
        self._frame_bytes += len(data)
        self.add(Output(stream, offset, time_ns, memoryview(data), rank))

    def pass_over(self, stream: int, offset: int) -> bool:
        """The stream goes on at this offset. Returns whether that leaves a gap."""
        before, self._sizes[stream] = self._sizes.get(stream, 0), offset
        return offset > before

    def end_stream(self, stream: int) -> None:
        self.add(StreamEnded(stream, self._sizes.pop(stream, 0)))

    def size(self, stream: int) -> int:
        return self._sizes.get(stream, 0)

    def finish(self) -> None:
        self.add(SourceDone())
        self._done = True

    def add(self, frame: Frame) -> None:
        if self.on_frame:
            self.on_frame(frame)
        if self._offset_ns:
            _shift([frame], self._offset_ns)
        self._frames.append(frame)
        if len(self._frames) >= _FRAMES_PER_BATCH:
            self._close_batch()

    def outgoing(self, now: float) -> list[Buffer]:
        """The messages to push, in order."""
        if self._frames:
            fill = self._frame_bytes / max(1, min(limits.FRAME_BYTES, self.credit_bytes))
            self.pace.sent(self._frame_bytes, max(fill, self._fill), now)
            self._fill = 0
            self._close_batch()
        if now >= self._poll_at():
            self._polled = now
            if self._asking_since is None:
                self._asking_since = now
            oldest = self._sent - len(self._kept) + 1
            poll = Poll(self.step, self.source, self._round, oldest, self._sent, self.last_order)
            self._outbox.append(wire.encode(poll))
        outbox, self._outbox = self._outbox, []
        return outbox

    def acknowledge(self, ack: Ack) -> None:
        while self._kept and self._sent - len(self._kept) < ack.number:
            self.unacknowledged_bytes -= len(self._kept.popleft())
        self.answered, self._newest_tag = True, ack.newest_tag
        self.credit_bytes = ack.credit_bytes
        self.pace.interval_seconds = ack.interval_seconds
        self._asking_since = None
        # One resend per round, so a slow collector is not buried in copies.
        if ack.resend_round == self._round:
            self.resend()

    def set_clock_offset(self, offset_ns: int) -> None:
        """From our clock to the collector's. Before the first answer, it applies to all that is kept."""
        change, self._offset_ns = offset_ns - self._offset_ns, offset_ns
        if change and not self.answered:
            _shift(self._frames, change)
            batches = [_BATCH.decode(message) for message in self._kept]
            for batch in batches:
                _shift(batch.frames, change)
            self._kept = deque(map(wire.encode, batches))
            self.unacknowledged_bytes = sum(map(len, self._kept))

    def resend(self) -> None:
        self._round += 1
        self._outbox = list(self._kept)

    def suspect_loss(self) -> None:
        """The collector may have gone: ask at once."""
        self._polled = float("-inf")

    def ask_for_receipt(self) -> int:
        """Has the collector answer at once. Returns the batch that will hold the last byte written."""
        self.suspect_loss()
        return self._sent + bool(self._frames)

    def deadline(self, now: float) -> float:
        """When `room` or `outgoing` may next change by time alone."""
        ready_at = self.pace.ready_at
        return min(ready_at, self._poll_at()) if ready_at > now else self._poll_at()

    def unanswered_seconds(self, now: float) -> float:
        return 0 if self._asking_since is None else now - self._asking_since

    def resume(self, batches: int, sizes: dict[int, int]) -> None:
        """Goes on after what a killed publisher of this source has put in the journal."""
        self._sent, self._sizes = batches, sizes

    def unacknowledged(self) -> list[bytearray]:
        return list(self._kept)

    def _poll_at(self) -> float:
        if self._asking_since is None and self.credit_bytes and not self._kept:
            return self._polled + limits.HEARTBEAT_SECONDS
        # In a crowd, polls keep to a small share of the messages.
        seconds = self.pace.interval_seconds * _BATCHES_PER_POLL
        return self._polled + min(limits.HEARTBEAT_SECONDS, max(_BUSY_POLL_SECONDS, seconds))

    def _close_batch(self) -> None:
        self._sent += 1
        message = wire.encode(Batch(self.step, self.source, self._sent, self._frames))
        self._frames = []
        self._frame_bytes = 0
        self._kept.append(message)
        self._outbox.append(message)
        self.unacknowledged_bytes += len(message)
