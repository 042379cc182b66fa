"""How fast a course is run. No I/O and no clock."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise, takewhile
from statistics import median

from msgspec import Struct

from stepwire.srun.foresight.courses import Point

_BURST_SECONDS = 0.05
_WARM_UP_SHARE = 1 / 3
_PARTS = 10
_SETTLING_PARTS = 3
_AGREEMENT = 1.25
_LONG_PAUSE = 3

_Moment = tuple[float, float]
"""Seconds, and what was done by then."""


class Pace(Struct, frozen=True, kw_only=True):
    seconds: float
    """For each unit of work, with the pauses for checkpoints and evaluation."""
    least_seconds: float
    """The same, at best. 0 while it has not settled."""
    span_seconds: float
    """For how long it has been seen."""
    longest_pause_seconds: float = 0
    suspended_seconds: float = 0
    """Of the job's, those that fell into the span."""


def _moments(points: Sequence[Point]) -> list[_Moment]:
    """Of lines that a buffer has held back, only the last is on time."""
    moments: list[_Moment] = []
    began = 0.0
    for point in points:
        if point.seconds is None:
            continue
        if moments and point.seconds - began < _BURST_SECONDS:
            moments[-1] = max(point.seconds, moments[-1][0]), point.done
        else:
            moments.append((began := point.seconds, point.done))
    return moments


def _without_suspension(moments: list[_Moment], seconds: float) -> list[_Moment]:
    """Slurm tells how long it was, and the longest pauses tell when."""
    gaps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(moments)]
    usual, cuts = median(gap / work for gap, work in gaps), [0.0] * len(gaps)
    for index in sorted(range(len(gaps)), key=lambda index: gaps[index][1] * usual - gaps[index][0]):
        gap, work = gaps[index]
        if gap > _LONG_PAUSE * usual * work or gap - usual * work >= seconds / 2:
            cuts[index] = min(seconds, gap - usual * work)
            seconds -= cuts[index]
    shifted, shift = moments[:1], 0.0
    for (at, done), cut in zip(moments[1:], cuts, strict=True):
        shifted.append((at - (shift := shift + cut), done))
    return shifted


def _between(a: _Moment, b: _Moment) -> float:
    return (b[0] - a[0]) / (b[1] - a[1])


def _faster_parts(parts: Sequence[float]) -> int:
    """How many of the last are clearly faster than all of the first third."""
    early = min(parts[: len(parts) // 3], default=0)
    return len([*takewhile(lambda part: part * _AGREEMENT < early, reversed(parts))])


def pace_of(points: Sequence[Point], suspended_seconds: float = 0) -> Pace | None:
    """The first third is left out, as the warm-up."""
    moments = _moments(points)
    if len(moments) < 3:
        return None
    ended = moments[-1][0]
    if suspended_seconds:
        moments = _without_suspension(moments, suspended_seconds)
    times, last = [at for at, _ in moments], len(moments) - 1
    span = times[-1] - times[0]
    borders = sorted({bisect_right(times, times[0] + span * n / _PARTS) - 1 for n in range(_PARTS)} | {last})
    parts = [_between(moments[a], moments[b]) for a, b in pairwise(borders)]
    first = bisect_left(times, times[0] + span * _WARM_UP_SHARE)
    faster = _faster_parts(parts)
    if faster > _SETTLING_PARTS:  # the warm-up has taken longer
        first = max(first, borders[-faster])
    first = min(first, last - 2)
    middle = min(max(bisect_left(times, (times[first] + times[-1]) / 2), first + 1), last - 1)
    halves = _between(moments[first], moments[middle]), _between(moments[middle], moments[-1])
    newest = _between(moments[max(0, last - 5)], moments[-1]) * 2  # few steps vary more
    speeds_up = 0 < faster <= _SETTLING_PARTS or min(parts[-1], newest) * _AGREEMENT < min(
        parts[:-1] or parts
    )
    has_settled = not speeds_up and (last - first > 3 or max(halves) <= min(halves) * _AGREEMENT)
    seconds = _between(moments[first], moments[-1])
    return Pace(
        seconds=seconds,
        least_seconds=min(*halves, seconds) * has_settled,
        span_seconds=span,
        longest_pause_seconds=max(b - a for a, b in pairwise(times[first:])),
        suspended_seconds=ended - times[-1],
    )
