"""Seeing that a run has become slower. No I/O."""

import math
from collections.abc import Sequence
from statistics import median

from msgspec import Struct

from stepwire.srun.progress.thinning import Point

_NOTABLE_FALL = 2.0
_NOTABLE_SECONDS = 3.0
_SLOW_SAMPLES = 3
_USUAL_SAMPLES = 5


class Slowdown(Struct, frozen=True):
    time_ns: int
    step: int
    rate_before: float
    rate_after: float

    def __str__(self) -> str:
        return (
            f"the rate fell {self.rate_before / self.rate_after:.1f}-fold after step {self.step}, "
            f"from {self.rate_before:.3g} to {self.rate_after:.3g} steps/s"
        )


def slowdown_in(measured: Sequence[Point], shown: Sequence[Point]) -> Slowdown | None:
    """A fall of the rate that lasts to the newest sample. One slow step, as for a checkpoint, is none."""
    rates = measured if len(measured) >= _USUAL_SAMPLES + _SLOW_SAMPLES else shown
    values = [point.value for point in rates]
    if len(values) < _USUAL_SAMPLES + _SLOW_SAMPLES:
        return None
    ceiling = max(values[-_SLOW_SAMPLES:]) * math.sqrt(_NOTABLE_FALL)
    start = len(values) - _SLOW_SAMPLES
    while start and min(values[max(0, start - 2) : start]) <= ceiling:
        start -= 1
    if start < _USUAL_SAMPLES:
        return None
    before, after, last_fast = median(values[:start]), median(values[start:]), rates[start - 1]
    brief = rates is measured and rates[-1].time_ns - last_fast.time_ns < _NOTABLE_SECONDS * 1e9
    if brief or not 0 < after <= before / _NOTABLE_FALL:
        return None
    return Slowdown(last_fast.time_ns, int(last_fast.step or 0), before, after)
