"""When to have an errand foresee whether a job misses a limit. It has no clock and no socket."""

from collections.abc import Hashable, Sequence

from stepwire.schemas.errands import ERRAND_KIB
from stepwire.schemas.jobs import NO_LIMIT_SECONDS
from stepwire.schemas.usage import NodePoint

_SHARES = (0.02, 0.05, 0.09, 0.15, 0.3, 0.5, 0.75)
"""Of a time limit. Each look costs a process, so there are few, and most of them early."""
_FIRST_SECONDS = 12.0
_LEAST_WRITES = 3
"""Fewer give no rate."""
_RECENT_POINTS = 12
_LEAST_GROWTH_MS = 10_000
_LEAST_RISE = 0.005
_FIRST_ROOM, _ROOM_FACTOR, _LEAST_ROOM = 0.85, 0.7, 0.03
"""While memory grows, there is a look whenever its free share has shrunk by that factor."""
_TIGHT_SECONDS = 150.0
"""By then a node has reported again."""


class _Countdown:
    def __init__(self, limit_seconds: float | None) -> None:
        self.limit_seconds = limit_seconds
        self.seconds = self.looked_seconds = 0.0

    @property
    def is_due(self) -> bool:
        if self.limit_seconds is None:  # an errand finds it out
            return self.seconds >= max(_FIRST_SECONDS, self.looked_seconds * 4)
        if self.limit_seconds >= NO_LIMIT_SECONDS:
            return False
        times = (max(_FIRST_SECONDS, share * self.limit_seconds) for share in _SHARES)
        return any(self.looked_seconds * 1.2 < each <= self.seconds for each in times)


class Outlook:
    """Of one attempt of a job."""

    def __init__(self, seconds_left: float | None) -> None:
        """None if only Slurm's controller knows the job's limit."""
        self.told: set[str] = set()
        """Resources of which the user has heard."""
        self._job = _Countdown(seconds_left)
        self._steps: dict[Hashable, _Countdown] = {}
        self._writes = 0
        self._room_to_look_at = _FIRST_ROOM
        self._shrunk_room: float | None = None
        self._tight_seconds = 0.0

    @property
    def seconds_left(self) -> float | None:
        limit = self._job.limit_seconds
        return limit and (limit if limit >= NO_LIMIT_SECONDS else limit - self._job.seconds)

    def learn(self, seconds_left: float) -> None:
        self._job.limit_seconds = self._job.seconds + seconds_left

    def see_memory(self, points: Sequence[NodePoint]) -> None:
        """A rough test, which spares the errand to a job whose memory is level."""
        if not (points and (last := points[-1]).capacity_kib):
            return
        room_kib, recent = last.capacity_kib - last.memory_kib, points[-_RECENT_POINTS:]
        if room_kib < ERRAND_KIB:  # an errand must not be what meets the limit
            self._tight_seconds = _TIGHT_SECONDS
        first, middle, room = recent[0], recent[len(recent) // 2], room_kib / last.capacity_kib
        rise_kib = last.memory_kib - first.memory_kib
        grows = min(middle.memory_kib - first.memory_kib, last.memory_kib - middle.memory_kib) > rise_kib / 5
        if grows and rise_kib > last.capacity_kib * _LEAST_RISE and last.ms >= _LEAST_GROWTH_MS:
            seconds = room_kib / rise_kib * (last.ms - first.ms) / 1000
            if _LEAST_ROOM < room <= self._room_to_look_at and seconds < (
                self.seconds_left or NO_LIMIT_SECONDS
            ):
                self._shrunk_room = room

    def advance(self, seconds: float, step_limits: dict[Hashable, float], *, wrote: bool) -> bool:
        """Returns whether a look is due. `step_limits` are those of running steps that have their own."""
        self._steps = {key: self._steps.get(key) or _Countdown(each) for key, each in step_limits.items()}
        self._writes += wrote
        self._tight_seconds -= seconds
        countdowns = [self._job, *self._steps.values()]
        for each in countdowns:
            each.seconds += seconds
        if self._writes < _LEAST_WRITES or self._tight_seconds > 0:
            return False
        for_memory = self._shrunk_room is not None and "memory" not in self.told
        return for_memory or ("time" not in self.told and any(each.is_due for each in countdowns))

    def begin_look(self) -> None:
        self._writes = _LEAST_WRITES - 1
        if self._shrunk_room is not None:
            self._room_to_look_at, self._shrunk_room = self._shrunk_room * _ROOM_FACTOR, None
        for each in (self._job, *self._steps.values()):
            each.looked_seconds = each.seconds if each.is_due else each.looked_seconds
