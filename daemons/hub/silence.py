"""Deciding when a quiet step is worth a look, and when it is hung. It has no clock and no socket."""

from collections.abc import Sequence
from typing import Literal

from stepwire.schemas.limits import HEARTBEAT_SECONDS
from stepwire.schemas.status import TaskProbe

EVIDENCE_SECONDS = 300.0
_LOOKS_PER_LIMIT = 10
_LEAST_SECONDS_BETWEEN_LOOKS = 1.0
_MOST_SECONDS_BETWEEN_LOOKS = 30.0
_FROZEN_SECONDS = HEARTBEAT_SECONDS + 1
_WARNING_SECONDS = 2.0
"""Slurm stops the tasks with SIGTSTP this long before it freezes the rest of a job."""
_START_EXTENSIONS = 5
_START_SECONDS = 300.0
_AT_WORK = ("computing", "disk")
_IMPORTING = "<frozen importlib._bootstrap"

Look = Literal["activity", "evidence", "hang"]


def is_held(probes: Sequence[TaskProbe]) -> bool:
    """Suspended, frozen along with whoever would answer, or waiting for us to take its output."""
    return all(each.suspended for each in probes) or any(each.activity == "back-pressure" for each in probes)


def is_starting(probes: Sequence[TaskProbe], has_written: bool) -> bool:
    """At work before the step's first line, or on Python's imports: a launcher writes before its workers."""
    for probe in (each for task in probes for each in task.workers or [task]):
        imports = any(_IMPORTING in frame for stack in probe.samples for frame in stack)
        if probe.activity in _AT_WORK and (imports or not has_written):
            return True
    return False


class Silence:
    """Nothing announces a suspension. It shows in missing heartbeats, or to a look at the tasks."""

    def __init__(self, hang_seconds: float | None, evidence_saved: bool = False) -> None:
        self._hang_seconds = hang_seconds
        self._evidence_saved = evidence_saved
        self._written = 0
        self._unheard_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        self.seconds = self._confirmed_seconds = self._since_look_seconds = 0.0
        self._heard_at_seconds = self._start_seconds = 0.0
        self._extensions = 0
        self._held = self._hung = False

    def advance(self, seconds: float, written: int, *, counts: bool, heard: bool = True) -> bool:
        """`written` grows with the step's output. Returns whether a look that is under way still holds."""
        self._unheard_seconds += seconds
        frozen = self._unheard_seconds > _FROZEN_SECONDS
        wrote, self._written = written != self._written, written
        if wrote:
            self.restart()
        elif frozen:
            self.seconds = max(0, self._heard_at_seconds - _WARNING_SECONDS)
            self._confirmed_seconds = min(self._confirmed_seconds, self.seconds)
        elif counts:
            self._since_look_seconds += seconds
            self.seconds += 0 if self._held else seconds
        if heard:
            self._unheard_seconds, self._heard_at_seconds = 0, self.seconds
        return counts and not (wrote or frozen)

    def due(self) -> Look | None:
        limit = self._hang_seconds
        if self._hung:
            return None
        if limit and self.seconds >= self._start_seconds + limit:
            return "hang"
        if self._written and not self._evidence_saved and self.seconds >= EVIDENCE_SECONDS:
            return "evidence"
        share = (limit or EVIDENCE_SECONDS) / _LOOKS_PER_LIMIT
        interval = min(_MOST_SECONDS_BETWEEN_LOOKS, max(_LEAST_SECONDS_BETWEEN_LOOKS, share))
        return "activity" if (limit or self._held) and self._since_look_seconds >= interval else None

    def looked(self, look: Look, held: bool, starting: bool = False) -> bool:
        """Returns whether what was seen is to be saved."""
        self._held, self._since_look_seconds = held, 0
        if held:
            self.seconds = self._confirmed_seconds
            self._heard_at_seconds = min(self._heard_at_seconds, self.seconds)
            return False
        self._confirmed_seconds = self.seconds
        patient = self._extensions < _START_EXTENSIONS and self.seconds < _START_SECONDS
        if look == "hang" and starting and patient:
            self._extensions, self._start_seconds = self._extensions + 1, self.seconds
            return False
        self._hung = look == "hang"
        self._evidence_saved |= look == "evidence"
        return look != "activity"
