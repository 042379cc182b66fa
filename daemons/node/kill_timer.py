"""How a node obeys orders to signal or end its tasks. Has no clock."""

import signal
from collections.abc import Callable, Iterable

from stepwire.daemons.host.processes import signal_all
from stepwire.schemas.messages import Order

_REPEAT_SECONDS = 0.02  # a process may fork between the listing and the signal


class KillTimer:
    def __init__(self, targets: Callable[[], Iterable[int]]) -> None:
        """`targets` lists the processes that belong to the tasks at that moment."""
        self.deadline = float("inf")
        """When to call `check`."""
        self.killing_since: float | None = None
        self._targets = targets

    def obey(self, order: Order, now: float) -> None:
        if order.action == "terminate":
            self._send(signal.SIGCONT, order.signal)  # a stopped task could not use its grace time
            self.kill_at(now + order.grace_seconds)
        elif order.action == "signal":
            self._send(order.signal)

    def kill_at(self, moment: float) -> None:
        self.deadline = min(self.deadline, moment)

    def check(self, now: float) -> None:
        if now >= self.deadline:
            self.killing_since = self.killing_since or now
            self.deadline = now + _REPEAT_SECONDS
            self._send(signal.SIGKILL)

    def _send(self, *numbers: int) -> None:
        pids = list(self._targets())
        for number in numbers:
            signal_all(pids, number)
