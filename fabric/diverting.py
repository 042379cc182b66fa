"""A publisher whose tasks must never wait for the collector. Has no socket and no clock.

When the collector stops taking its batches, it hands them to the caller, who sends them another way or
drops them. They keep their numbers and offsets, so whoever gets one by both ways can tell.
"""

from stepwire.fabric.pace import Pace
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack
from stepwire.schemas.wire import Buffer

PATIENCE_SECONDS = 3.0
_SHORT_PATIENCE_SECONDS = 1.5
"""For a collector that has never answered, and once the tasks have ended and Slurm waits for us."""
_DIVERTED_BATCH_BYTES = 32 * limits.KIB


class DivertingPublisher(Publisher):
    def __init__(self, step: StepKey, source: int, now: float, *, lossless: bool) -> None:
        """Unless `lossless`, there is no other way, and batches are dropped rather than have tasks wait."""
        super().__init__(step, source, now)
        self.pace = Pace(now, eager=True)
        self.diverted: list[bytearray] = []
        """For the caller to take."""
        self.diversion_full = False
        """Set by the caller while the other way takes no more."""
        self.ending = False
        """Set once the tasks have ended. The little that they left then needs no credit."""
        self.answered = False
        self._lossless = lossless
        self._diverted_after: int | None = None
        self._acknowledged = 0
        self._stuck_seconds = 0.0
        self._looked_at = now

    @property
    def diverting(self) -> bool:
        return self._diverted_after is not None

    @property
    def delivered(self) -> bool:
        """Nothing that was written is left here."""
        return not (self._frames or self._kept or self.diverted or self.diversion_full)

    @property
    def blocked(self) -> bool:
        if self.ending:
            return False
        return self.diversion_full if self.diverting else super().blocked

    def room(self, now: float, *, paced: bool = True) -> int:
        if self.ending:
            return limits.FRAME_BYTES - self._frame_bytes
        if self.diverting:
            return 0 if self.blocked else _DIVERTED_BATCH_BYTES - self._frame_bytes
        return super().room(now, paced=paced)

    def finish(self) -> None:
        self.ending = True
        super().finish()

    def ask_for_receipt(self) -> int:
        """Has the collector answer at once. Returns the batch that will hold the last byte written."""
        self.suspect_loss()
        return self._sent + bool(self._frames)

    def has_passed_on(self, batch: int) -> bool:
        return self._sent - len(self._kept) >= batch

    def acknowledge(self, ack: Ack) -> None:
        super().acknowledge(ack)
        if ack.number > self._acknowledged or not self._kept:
            self._stuck_seconds = 0
        self.answered, self._acknowledged = True, max(self._acknowledged, ack.number)
        # An answer alone proves nothing: the collector's disk may be full.
        if self._diverted_after is not None and ack.number >= min(self._diverted_after + 1, self._sent):
            self._diverted_after = None

    def outgoing(self, now: float) -> list[Buffer]:
        if self._frames and self.diverting:
            self._close_batch()
        # Time for which we were suspended says nothing about the collector.
        seconds, self._looked_at = min(now - self._looked_at, 1), now
        waiting = self._kept or (self._asking_since is not None and self.blocked)
        self._stuck_seconds = self._stuck_seconds + seconds if waiting else 0
        patience = PATIENCE_SECONDS if self.answered and not self.ending else _SHORT_PATIENCE_SECONDS
        if self._stuck_seconds > patience and (self._lossless or self.ending or self.blocked):
            self._diverted_after = (
                self._acknowledged if self._diverted_after is None else self._diverted_after
            )
        if self.diverting and self._kept:
            self.diverted += self._kept if self._lossless else ()
            self._kept.clear()
            self._outbox.clear()
            self.unacknowledged_bytes = 0
        return super().outgoing(now)
