"""The runs in a log file, which has no times but those in its words. No I/O and no clock."""

from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.srun.foresight.courses import Course, Point
from stepwire.srun.foresight.lines import Line
from stepwire.srun.foresight.marks import DAY_SECONDS, stamp_in
from stepwire.srun.foresight.pace import Pace, pace_of
from stepwire.srun.foresight.time_limit import Run

Sightings = dict[tuple[str, str, float], list[Point]]
"""How far each count without times had come whenever its file was read."""

_KEPT_SIGHTINGS = 512
_GRACE_SECONDS = 120
_ZONE_SECONDS = 1800
"""Slurm and the program may tell the time in different zones, which differ by a multiple of this."""


def _cancellations(lines: Sequence[Line]) -> list[tuple[int, float]]:
    """Their places and times."""
    said = ((place, line.data.partition(b" CANCELLED AT ")[2]) for place, line in enumerate(lines))
    return [(place, at) for place, rest in said if rest and (at := stamp_in(rest.decode(errors="replace")))]


def last_run(lines: Sequence[Line]) -> Sequence[Line]:
    """Jobs that follow each other may append to one file."""
    ends = _cancellations(lines)
    earlier = [place for place, at in ends if at < ends[-1][1] - _GRACE_SECONDS]
    return lines[earlier[-1] + 1 :] if earlier else lines


class LogTimes:
    """When the job began and was cancelled, if its lines tell."""

    def __init__(self, writers: Sequence[Sequence[Line]]) -> None:
        self.end = max((at for lines in writers for _, at in _cancellations(lines)), default=None)
        first = (line.data for lines in writers for line in lines[:30] if b" CANCELLED AT " not in line.data)
        stamps = (stamp_in(each.decode(errors="replace")) for each in first)
        self.start = min((each for each in stamps if each and each > DAY_SECONDS), default=None)

    @property
    def seconds(self) -> float | None:
        return self.end - self.start if self.end and self.start and self.end > self.start else None

    def silence_after(self, course: Course) -> float:
        if not (self.end and course.is_stamped):
            return 0
        seconds = self.end - (course.points[-1].seconds or 0)
        return max(0, (seconds + _GRACE_SECONDS) % _ZONE_SECONDS - _GRACE_SECONDS)

    def used_by(self, run: Run) -> float:
        first, last = (run.course.points[index].seconds for index in (0, -1))
        if first is None or last is None:
            return run.pace.span_seconds
        if not run.course.is_stamped:  # a bar has been running since its count was 0
            if self.seconds and self.seconds - last < max(last, _ZONE_SECONDS):
                return max(last, self.seconds)
            return last
        start_up = first - (self.start or first)
        is_its_start = 0 <= start_up < max(last - first, _ZONE_SECONDS)
        return last - first + start_up * is_its_start + run.age_seconds


def sighted(step: str, course: Course, seconds: float, sightings: Sightings) -> Course:
    """With the times at which a reader who comes back has found it so far."""
    points, done = sightings.setdefault((step, course.unit, course.total), []), course.points[-1].done
    if points and done < points[-1].done:
        points.clear()
    if not points or done > points[-1].done:
        points.append(Point(done, seconds))
    if len(points) > _KEPT_SIGHTINGS:
        del points[1:-1:2]
    return replace(course, points=list(points), steps=done - points[0].done)


def pace_in_log(course: Course, whole_seconds: float | None, suspended_seconds: float) -> Pace | None:
    """By its own times, or else its bar's estimate, or else the `whole_seconds` of a job that has ended."""
    first, last = course.points[0], course.points[-1]
    if pace := pace_of(course.points, suspended_seconds):
        return pace
    if course.left_seconds:
        seconds = course.left_seconds / (course.total - last.done)
        return Pace(seconds=seconds, least_seconds=0, span_seconds=last.seconds or 0)
    if whole_seconds and len(course.points) > 2:
        stride = course.points[1].done - first.done
        seconds = whole_seconds / (last.done - max(0, first.done - stride))
        return Pace(seconds=seconds, least_seconds=0, span_seconds=whole_seconds)
    return None


def is_left_behind(run: Run, others: Sequence[Run]) -> bool:
    """A later count of the same writer has run for longer than this one ever paused."""
    later = [each.pace.span_seconds for each in others if each.course.places[0] > run.course.places[1]]
    return not replace(run, silent_seconds=max(later, default=0)).goes_on
