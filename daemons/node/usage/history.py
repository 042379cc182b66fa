"""A history of bounded size, and when to add to it and report it. Has no clock."""

import math
import random
from collections.abc import Collection
from typing import TypeVar

from stepwire.schemas import limits
from stepwire.schemas.usage import GAUGES, GpuPoint, NodePoint, RankPoint

Point = TypeVar("Point", RankPoint, NodePoint, GpuPoint)

_MOST_POINTS, _LEAST_POINTS, _POINTS_OF_A_NODE = 48, 8, 4096
_FIRST_BYTES = 96 * limits.KIB
_BYTES_PER_SECOND = 8
"""With the first ones, 790 KB for a rank and a day."""
_RECORD_BYTES = 100
_CPU_SHARE, _EARLY_CPU_SECONDS = 0.0025, 0.02
_FIRST_PAUSE_SECONDS, _USUAL_PAUSE_SECONDS = 0.25, 2.0
_LEAST_SECONDS, _MOST_SECONDS = 2.0, 120.0


def points_kept(ranks: int) -> int:
    return max(_LEAST_POINTS, min(_MOST_POINTS, _POINTS_OF_A_NODE // max(1, ranks)))


def _merged(gone: Point, heir: Point) -> Point:
    end = 1 + GAUGES[type(heir)]
    return type(heir)(heir.ms, *map(max, gone[1:end], heir[1:end]), *heir[end:])


def extend(points: list[Point], point: Point, most: int) -> None:
    """Older points lie further apart. One that goes leaves its peaks to the next."""
    points.append(point)
    while len(points) > most:
        times = [each.ms for each in points]
        index = min(
            range(1, len(points) - 1),
            key=lambda at: (times[at + 1] - times[at - 1]) / math.sqrt(point.ms - times[at] + 1),
        )
        points[index : index + 2] = [_merged(points[index], points[index + 1])]


class ReportPace:
    """Often in a young step. Routine reports leave half of the first bytes for urgent ones."""

    def __init__(self) -> None:
        self._reported_at = 0.0
        self._spent_bytes = 0

    def is_due(self, seconds: float, ranks: int, *, urgent: bool) -> bool:
        interval = max(_LEAST_SECONDS, min(_MOST_SECONDS, seconds / 5))
        allowed_bytes = ranks * (_FIRST_BYTES * (1 if urgent else 0.5) + _BYTES_PER_SECOND * seconds)
        is_time = urgent or not self._spent_bytes or seconds - self._reported_at >= interval
        return is_time and self._spent_bytes < allowed_bytes

    def reported(self, seconds: float, size_bytes: int) -> None:
        self._reported_at = seconds
        self._spent_bytes += size_bytes + _RECORD_BYTES


def pause_seconds(seconds: float, costs: Collection[float]) -> float:
    """`costs` has the CPU seconds of the last samples. One that was dear, as the first is, leaves no debt.

    It is uneven, or it might always meet one moment of a training step.
    """
    share = _CPU_SHARE + _EARLY_CPU_SECONDS / max(1.0, seconds)
    affordable = sorted(costs)[len(costs) // 2] / share if len(costs) > 2 else 0
    usual = max(_FIRST_PAUSE_SECONDS, min(_USUAL_PAUSE_SECONDS, seconds / 20))
    return max(usual, affordable) * random.uniform(0.8, 1.2)
