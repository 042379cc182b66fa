"""A publisher for pipes whose writers must not wait long for the collector. Has no socket and no clock.

When the collector stops taking its batches, it drops them. Later ones keep their numbers and offsets, so
viewers are told exactly what is missing.
"""

from stepwire.fabric.pace import Pace
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack
from stepwire.schemas.wire import Buffer

PATIENCE_SECONDS = 3.0
_SHORT_PATIENCE_SECONDS = 1.5
"""For a collector that has never answered, and once the writers have ended."""


class DroppingPublisher(Publisher):
    def __init__(self, step: StepKey, source: int, now: float) -> None:
        super().__init__(step, source, now)
        self.pace = Pace(now, eager=True)
        self._dropping_after: int | None = None
        self._journalled = 0
        self._stuck_seconds = 0.0
        self._looked_at = now

    @property
    def dropping(self) -> bool:
        return self._dropping_after is not None

    @property
    def blocked(self) -> bool:
        return not self.dropping and super().blocked

    def room(self, now: float, *, paced: bool = True) -> int:
        if self.dropping:
            return limits.FIRST_CREDIT_BYTES - self._frame_bytes
        return super().room(now, paced=paced)

    def acknowledge(self, ack: Ack) -> None:
        super().acknowledge(ack)
        if ack.number > self._journalled or not self._kept:
            self._stuck_seconds = 0
        self._journalled = max(self._journalled, ack.number)
        # An answer alone proves nothing: the collector's disk may be full.
        if self._dropping_after is not None and ack.number >= min(self._dropping_after + 1, self._sent):
            self._dropping_after = None

    def outgoing(self, now: float) -> list[Buffer]:
        if self._frames and self.dropping:
            self._close_batch()
        # Time for which we were suspended says nothing about the collector.
        seconds, self._looked_at = min(now - self._looked_at, 1), now
        waiting = self._kept or (self._asking_since is not None and self.blocked)
        self._stuck_seconds = self._stuck_seconds + seconds if waiting else 0
        patience = PATIENCE_SECONDS if self.answered and not self._done else _SHORT_PATIENCE_SECONDS
        if self._stuck_seconds > patience and (self._done or self.blocked) and not self.dropping:
            self._dropping_after = self._journalled
        if self.dropping and self._kept:
            self._kept.clear()
            self._outbox.clear()
            self.unacknowledged_bytes = 0
        return super().outgoing(now)
