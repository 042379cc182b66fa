"""A run's samples as series, in bounded memory, and what they say about it."""

import math
from collections import Counter, deque
from itertools import pairwise
from statistics import median

from msgspec import Struct

from stepwire.srun.progress.divergence import LossWatch
from stepwire.srun.progress.numbers import is_loss
from stepwire.srun.progress.result import Position
from stepwire.srun.progress.scanning import Sample

_LONG_TRACKS = 32
_LONG_SAMPLES = 2048
_SHORT_SAMPLES = 32
_TRACKS = 4096
_NAMES = 256
_NOTABLE_FALL = 2.0
_NOTABLE_SECONDS = 3.0
_SLOW_SAMPLES = 3
_USUAL_SAMPLES = 5
_SAME_MOMENT_NS = 100_000
"""The lines of a log file have made-up times, nanoseconds apart, that only keep them in order."""


class Point(Struct, frozen=True, gc=False):
    time_ns: int
    step: int | None
    value: float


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


class _Track:
    """One bar of one stream, or its lines. It keeps the newest samples, and an even choice of the rest."""

    def __init__(self) -> None:
        self.count = self.counted_steps = 0
        self.names: Counter[str] = Counter()
        self.room = _SHORT_SAMPLES
        self._stride = 1
        self._older: list[Sample] = []
        self._newest: deque[Sample] = deque()

    def add(self, sample: Sample) -> None:
        self.count += 1
        self.counted_steps += not self._newest or sample.numbers.step != self._newest[-1].numbers.step
        if len(self.names) < _NAMES:
            self.names.update(sample.numbers.values.keys())
        self._newest.append(sample)
        if len(self._newest) > self.room // 4:
            leaving = self._newest.popleft()
            rare = any(self.names[name] * self._stride < self.count // 8 for name in leaving.numbers.values)
            if rare or self.count % self._stride == 0:
                self._older.append(leaving)
            if len(self._older) > self.room:
                self._older, self._stride = self._older[::2], self._stride * 2

    @property
    def samples(self) -> list[Sample]:
        return [*self._older, *self._newest]


class RunProgress:
    """Where several tasks or bars give a number, the one that gives it most often speaks for the run."""

    def __init__(self) -> None:
        self.loss = LossWatch[int | None]()
        self._tracks: dict[tuple[object, ...], _Track] = {}
        self._long_tracks = 0

    def add(self, sample: Sample) -> None:
        self.loss.add((sample.stream, sample.worker), sample.numbers.values, sample.numbers.step)
        origin = sample.key.step, sample.stream, sample.worker, sample.numbers.bar
        if origin not in self._tracks:
            if len(self._tracks) >= _TRACKS:
                del self._tracks[min(self._tracks, key=lambda each: self._tracks[each].count)]
            self._tracks[origin] = _Track()
        track = self._tracks[origin]
        if track.count == _SHORT_SAMPLES and self._long_tracks < _LONG_TRACKS:
            track.room, self._long_tracks = _LONG_SAMPLES, self._long_tracks + 1
        track.add(sample)

    def names(self) -> list[str]:
        """The loss and the rate first, then those given most often."""
        counts: Counter[str] = Counter()
        for track in self._tracks.values():
            counts |= track.names
        if self._rates():
            counts["rate"] += 1
        loss = next((name for name, _ in counts.most_common() if is_loss(name)), None)
        return sorted(counts, key=lambda name: (name != loss, name != "rate", -counts[name]))

    def is_curve(self, name: str) -> bool:
        """Not a setting that is printed once by each rank, nor a number that belongs to no step."""
        if name == "rate" or is_loss(name):
            return True
        points = self.series(name)
        return len({point.step for point in points}) > 2 and len({point.value for point in points}) > 1

    def series(self, name: str) -> list[Point]:
        track = self._main_track() if name == "rate" else None
        if name == "rate" and not (track and track.names[name]) and (rates := self._rates()):
            return rates
        if not (track and track.names[name]):
            track = max(self._tracks.values(), key=lambda each: each.names[name], default=None)
        points: list[Point] = []
        for sample in track.samples if track else ():
            numbers = sample.numbers
            if name in numbers.values:
                # A bar that has just moved on still shows the numbers of the step before.
                if numbers.bar is not None and points and points[-1].step == numbers.step:
                    points.pop()
                points.append(Point(sample.time_ns, numbers.step, numbers.values[name]))
        return points

    def position(self) -> Position:
        last = next(reversed(self._counted()), None)
        rates = self.series("rate")
        losses = [self.series(name) for name in self.names()[:1] if is_loss(name)]
        return Position(
            last.numbers.step if last else None,
            last.numbers.total if last else None,
            rates[-1].value if rates else None,
            losses[0][-1].value if losses and losses[0] else None,
        )

    def slowdown(self) -> Slowdown | None:
        """A fall of the rate that lasts to the newest sample. One slow step, as for a checkpoint, is none."""
        measured = self._rates()
        rates = measured if len(measured) >= _USUAL_SAMPLES + _SLOW_SAMPLES else self.series("rate")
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
        return Slowdown(last_fast.time_ns, last_fast.step or 0, before, after)

    def divergence_text(self) -> str:
        if self.loss.first is None:
            return ""
        name, value, step = self.loss.first
        return f"{name} became {value}" + f" at step {step}" * (step is not None)

    def _main_track(self) -> _Track | None:
        """The one that counts the run's steps, not those of loading or evaluation."""
        counting = [track for track in self._tracks.values() if track.samples[-1].numbers.step is not None]

        busiest = max((track.counted_steps for track in counting), default=0)

        def merit(track: _Track) -> tuple[bool, bool, bool, int]:
            has_end, has_loss = bool(track.samples[-1].numbers.total), any(map(is_loss, track.names))
            return has_end and has_loss, track.counted_steps * 4 >= busiest, has_end, track.counted_steps

        return max(counting, key=merit, default=None)

    def _counted(self) -> list[Sample]:
        track = self._main_track()
        return [sample for sample in (track.samples if track else ()) if sample.numbers.step is not None]

    def _rates(self) -> list[Point]:
        """By our clock, between the moments at which the step changed."""
        moments: list[tuple[int, int]] = []
        for sample in self._counted():
            step = sample.numbers.step or 0
            if moments and sample.time_ns - moments[-1][0] < _SAME_MOMENT_NS:
                moments[-1] = sample.time_ns, step
            elif not moments or step != moments[-1][1]:
                moments.append((sample.time_ns, step))
        return [
            Point(time_ns, step, (step - earlier) / ((time_ns - earlier_ns) / 1e9))
            for (earlier_ns, earlier), (time_ns, step) in pairwise(moments)
            if step > earlier and time_ns > earlier_ns
        ]
