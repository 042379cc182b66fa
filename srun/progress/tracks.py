"""One loop of one writer through all attempts, in bounded memory. No I/O."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise

from stepwire.srun.progress.axes import Way
from stepwire.srun.progress.divergence import LossWatch
from stepwire.srun.progress.lanes import Lanes
from stepwire.srun.progress.names import is_evaluation, is_loss
from stepwire.srun.progress.samples import Loop, Sample
from stepwire.srun.progress.thinning import Column, Point

_NAMES = 128
_SAME_MOMENT_NS = 100_000


class Track:
    def __init__(self, loop: Loop, room: int) -> None:
        self.loop, self.room = loop, room
        self.waiting: list[Sample] = []
        """Samples cost far less in bulk."""
        self.way = Way()
        self._lanes: Lanes | None = None
        self._size = 0
        self.columns: dict[str, Column] = {}
        self.loss = LossWatch[tuple[int, Sample]]()
        self._spaced: list[tuple[int, Sample]] = []
        self._stride = 1
        self._newest: list[Sample] = []

    @property
    def last(self) -> Sample:
        return self._lanes.leader if self._lanes and self.way.is_shared else self._newest[-1]

    def count(self, name: str) -> int:
        return self.columns[name].count if name in self.columns else 0

    def settle(self, *, is_last: bool = False) -> None:
        samples = self.waiting[:]
        self.waiting.clear()
        if self.loop.is_bar and samples:
            samples = self._last_states(samples)
            if not is_last and samples:
                self.waiting.append(samples.pop())
        for _, own in groupby(samples, lambda each: each.loop.attempt):
            if placed := self._follow([*own]):
                self._extend(placed)
        if is_last and (lanes := self._lanes):
            name = min(self.columns, key=lambda each: (not is_loss(each), each == "epoch"), default=None)
            if lanes.are_ranks(self.columns[name].points() if name else []):
                self.way = lanes.way
                self.way.is_shared = True

    def _follow(self, samples: list[Sample]) -> list[Sample]:
        """As one writer's, and from the first step that does not go on, as those of several too."""
        if self._lanes:
            samples = self._lanes.sort_in(samples, self._size)
            if samples and not self._lanes.is_certain:
                self.way.extend(samples)
            return samples
        before = self.way.copy()
        self.way.extend(samples)
        if self.way.is_straight:
            return samples
        placed = (at for at, each in enumerate(samples, 1) if (each.epoch, each.step) != (None, None))
        head = samples[: next(placed)] if before.last == (None, None) else []
        if head:
            before.extend(head)
        self.way, self._lanes = before, Lanes(before.copy(), (head or self._newest)[-1])
        if rest := self._lanes.sort_in(samples[len(head) :], before.count):
            self.way.extend(rest)
        return head + rest

    def _last_states(self, states: list[Sample]) -> list[Sample]:
        """A bar that has just moved on, or was set back to 0, still shows the numbers of the step before."""
        begun = bool(self.way.count)
        states = [each for each in states if (begun := begun or bool(each.step)) == bool(each.step)]
        return [a for a, b in pairwise(states) if (a.step, a.epoch) != (b.step, b.epoch)] + states[-1:]

    def _extend(self, samples: list[Sample]) -> None:
        start = self._size
        self._size += len(samples)
        is_finite = True
        for name, (indices, own, values) in _by_name(samples, start).items():
            if name not in self.columns and len(self.columns) >= _NAMES:
                continue
            column = self.columns.get(name) or self.columns.setdefault(name, Column(self.room))
            if self.loop.is_bar and (is_evaluation(name) or name.endswith("_epoch")):
                # It stays on the bar through the next epoch.
                changes = enumerate(zip(own, values, [column.last, *values], strict=False))
                new = [at for at, (s, value, old) in changes if repr(value) != repr(old) or s.step == s.total]
                indices, own, values = (
                    [indices[n] for n in new],
                    [own[n] for n in new],
                    [values[n] for n in new],
                )
            column.extend(indices, own, values)
            is_finite &= math.isfinite(sum(values))
        for index, each in enumerate(samples, start) if self.loss.first or not is_finite else ():
            self.loss.add(None, each.named(), (index, each))
        self._newest = (self._newest + samples)[-self.room // 4 :]
        while self._size > self._stride * self.room:
            self._stride *= 2
            self._spaced = self._spaced[::2]
        self._spaced += [
            (start + at, samples[at]) for at in range(-start % self._stride, len(samples), self._stride)
        ]

    def _even_choice(self) -> list[tuple[int, Sample]]:
        start = self._size - len(self._newest)
        return [*(each for each in self._spaced if each[0] < start), *enumerate(self._newest, start)]

    def shown_rates(self) -> list[Point]:
        rates = ((index, each, each.named().get("rate")) for index, each in self._even_choice())
        return [
            Point(index, each.time_ns, each.epoch, each.step, rate) for index, each, rate in rates if rate
        ]

    def measured_rates(self) -> list[Point]:
        """By our clock, between the moments at which the step changed."""
        moments: list[tuple[int, Sample]] = []
        for index, each in self._even_choice():
            if each.step is None or self.way.is_shared and moments and _lags(each, moments[-1][1]):
                continue
            if moments and each.time_ns - moments[-1][1].time_ns < _SAME_MOMENT_NS:
                moments[-1] = index, each
            elif not moments or each.step != moments[-1][1].step:
                moments.append((index, each))
        return [
            Point(index, new.time_ns, new.epoch, new.step, steps / ((new.time_ns - old.time_ns) / 1e9))
            for (_, old), (index, new) in pairwise(moments)
            if (steps := (new.step or 0) - (old.step or 0)) > 0
            and new.time_ns > old.time_ns
            and new.loop.attempt == old.loop.attempt
            and (new.epoch == old.epoch or not self.way.restarts_with_epochs)
        ]


def _lags(sample: Sample, other: Sample) -> bool:
    own, others = ((each.loop.attempt, each.epoch or 0, each.step or 0) for each in (sample, other))
    return own <= others


_Values = tuple[Sequence[int], Sequence[Sample], Sequence[float]]


def _by_name(samples: list[Sample], start: int) -> dict[str, _Values]:
    if len({each.names for each in samples}) == 1:
        indices = range(start, start + len(samples))
        columns = zip(*[each.values for each in samples], strict=False)
        return {
            name: (indices, samples, values) for name, values in zip(samples[0].names, columns, strict=False)
        }
    found: dict[str, tuple[list[int], list[Sample], list[float]]] = defaultdict(lambda: ([], [], []))
    for index, each in enumerate(samples, start):
        for name, value in zip(each.names, each.values, strict=False):
            places, own, values_so_far = found[name]
            places.append(index)
            own.append(each)
            values_so_far.append(value)
    return dict(found)
