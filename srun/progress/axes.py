"""One axis for a loop whose steps start again with each epoch, or go back after a requeue. No I/O."""

import copy
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count

from msgspec import Struct

from stepwire.srun.progress.result import Axis, Border, Curve
from stepwire.srun.progress.samples import Sample
from stepwire.srun.progress.thinning import Point

_TURNS = 4096
_EPOCH_BORDERS = 200
_RESUMES = 32
_MOST = 0.8

Place = tuple[float | None, float | None]
"""An epoch and a step."""


class _Turn(Struct, gc=False):
    """Where a loop goes back, or another attempt takes over."""

    index: int
    before: Place
    after: Place
    attempt: int | None
    is_next_epoch: bool


class Way:
    """What a loop's counters have done."""

    def __init__(self) -> None:
        self.count = self.moves = self.epoch_moves = self.stepless = self.lent = 0
        self.first: Place = None, None
        self.turns: list[_Turn] = []
        self.epochs: list[tuple[int, Place]] = []
        """Where they begin."""
        self.lacks_first_epoch = False
        self.is_shared = False
        """It is that of the lines that got furthest, among those of several ranks."""
        self._restarts = self._goings_on = 0
        """Of the steps, when the next epoch began."""
        self.longest = self.total = self.stride = 0.0
        self.lowest_epoch: float | None = None
        self.last: Place = None, None
        self.attempt: int | None = None

    @property
    def restarts_with_epochs(self) -> bool:
        return self._restarts > self._goings_on

    @property
    def is_straight(self) -> bool:
        """Each line has got further than the one before it, if lines count anything."""
        moves = self.moves + self.stepless if self.moves else self.epoch_moves
        goes_on = all(each.is_next_epoch or each.attempt for each in self.turns)
        return self.last == (None, None) or goes_on and moves >= self.count

    def copy(self) -> "Way":
        other = copy.copy(self)
        other.turns, other.epochs = self.turns[:], self.epochs[:]
        return other

    def extend(self, samples: Sequence[Sample], indices: Sequence[int] = ()) -> None:
        """They are of one attempt. Without `indices`, they are all of their loop."""
        if not self.count:
            self.first, self.attempt = (samples[0].epoch, samples[0].step), samples[0].loop.attempt
        attempt = None if samples[0].loop.attempt == self.attempt else samples[0].loop.attempt
        self.attempt = samples[0].loop.attempt
        epoch, step = self.last
        stepless = moves = 0
        for index, each in zip(indices or count(self.count), samples, strict=False):
            now = each.step
            if each.epoch == epoch and now is not None and step is not None and now > step and not attempt:
                moves += 1
                self.stride, step = now - step, now
                continue
            stepless += now is None
            moves += now is not None and (each.epoch, now) != (epoch, step)
            # A Trainer prints one record for a step, unless it has resumed.
            is_again = now is not None and now == step and each.loop.is_record and not each.is_lent
            self._turn(index, (epoch, step), (each.epoch, now), attempt, is_again)
            epoch, step, attempt = (
                epoch if each.epoch is None else each.epoch,
                step if now is None else now,
                None,
            )
        self.last, self.longest = (epoch, step), max(self.longest, step or 0)
        self.total = max(self.total, samples[0].total or 0, samples[-1].total or 0)
        self.lent += sum([each.is_lent for each in samples])
        self.count, self.moves, self.stepless = (
            self.count + len(samples),
            self.moves + moves,
            self.stepless + stepless,
        )

    def _turn(self, index: int, before: Place, after: Place, attempt: int | None, is_again: bool) -> None:
        (old_epoch, old), (epoch, step) = before, after
        self.longest = max(self.longest, old or 0)
        goes_back = is_again or old is not None and step is not None and step < old
        restarts = False
        if epoch is not None and epoch != old_epoch:
            self.epoch_moves += 1
            self.lacks_first_epoch |= goes_back and self.lowest_epoch is None
            self.lowest_epoch = epoch if self.lowest_epoch is None else min(self.lowest_epoch, epoch)
            is_next = old_epoch is None or epoch > old_epoch
            is_whole = epoch % 1 == 0 and (old_epoch or 0) % 1 == 0
            if is_next and is_whole and old is not None and step is not None and not attempt:
                restarts = step <= old
                self._restarts += restarts
                self._goings_on += not restarts and old_epoch is not None
                goes_back &= not (self.restarts_with_epochs and self._restarts > _RESUMES)
            goes_back |= not is_next
            if index and epoch // 1 != (old_epoch or 0) // 1 and len(self.epochs) <= _EPOCH_BORDERS:
                self.epochs.append((index, after))
        if (goes_back or attempt) and len(self.turns) < _TURNS:
            self.turns.append(_Turn(index, before, after, attempt, restarts))


class Placement:
    def __init__(self, way: Way) -> None:
        self._way = way
        self._by_epochs = way.restarts_with_epochs
        guess = way.longest + (way.stride if way.first[1] == 0 else 0)
        self._length = max(way.total, way.longest) if way.total else guess
        self.warnings: list[str] = []
        self.borders: list[Border] = []
        self.axis = self._choose()
        if way.is_shared:
            self.warnings.append(
                f"several values share each {self.axis}: they may be of several ranks, "
                "which `srun --label` tells apart"
            )
        self._starts, self._offsets, self._ends = [0], [0.0], [float("inf")]
        """Of each part between two turns: its first index, what is added to it, and where it is cut off."""
        if self.axis != "sample":
            self._join()
        else:
            self.borders += [Border(t.index + 1, "attempt", t.attempt) for t in way.turns if t.attempt]
        for index, place in way.epochs if self.axis != "epoch" and len(way.epochs) <= _EPOCH_BORDERS else ():
            start = (place[0], 0) if self._by_epochs else place
            if (x := self.x(index, start)) is not None:
                self.borders.append(Border(x, "epoch", int(place[0] or 0)))
        self.borders = sorted(set(self.borders), key=lambda border: (border.x, border.kind))

    def _choose(self) -> Axis:
        way = self._way
        counted = way.count - way.stepless
        has_steps = counted >= way.count * _MOST and (way.moves > 1 or way.count <= 2)
        has_epochs = way.epoch_moves >= max(1, (way.count - 1) * _MOST)
        is_distinct = way.moves >= (counted - 1) * _MOST
        if len(way.turns) >= _TURNS:
            self.warnings.append(
                "its steps go back too often to be joined, so its values are numbered in order"
            )
            return "sample"
        if has_steps and (not way.lent or is_distinct and not (has_epochs and self._by_epochs)):
            if way.lent:
                self.warnings.append("its lines have no step: each is guessed from the line or bar before it")
            if not is_distinct:
                self.warnings.append("several values share each step: they may be of several ranks or loops")
            if way.stepless:
                self.warnings.append(
                    f"{way.stepless} of its lines are left out, since their step is not known"
                )
            if self._by_epochs and not way.total:
                self.warnings.append(
                    f"its steps start again in each epoch, which is guessed to have {self._length:g}"
                )
            elif self._by_epochs and (way.lowest_epoch or 0) > 1 + way.lacks_first_epoch:
                self.warnings.append("its first epochs are missing, and are guessed to count from 1")
            return "step"
        if has_epochs:
            return "epoch"
        if way.count > 1:
            self.warnings.append("its steps are not known, so its values are numbered in order")
        return "sample"

    def _own_x(self, place: Place) -> float | None:
        epoch, step = place
        if self.axis == "epoch":
            return epoch
        if step is None or not self._by_epochs:
            return step
        first = min(self._way.lowest_epoch or 0, 1) - self._way.lacks_first_epoch
        return (0 if epoch is None else epoch - first) * self._length + step

    def _join(self) -> None:
        way = self._way
        stride = way.stride if self.axis == "step" else 1
        start = self._own_x(way.first) or 0
        own = [each for each in way.turns if not (each.is_next_epoch and self._by_epochs)]
        turns = [(each, self._own_x(each.before) or 0, self._own_x(each.after) or 0) for each in own]
        turns = [(turn, old, new) for turn, old, new in turns if new <= old or turn.attempt]
        resumes = sum(new > start + stride / 2 and not turn.attempt for turn, _, new in turns)
        is_shuffled = resumes > min(_RESUMES, max(1, way.count // 8))
        if is_shuffled:
            self.warnings.append("its steps are out of order: its lines may be of several ranks or loops")
        laps, lap_start, went_back = 0, 0, []
        for turn, old, new in turns:
            offset = self._offsets[-1]
            is_lap = new < old and (new <= start + stride / 2 or is_shuffled and new < old / 4)
            if is_lap:
                whole = way.total if self.axis == "step" and not (self._by_epochs or turn.attempt) else 0
                offset += max(whole, old + (stride if new == 0 else 0))
                laps, lap_start = laps + 1, len(self._ends)
            elif new <= old and (turn.attempt or not is_shuffled):
                self._ends[lap_start:] = [min(end, new + offset) for end in self._ends[lap_start:]]
                went_back.append(new)
            elif not turn.attempt:
                continue
            self._starts.append(turn.index)
            self._offsets.append(offset)
            self._ends.append(float("inf"))
            if turn.attempt:
                self.borders.append(Border(new + offset, "attempt", turn.attempt))
            elif len(turns) <= _EPOCH_BORDERS:
                self.borders.append(Border(new + offset, "restart", len(self._starts) - 1))
        if laps:
            times = "once" if laps == 1 else f"{laps} times"
            self.warnings.append(f"its {self.axis}s start again {times}, and are counted on from there")
        if went_back:
            places = ", ".join(f"{each:.10g}" for each in went_back[:4]) + ", ..." * (len(went_back) > 4)
            self.warnings.append(
                f"it was done again from {self.axis} {places} on: only the later values are shown"
            )

    def x(self, index: int, place: Place) -> float | None:
        """None if the place is unknown, or a later attempt has gone over it again."""
        if self.axis == "sample":
            return index + 1
        part, own = bisect_right(self._starts, index) - 1, self._own_x(place)
        if own is None or own + self._offsets[part] >= self._ends[part]:
            return None
        return own + self._offsets[part]

    def curve(self, points: Sequence[Point]) -> Curve:
        placed = ((self.x(each.index, (each.epoch, each.step)), each.value) for each in points)
        return sorted({(x, y): None for x, y in placed if x is not None}, key=lambda point: point[0])
