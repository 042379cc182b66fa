"""How far a hub's clock is from this host's. All times in a journal are by the clock of its collector."""

from stepwire.schemas.messages import HubTime

_TIGHT_NS = 2_000_000


class ClockOffset:
    """It moves only as far as an answer proves it wrong, so clocks that agree are left alone."""

    def __init__(self) -> None:
        self.ns = 0
        """To be added to a time of this host."""

    def learn(self, answer: HubTime, received_ns: int) -> bool:
        """Returns whether the question is worth asking again at once."""
        least, most = answer.time_ns - received_ns, answer.time_ns - answer.asked_ns
        before, self.ns = self.ns, min(max(self.ns, least), most)
        return abs(self.ns - before) > _TIGHT_NS
