"""Ranks that print the same steps into one log without labels, told from a loop that goes back. No I/O.

Each rank is a lane, of which only the newest place is known. Steps that go back to where a lane had stopped
are another rank's. The lines that get further than all lanes are the way of the run.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby, pairwise, zip_longest
from statistics import fmean, median

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas import limits
from stepwire.srun.progress.axes import Way
from stepwire.srun.progress.samples import Sample
from stepwire.srun.progress.thinning import Point

_SLACK = 1.5
_SLACK_OF_A_BLOCK = 3.5
"""In strides. Where blocks meet, lines are glued together and lost."""
_CHANCE_CROSSINGS, _CERTAIN_CROSSINGS = 2, 32
_CERTAIN_REPEATS = 1024
_FIRST_STATES = 4
_BLOCK_LINES = 16
_SAME_END = 0.05

_Key = tuple[float, float]
"""An epoch and a step, of which one may be 0 throughout."""


class _Round(Struct):
    """From a start or a resume to the next."""

    start: _Key
    front: _Key
    heads: list[_Key]
    """Of the lanes, in order."""
    openings: list[int]
    """The indices at which lanes began at the start."""
    depth: int = 1
    returns: int = 0
    """To a lane that was behind."""


class Lanes:
    def __init__(self, way: Way, sample: Sample) -> None:
        """`way` has only gone forwards so far. `sample` is any of its loop."""
        self.way = way
        self.leader = sample
        """The newest to get further than all others."""
        self._attempt = way.attempt
        self._is_epoch_lent = "epoch" not in sample.names
        self._cycles = way.restarts_with_epochs
        self._has_steps = way.last[1] is not None and not sample.loop.is_record
        self._stride = way.stride if self._has_steps else 0
        self._epoch_stride = ((way.last[0] or 0) - (way.first[0] or 0)) / max(1, way.count - 1)
        self._last = self._key(*way.last)
        self._first = self._round = _Round(self._key(*way.first), self._last, [self._last], [0], way.count)
        self._before: tuple[_Round, Way] | None = None
        """The last round, in case it has not ended after all."""
        self._lone: tuple[_Key, int, Sample] | None = None
        """The last line that went back by itself, and its index."""
        self._crossings = self._repeats = 0
        """Returns to an earlier place, and to the same."""
        self.is_certain = False
        """That there are several ranks."""

    @property
    def _is_crossed(self) -> bool:
        return self._crossings > _CHANCE_CROSSINGS

    def _key(self, epoch: float | None, step: float | None) -> _Key:
        if epoch is not None and self._has_steps and self._is_epoch_lent and not self._cycles:
            epoch = self.way.first[0]
        return epoch or 0, (step or 0) if self._has_steps else 0

    def _follows(self, head: _Key, key: _Key, slack: float = _SLACK) -> bool:
        if not self._has_steps:
            return key[0] - head[0] <= (self._epoch_stride or 1) * slack
        is_near = key[1] - head[1] <= (self._stride or math.inf) * slack
        return is_near and key[0] - head[0] <= max(1, self._epoch_stride * _SLACK)

    def sort_in(self, samples: Sequence[Sample], start: int) -> list[Sample]:
        """They are of one attempt. Returns those that can be placed, each with its own lane's epoch."""
        kept: list[Sample] = []
        leaders: dict[int, Sample] = {}
        for each, after in zip_longest(samples, samples[1:]):
            index, own = start + len(kept), self._round
            if self._has_steps and each.step is None:
                leaders[index] = each
                kept.append(each)
                continue
            if self._is_epoch_lent and self._has_steps and each.epoch is not None:
                each = self._in_its_epoch(each)
            key = self._key(each.epoch, each.step)
            if abs(key[1] - self._last[1]) > self._stride * _SLACK_OF_A_BLOCK and self._is_torn(key, after):
                continue
            is_same_attempt = each.loop.attempt == self._attempt
            if is_same_attempt and self._before and self._skips_to(old := self._before[0], key):
                if key > old.front:
                    old.heads = sorted(old.heads + own.heads)[-limits.TASKS :]
                    self._round, self.way = own, _ = self._before
                    self._before, leaders = None, {}
                elif self._crossings or old.returns * 4 > old.depth and key == old.front:
                    old.heads[bisect_left(old.heads, key) - 1] = key
                    continue  # the others have begun again, and have given this step already
            if not is_same_attempt or not self._joins_a_lane(own, key, index):
                self._lead(leaders)
                self._go_back(key, index, each)
                leaders = {}
            elif key > own.front:
                if key[0] != own.front[0] or key[1] - own.front[1] > self._stride:
                    self._stride = max(self._stride, key[1] - own.front[1])
                    self._epoch_stride = max(self._epoch_stride, key[0] - own.front[0])
                own.front, own.depth, leaders[index] = key, own.depth + 1, each
            self._last = key
            kept.append(each)
        self._lead(leaders)
        repeats = self._repeats if self._has_steps and not self.way.lent else 0
        self.is_certain |= self._crossings > _CERTAIN_CROSSINGS or repeats > max(
            _CERTAIN_REPEATS, self.way.count
        )
        return kept

    def _go_back(self, key: _Key, index: int, sample: Sample) -> None:
        """Below all lanes. Of several ranks, one alone may only have lost lines: a resume takes two."""
        own, is_same_attempt = self._round, sample.loop.attempt == self._attempt
        begun = _Round(key, key, [key], [index])
        if is_same_attempt and self._is_crossed and key > own.start:
            if not (self._lone and self._lone[0] == key):
                self._lone = key, index, sample
                own.heads = [key, *own.heads[: limits.TASKS]]
                return
            _, first, sample = self._lone
            begun, index = _Round(key, max(key, self._last), sorted([key, self._last]), [first, index]), first
        self._before = (own, self.way.copy()) if is_same_attempt else None
        self._round, self._attempt, self._lone = begun, sample.loop.attempt, None
        self._lead({index: sample})

    def _lead(self, leaders: dict[int, Sample]) -> None:
        if samples := [*leaders.values()]:
            self.way.extend(samples, [*leaders])
            self.leader = samples[-1]

    def _skips_to(self, old: _Round, key: _Key) -> bool:
        """A run that has gone back gets to its old steps one by one."""
        front = self._round.front
        return front < old.heads[0] < key and not (key[0] == front[0] and self._follows(front, key))

    def _continues_a_lane(self, key: _Key) -> bool:
        own = self._round
        behind = own.heads[at - 1] if (at := bisect_left(own.heads, key)) else own.start
        return self._follows(behind, key, _SLACK_OF_A_BLOCK)

    def _is_torn(self, key: _Key, after: Sample | None) -> bool:
        """Halves of two ranks' lines make up a step that belongs to no lane."""
        if not after or not self._has_steps or after.loop.is_bar or self._round.depth <= _BLOCK_LINES:
            return False
        if self._continues_a_lane(key):
            return False
        following = key[0], after.step or 0
        goes_on = key <= following and self._follows(key, following, _SLACK_OF_A_BLOCK)
        return not goes_on and self._continues_a_lane(following)

    def _joins_a_lane(self, own: _Round, key: _Key, index: int) -> bool:
        heads = own.heads
        at = bisect_left(heads, key) - 1
        if at >= 0 and (heads[at] == self._last or self.is_certain and key == self._last):
            own.returns += key == self._last
            heads[at] = key
            return True
        goes_on = key > self._last and key[0] == self._last[0] and self._follows(self._last, key)
        slack = _SLACK_OF_A_BLOCK if own.depth > _BLOCK_LINES else _SLACK
        if at >= 0 and (key > self._last or self._is_crossed or self._follows(heads[at], key, slack)):
            if key <= self._last:
                own.returns += 1
                self._repeats += key == self._last
                self._crossings += key < self._last and len(own.openings) > 1
            del heads[bisect_left(heads, self._last) if goes_on else at]
            heads.insert(at, key)
            return True
        is_second = slack > _SLACK and key[0] == own.start[0] and self._follows(own.start, key)
        # Each rank's bar is first drawn at a step of its own.
        if key <= own.start or is_second or self.leader.loop.is_bar and own.depth <= _FIRST_STATES:
            if own.returns * 4 > own.depth and at + 1 < len(heads) and not self._follows(key, heads[0]):
                return False  # ranks that kept pace with each other
            own.openings += [index] * (len(heads) < limits.TASKS)
        elif not (len(own.openings) > 1 and self._follows(key, own.front)):
            return False
        if len(heads) < limits.TASKS:
            heads.insert(at + 1, key)
        return True

    def _in_its_epoch(self, sample: Sample) -> Sample:
        """The heading before it may be another rank's."""
        own, epoch, step = self._round, sample.epoch or 0, sample.step or 0
        if not self._cycles:
            self._cycles = epoch > own.front[0] and step <= max(own.start[1], own.front[1] / 2)
            self._cycles &= epoch > (self.leader.epoch or 0) and step <= own.start[1] + self._stride
            if not self._cycles and own.returns and step <= own.front[1]:
                return replace(sample, epoch=own.front[0])
        for head in (self._last, *own.heads) if self._cycles and len(own.openings) > 1 else ():
            if 0 < step - head[1] <= self._stride * _SLACK:
                return sample if head[0] == epoch else replace(sample, epoch=head[0])
        return sample

    def are_ranks(self, losses: Sequence[Point]) -> bool:
        if self.is_certain:
            return True
        is_lent = bool(self.way.lent) if self._has_steps else self._is_epoch_lent
        if self._crossings > _CHANCE_CROSSINGS * is_lent:
            return True
        if self._repeats * 2 >= self.way.count:
            return not is_lent and (self._has_steps or _move_together(losses))
        if is_lent and not self._has_steps:
            return False
        # A bar is not buffered.
        return (
            not self.leader.loop.is_bar
            and self._end_together()
            and _begin_alike(losses, self._first.openings)
        )

    def _end_together(self) -> bool:
        """As when each rank's buffer is written at its exit."""
        first = self._first
        at = int(first.front[0] == first.start[0])
        middle = median(each[at] for each in first.heads)
        slack = (middle - first.start[at]) * _SAME_END
        alike = sum(abs(each[at] - middle) <= slack for each in first.heads)
        # A rank that failed early has written first.
        most = alike > max(2, len(first.heads) / 2) and self._last[at] >= middle - slack
        return len(first.openings) > 1 and first.depth > 2 and (alike == len(first.heads) or most)


def _finite(points: Sequence[Point]) -> list[Point]:
    return [each for each in points if math.isfinite(each.value)]


def _move_together(losses: Sequence[Point]) -> bool:
    """The loss falls from place to place. Where one writer has several lines for a place, it falls within."""
    points = _finite(losses)
    within = between = 0.0
    for old, new in pairwise(points):
        if (old.epoch, old.step) == (new.epoch, new.step):
            within += new.value - old.value
        else:
            between += new.value - old.value
    return between < 0 and between < 3 * within


def _begin_alike(losses: Sequence[Point], openings: Sequence[int]) -> bool:
    """Where steps start again with each epoch, the loss goes on from where it was."""
    laps = groupby(_finite(losses), lambda point: bisect_right(openings, point.index))
    first, *others = [[each.value for each in lap] for _, lap in laps] or [[]]
    if len(first) < 2 or not others:
        return False
    part, pace = len(first) // 4 + 1, abs(first[-1] - first[0]) / (len(first) - 1)
    noise = 4 * max(0, fmean(abs(new - old) for old, new in pairwise(first)) - pace)
    end = fmean(first[-part:])
    onwards = 1 if end - fmean(first[:part]) > noise / math.sqrt(part) else -1
    return all(
        onwards * (fmean(lap[:size]) - start) <= max(abs(end - start) / 2, noise / math.sqrt(size))
        for size, start in ((1, first[0]), (part, fmean(first[:part])))
        for lap in others
    )
