"""When to have an errand foresee whether a job misses a limit. It has no clock and no socket."""

from collections.abc import Hashable

from stepwire.schemas.jobs import NO_LIMIT_SECONDS

_SHARES = (0.02, 0.05, 0.09, 0.15, 0.3, 0.5, 0.75)
"""Of a time limit. Each look costs a process, so there are few, and most of them early."""
_FIRST_SECONDS = 12.0
_LEAST_WRITES = 3
"""Fewer give no rate."""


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

    @property
    def seconds_left(self) -> float | None:
        limit = self._job.limit_seconds
        return limit and (limit if limit >= NO_LIMIT_SECONDS else limit - self._job.seconds)

    def learn(self, seconds_left: float) -> None:
        self._job.limit_seconds = self._job.seconds + seconds_left

    def advance(self, seconds: float, step_limits: dict[Hashable, float], *, wrote: bool) -> bool:
        """Returns whether a look is due. `step_limits` are those of running steps that have their own."""
        self._steps = {key: self._steps.get(key) or _Countdown(each) for key, each in step_limits.items()}
        self._writes += wrote
        countdowns = [self._job, *self._steps.values()]
        for each in countdowns:
            each.seconds += seconds
        is_due = self._writes >= _LEAST_WRITES and any(each.is_due for each in countdowns)
        return is_due and "time" not in self.told

    def begin_look(self) -> None:
        self._writes = _LEAST_WRITES - 1
        for each in (self._job, *self._steps.values()):
            each.looked_seconds = each.seconds
