"""When a source may read its pipes next. Has no clock.

Output that waits in a pipe forms a batch at no cost, but a full pipe stops its task. So an idle source
sends at once, a busy one keeps to an interval, and that shrinks as its pipes fill faster.
"""

from math import exp

from stepwire.schemas import limits

_BURST_BATCHES = 6
_MEMORY_SECONDS = 0.02
# Each reading takes a core from a task that writes in a tight loop.
_CHATTY_BYTES = 4 * limits.KIB
_CHATTY_SECONDS = 0.02
_FLOOD_BYTES = 32 * limits.KIB
_FLOOD_SECONDS = 0.06
_EAGER_SHARE = 1 / 3
_AIMED_FILL = 0.4
_FULL = 0.75


class Pace:
    def __init__(self, now: float, *, eager: bool = False, patient: bool = False) -> None:
        """`eager` is for a source that may be killed with its tasks, and would take unread output along.

        A `patient` one has writers that never wait for it, so it lets a flood gather into full batches.
        """
        self._eager, self._patient = eager, patient
        self.interval_seconds = 0.001
        """What the collector asks for."""
        self._owed_until = self._sent_at = now
        self._recent_bytes = self._recent_fill = 0.0

    @property
    def ready_at(self) -> float:
        return self._owed_until - self.interval_seconds * (_BURST_BATCHES - 1)

    def hasten(self, now: float) -> None:
        """The next batch may go at once."""
        self._owed_until -= max(0, self.ready_at - now)

    def sent(self, size_bytes: int, fill: float, now: float) -> None:
        """`fill` is the share of its buffer that the batch's fullest stream had used."""
        fading = exp(min(0, self._sent_at - now) / _MEMORY_SECONDS)
        self._sent_at = now
        self._recent_bytes = self._recent_bytes * fading + size_bytes
        self._recent_fill = self._recent_fill * fading + fill
        self.hasten(now)  # events go out of turn, and must not run up a debt
        if fill >= _FULL:
            return
        seconds = self.interval_seconds
        if self._eager:
            seconds *= _EAGER_SHARE
        elif self._recent_bytes >= _CHATTY_BYTES:
            seconds = max(seconds, _CHATTY_SECONDS)
        if self._patient and self._recent_bytes >= _FLOOD_BYTES:
            seconds = _FLOOD_SECONDS
        elif self._recent_fill * seconds > _AIMED_FILL * _MEMORY_SECONDS:
            seconds = _AIMED_FILL * _MEMORY_SECONDS / self._recent_fill
        self._owed_until = max(self._owed_until, now) + seconds
