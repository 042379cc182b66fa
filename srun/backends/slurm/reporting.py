"""What srun tells its job's collector. Nothing here waits: the collector may be gone for any time."""

import time
from collections import deque

import zmq

from stepwire.fabric.net import sockets
from stepwire.fabric.net.client import REPLY
from stepwire.schemas import limits, wire
from stepwire.schemas.contact import Contact
from stepwire.schemas.frames import Batch, Exit, Frame
from stepwire.schemas.ids import COLLECTOR, StepKey
from stepwire.schemas.messages import JoinStep, Request, SrunReport, StepNews, ToHub

_QUEUE_BYTES = 16 * limits.MIB
_REPORT_BYTES = limits.MIB
_PIN_STRIDE_BYTES = 256 * limits.KIB
_REPEAT_SECONDS = 0.5
_IDLE_SECONDS = 1.0
_SILENCE_SECONDS = 2.0


class SrunReporter:
    def __init__(self, contact: Contact, launch: int) -> None:
        self.socket, _ = sockets.connect(zmq.DEALER, contact.control, contact)
        self.socket.set(zmq.SNDHWM, 8)  # repeats must not pile up
        self.news = StepNews()
        self.position: int | None = 0
        self.unpublished: set[int] = set()
        self.ending: tuple[str, str] | None = None
        self.exit: Exit | None = None
        self.overflowed = False
        """Batches were dropped. For the caller to clear."""
        self.refused = False
        self._launch = launch
        self._joins: list[JoinStep] = []
        self._batches: deque[bytes] = deque()
        self._queued_bytes = 0
        self._unanswered: SrunReport | None = None
        self._answered: SrunReport | None = None
        self._request = 0
        self._sent_at = self._heard_at = time.monotonic()

    @property
    def settled(self) -> bool:
        """The collector has all that there is to say."""
        return self._unanswered is None and not self._has_news()

    def silent_seconds(self, now: float) -> float:
        return now - self._heard_at

    def is_busy(self, now: float) -> bool:
        """More had better wait: the collector is taking what is queued, only slowly."""
        return self._queued_bytes * 2 > _QUEUE_BYTES and self.silent_seconds(now) < _SILENCE_SECONDS

    def add_join(self, join: JoinStep) -> None:
        self._joins.append(join)

    def add_frames(self, step: StepKey, frames: list[Frame]) -> None:
        """The clock numbers them, so that a successor's numbers follow ours."""
        if frames:
            self.add_batch(bytes(wire.encode(Batch(step, COLLECTOR, time.monotonic_ns(), frames))))

    def add_batch(self, batch: bytes) -> None:
        self._batches.append(batch)
        self._queued_bytes += len(batch)
        while self._queued_bytes > _QUEUE_BYTES:
            self._queued_bytes -= len(self._batches.popleft())
            self.overflowed = True

    def tell(self, message: ToHub) -> None:
        """It may be lost."""
        sockets.send(self.socket, wire.encode(Request(0, message)))

    def receive(self, now: float) -> None:
        while (frame := sockets.receive(self.socket)) is not None:
            reply = REPLY.decode(frame.buffer)
            if isinstance(reply.body, StepNews):
                self.news = reply.body
                if self._unanswered and reply.id == self._request:
                    self._answered, self._unanswered = self._unanswered, None
                    self._heard_at, self.refused = now, False
            elif reply.id == self._request:
                self.refused = True

    def send(self, now: float) -> None:
        if self._unanswered is None and (self._has_news() or now - self._sent_at >= _IDLE_SECONDS):
            self._unanswered = self._next_report()
            self._request += 1
        elif self._unanswered is None or now - self._sent_at < _REPEAT_SECONDS:
            return
        self._sent_at = now
        sockets.send(self.socket, wire.encode(Request(self._request, self._unanswered)))

    def _has_news(self) -> bool:
        last = self._answered
        if last is None or self._joins or self._batches or self.exit != last.exit:
            return True
        if self.position is None or last.position is None:
            return self.position != last.position
        return self.position - last.position >= _PIN_STRIDE_BYTES

    def _next_report(self) -> SrunReport:
        batches, size = [], 0
        while self._batches and size < _REPORT_BYTES:
            batches.append(self._batches.popleft())
            size += len(batches[-1])
        self._queued_bytes -= size
        joins, self._joins = self._joins, []
        exit = None if self._batches else self.exit
        return SrunReport(
            self._launch, self.position, joins, batches, sorted(self.unpublished), self.ending, exit
        )
