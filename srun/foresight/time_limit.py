"""Whether the work fits into a time limit. No I/O and no clock."""

import math
from collections.abc import Sequence

from msgspec import Struct

from stepwire.schemas.times import format_duration
from stepwire.srun.foresight.courses import Course
from stepwire.srun.foresight.forecast import Forecast, Work, place_text, time_flag
from stepwire.srun.foresight.pace import Pace

_TOLERANCE = 1.02
_LEAST_SECONDS = 5.0
_SEEN_SHARE = 0.05
_MOST_SEEN_SECONDS = 1200.0
_MANY_STEPS = 50
_LEAST_SILENCE_SECONDS = 30.0
_LONGEST_SECONDS = 3650 * 86400
"""A total that is further off only means that the program goes on until it is stopped."""


class Run(Struct, frozen=True):
    """A course of one step, with its pace."""

    step: str
    course: Course
    pace: Pace
    silent_seconds: float = 0
    """Since it was last heard of."""
    age_seconds: float = 0
    """Since its last point."""

    @property
    def work_left(self) -> float:
        return self.course.total - self.course.points[-1].done

    @property
    def seconds_left(self) -> float:
        return self.work_left * self.pace.seconds - self.age_seconds

    @property
    def goes_on(self) -> bool:
        """Otherwise it hangs, or the program has left that loop."""
        usual = max(_LEAST_SILENCE_SECONDS, 3 * self.pace.longest_pause_seconds, self.pace.span_seconds / 5)
        return self.silent_seconds <= usual and self.seconds_left < _LONGEST_SECONDS

    @property
    def needs(self) -> str:
        return "needs at least" if self.course.is_least else "needs"

    def work(self, seconds: float) -> Work:
        """With where it is so much later."""
        course, done = self.course, self.course.points[-1].done
        later = done + (seconds + self.age_seconds) / self.pace.seconds if seconds else done
        return Work(course.unit, done, course.total, round(min(later, course.total), 9))


class Allowance(Struct, frozen=True):
    limit_seconds: float | None
    used_seconds: float
    of_step: bool = False
    """It is that of the step's own `srun --time`."""

    def flag(self, needed_seconds: float) -> str:
        return "srun " * self.of_step + time_flag(max(needed_seconds, self.limit_seconds or 0))


def _surely_misses(run: Run, limit: float, used: float) -> bool:
    """The clearer the miss, the sooner a pace is trusted. A few slow steps may be a warm-up, however slow."""
    least = used - run.age_seconds + run.work_left * run.course.doubt * run.pace.least_seconds
    if not run.pace.least_seconds or least <= limit * _TOLERANCE:
        return False
    wanted = limit * _SEEN_SHARE
    if run.course.steps >= _MANY_STEPS:
        wanted = min(_MOST_SEEN_SECONDS, wanted / math.sqrt(least / limit))
    return run.pace.span_seconds >= max(_LEAST_SECONDS, wanted)


def will_miss(runs: Sequence[Run], allowance: Allowance) -> Forecast | None:
    limit, used = allowance.limit_seconds, allowance.used_seconds
    missing = [run for run in runs if limit and _surely_misses(run, limit, used)]
    if not (limit and missing):
        return None
    run, left = max(missing, key=lambda each: each.seconds_left), max(0, limit - used)
    work, needed = run.work(left), used + run.seconds_left
    whose = "the step's own" if allowance.of_step else "its"
    return Forecast(
        resource="time",
        step=run.step,
        text=f"at this rate it reaches {place_text(work, work.at_limit)} by {whose} time limit of "
        f"{format_duration(limit)}; it {run.needs} {allowance.flag(needed)}",
        advice=[allowance.flag(needed)],
        seconds_left=round(left),
        limit=limit,
        needed=round(needed),
        work=work,
    )


def has_missed(run: Run, allowance: Allowance) -> Forecast:
    """For the same run again, from where it started."""
    work, needed = run.work(0), allowance.used_seconds + max(0, run.seconds_left)
    flag = allowance.flag(needed)
    return Forecast(
        resource="time",
        step=run.step,
        text=f"it reached {place_text(work, work.done)}; at that rate it {run.needs} {flag}",
        advice=[flag],
        limit=allowance.limit_seconds,
        needed=round(needed),
        work=work,
    )


def has_missed_untimed(step: str, course: Course) -> Forecast | None:
    """Where nothing tells a time, the share of the work still does."""
    first, done = course.points[0].done, course.points[-1].done
    if len(course.points) < 3:
        return None
    work, times = Work(course.unit, done, course.total, done), (course.total - first) / (done - first)
    text = f"it reached {place_text(work, done)}; at that rate it needs {times:.1f} times its time limit"
    return Forecast(resource="time", step=step, text=text, work=work)
