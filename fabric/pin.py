"""When to tell the hub how far the owner has read. Has no socket and no clock."""

from stepwire.schemas import limits

_STRIDE_BYTES = 256 * limits.KIB
_FLOOD_SECONDS = 0.005
_ATTENTIVE_SECONDS = 10.0


class Pin:
    """It is repeated because a restarted hub has forgotten it, and as a remote owner's sign of life."""

    def __init__(self, now: float) -> None:
        self.position = 0
        self.may_doze = False
        """Set on a link that cannot die unseen."""
        self._sent_position = 0
        self._sent_at = self._moved_at = now

    def deadline(self) -> float:
        moved_bytes = self.position - self._sent_position
        if moved_bytes >= _STRIDE_BYTES:
            return self._sent_at + _FLOOD_SECONDS
        if moved_bytes or not self.may_doze or self._sent_at - self._moved_at < _ATTENTIVE_SECONDS:
            return self._sent_at + limits.HEARTBEAT_SECONDS
        return self._sent_at + limits.DOZE_SECONDS

    def outgoing(self, now: float) -> int | None:
        """The position to send, if it is time."""
        if now < self.deadline():
            return None
        position = self.position
        if position != self._sent_position:
            self._moved_at = now
        self._sent_position, self._sent_at = position, now
        return position
