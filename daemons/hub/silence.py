"""Counting the time without progress, and saying when to look. It has no clock and no socket."""

from collections.abc import Sequence

from stepwire.schemas.limits import HEARTBEAT_SECONDS
from stepwire.schemas.status import TaskProbe

_LOOKS_PER_LIMIT = 10
_LOOKS_WHILE_WRITING = 4
_LEAST_SECONDS_BETWEEN_LOOKS = 1.0
_MOST_SECONDS_BETWEEN_LOOKS = 30.0
_FROZEN_SECONDS = HEARTBEAT_SECONDS + 1
_WARNING_SECONDS = 2.0
"""Slurm stops the tasks with SIGTSTP this long before it freezes the rest of a job."""


def waits_for_reader(probes: Sequence[TaskProbe]) -> bool:
    """Suspended, frozen along with whoever would answer, or waiting until its output is taken."""
    return all(each.suspended for each in probes) or any(each.activity == "back-pressure" for each in probes)


def look_seconds(limit: float, *, writing: bool) -> float:
    """Between two looks. Output does not spare a job the looks: it may be a heartbeat."""
    interval = min(_MOST_SECONDS_BETWEEN_LOOKS, limit / _LOOKS_PER_LIMIT)
    return max(_LEAST_SECONDS_BETWEEN_LOOKS, limit / _LOOKS_WHILE_WRITING if writing else interval)


class Silence:
    """Nothing announces a suspension. It shows in missing heartbeats, or to a look at the tasks."""

    def __init__(self) -> None:
        self._unheard_seconds = 0.0
        self._since_look_seconds = float("inf")
        self._waits_for_reader = False
        self.seconds = self._confirmed_seconds = self._heard_at_seconds = self._elapsed_seconds = 0.0

    @property
    def paused_seconds(self) -> float:
        """What has not counted since the last progress that we know of."""
        return max(0, self._elapsed_seconds - self.seconds)

    def progressed(self, seconds_ago: float = 0) -> None:
        self.seconds = min(self.seconds, max(0, seconds_ago - self.paused_seconds))
        self._confirmed_seconds = self._heard_at_seconds = self._elapsed_seconds = self.seconds

    def advance(self, seconds: float, *, counts: bool, heard: bool = True) -> bool:
        """Returns whether a look that is under way still holds."""
        self._unheard_seconds += seconds
        self._elapsed_seconds += seconds
        frozen = self._unheard_seconds > _FROZEN_SECONDS
        if frozen:
            self.seconds = max(0, self._heard_at_seconds - _WARNING_SECONDS)
            self._confirmed_seconds = min(self._confirmed_seconds, self.seconds)
        elif counts:
            self._since_look_seconds += seconds
            self.seconds += 0 if self._waits_for_reader else seconds
        if heard:
            self._unheard_seconds, self._heard_at_seconds = 0, self.seconds
        return counts and not frozen

    def wants_look(self, limit: float, *, writing: bool) -> bool:
        return self._since_look_seconds >= look_seconds(limit, writing=writing and not self._waits_for_reader)

    def looked(self, waits_for_reader: bool) -> None:
        self._waits_for_reader, self._since_look_seconds = waits_for_reader, 0
        if waits_for_reader:
            self.seconds = self._confirmed_seconds
            self._heard_at_seconds = min(self._heard_at_seconds, self.seconds)
        self._confirmed_seconds = self.seconds
