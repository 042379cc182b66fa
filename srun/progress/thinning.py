"""The values of one name in bounded memory, with the extremes of each stretch. No I/O."""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from msgspec import Struct

from stepwire.srun.progress.samples import Sample

_VALUE = attrgetter("value")


class Point(Struct, frozen=True, gc=False):
    index: int
    """Among its loop's samples."""
    time_ns: int
    epoch: float | None
    step: float | None
    value: float


class Column:
    def __init__(self, room: int) -> None:
        self.count = 0
        self._room = room
        self._points: list[Point] = []
        self._width = 1
        """So many of the loop's samples make one stretch."""

    @property
    def last(self) -> float | None:
        return self._points[-1].value if self._points else None

    def extend(self, indices: Sequence[int], samples: Sequence[Sample], values: Sequence[float]) -> None:
        self.count += len(values)
        chosen: Sequence[int] = range(len(values))
        if self.count > self._room and values:
            span = indices[-1] - (self._points[0].index if self._points else indices[0]) + 1
            while span > self._width * self._room // 2:
                self._width *= 2
            size = max(1, self._width * len(values) // (indices[-1] - indices[0] + 1))
            chosen = sorted({0, len(values) - 1, *_extremes(values, size)}) if size > 2 else chosen
        self._points += [
            Point(indices[at], (each := samples[at]).time_ns, each.epoch, each.step, values[at])
            for at in chosen
        ]
        if len(self._points) > 2 * self._room:
            self._points = self.points()

    def points(self) -> list[Point]:
        if self.count <= self._room:
            return self._points
        kept = {each.index: each for each in (self._points[0], self._points[-1])}
        for _, stretch in groupby(self._points, lambda point: point.index // self._width):
            own = [*stretch]
            for at in _extremes([*map(_VALUE, own)], len(own)) if len(own) > 2 else range(len(own)):
                kept[own[at].index] = own[at]
        return [kept[index] for index in sorted(kept)]


def _extremes(values: Sequence[float], size: int) -> list[int]:
    """Of each stretch: the lowest, the highest, and where the first and the last row of NaN begin."""
    found: list[int] = []
    is_finite = math.isfinite(sum(values))
    for start in range(0, len(values), size):
        finite = stretch = values[start : start + size]
        if not is_finite:
            good = [*map(math.isfinite, stretch)]
            begins = [start + at for at, each in enumerate(good) if not each and (at == 0 or good[at - 1])]
            found += begins[:1] + begins[-1:]
            finite = [*filter(math.isfinite, stretch)]
        if finite:
            found += start + stretch.index(min(finite)), start + stretch.index(max(finite))
    return found
