"""When to tell the hub how far the owner has read. Has no socket and no clock."""

from stepwire.schemas import limits

_STRIDE_BYTES = 256 * limits.KIB
_FLOOD_SECONDS = 0.005


class Pin:
    """It is repeated because a restarted hub has forgotten it, and as a remote owner's sign of life."""

    def __init__(self, now: float) -> None:
        self.position = 0
        self._sent_position = 0
        self._sent_at = now

    def deadline(self) -> float:
        flooding = self.position - self._sent_position >= _STRIDE_BYTES
        return self._sent_at + (_FLOOD_SECONDS if flooding else limits.HEARTBEAT_SECONDS)

    def outgoing(self, now: float) -> int | None:
        """The position to send, if it is time."""
        if now < self.deadline():
            return None
        position = self.position
        self._sent_position, self._sent_at = position, now
        return position
