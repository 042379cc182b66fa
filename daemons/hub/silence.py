"""Deciding when a quiet step is worth a look, and when it is hung. It has no clock and no socket."""

from collections.abc import Sequence
from typing import Literal

from stepwire.schemas.status import TaskProbe

EVIDENCE_SECONDS = 300.0
_LOOKS_PER_LIMIT = 4
_MOST_SECONDS_BETWEEN_LOOKS = 30.0

Look = Literal["activity", "evidence", "hang"]


def is_held(probes: Sequence[TaskProbe]) -> bool:
    """Suspended, frozen along with whoever would answer, or waiting for us to take its output."""
    return all(each.suspended for each in probes) or any(each.activity == "back-pressure" for each in probes)


class Silence:
    """Nothing announces a suspension. So time counts only between two looks that found the tasks free."""

    def __init__(self, hang_seconds: float | None, evidence_saved: bool = False) -> None:
        self.seconds = 0.0
        self._hang_seconds = hang_seconds
        self._evidence_saved = evidence_saved
        self._written = 0
        self._confirmed_seconds = self._since_look_seconds = 0.0
        self._held = self._hung = False

    def restart(self) -> None:
        self.seconds = self._confirmed_seconds = self._since_look_seconds = 0
        self._held = self._hung = False

    def advance(self, seconds: float, written: int, *, counts: bool) -> bool:
        """`written` grows with the step's output. Returns whether it has."""
        if written != self._written:
            self._written = written
            self.restart()
            return True
        if counts:
            self._since_look_seconds += seconds
            self.seconds += 0 if self._held else seconds
        return False

    def due(self) -> Look | None:
        limit = self._hang_seconds
        if self._hung:
            return None
        if limit and self.seconds >= limit:
            return "hang"
        if self._written and not self._evidence_saved and self.seconds >= EVIDENCE_SECONDS:
            return "evidence"
        interval = min(_MOST_SECONDS_BETWEEN_LOOKS, (limit or EVIDENCE_SECONDS) / _LOOKS_PER_LIMIT)
        return "activity" if (limit or self._held) and self._since_look_seconds >= interval else None

    def looked(self, look: Look, held: bool) -> bool:
        """Returns whether what was seen is to be saved."""
        self._held, self._since_look_seconds = held, 0
        if held:
            self.seconds = self._confirmed_seconds
            return False
        self._confirmed_seconds = self.seconds
        self._hung = look == "hang"
        self._evidence_saved |= look == "evidence"
        return look != "activity"
