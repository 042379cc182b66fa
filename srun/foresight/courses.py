"""From one writer's lines to its counters, each as a course through the whole of the work. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from stepwire.srun.foresight.lines import Line
from stepwire.srun.foresight.marks import DAY_SECONDS, Count, read_mark, stamp_in

_LEAST_TOTAL = 10
"""Fewer steps are the stages of a script, which are not alike."""
_NEARLY_ALL = 0.8
_OUT_OF_ORDER = 4
"""In a file that ranks share, so many of their lines may overtake another."""


class Point(Struct, frozen=True, gc=False):
    done: float
    seconds: float | None


class Course(Struct, frozen=True, kw_only=True):
    unit: str
    total: float
    points: list[Point]
    """Each is further than the one before."""
    steps: float
    """How many of the smallest steps lie between the first and the last."""
    places: tuple[int, int]
    """Of its first and last line among the writer's."""
    heard_seconds: float
    """When the collector got its last line."""
    is_stamped: bool = False
    """Its times are those of the day, and not those of a bar."""
    left_seconds: float | None = None
    """By its bar's own account."""
    doubt: float = 1
    """The share of the work that is sure to be left, while a count may be of an epoch or of them all."""
    is_least: bool = False
    """In such a doubt, it was taken for that of them all."""


class _Seen(Struct, gc=False):
    count: Count
    epoch: int | None
    seconds: float | None
    place: int


_UNKNOWN_EPOCH = -1


def courses_in(lines: Sequence[Line], *, timed: bool) -> Iterator[Course]:
    """Unless the lines are `timed`, only their own words tell the time."""
    tracks: dict[tuple[str, float, bool], list[_Seen]] = defaultdict(list)
    epochs_of: dict[tuple[str, float, bool], int | None] = {}
    epoch = epochs = lowest = None
    for place, line in enumerate(lines):
        text = line.data.decode(errors="replace")
        if not text and epoch is not None:
            epoch = _UNKNOWN_EPOCH
        if not (mark := read_mark(text)):
            continue
        counts = [mark.count] if mark.count else []
        if mark.epoch is not None and not (mark.count and mark.count.is_whole):
            epoch, epochs = mark.epoch, mark.epochs or epochs
            lowest = epoch if lowest is None else min(lowest, epoch)
            if mark.epochs and not mark.count:
                counts.append(Count(epoch, mark.epochs, "epoch", is_whole=True))
        # Slurm's last words may be glued to a bar.
        seconds = line.seconds if timed else None if " CANCELLED AT " in text else stamp_in(text)
        for count in counts:
            key = count.unit, count.total, count.is_bar
            tracks[key].append(_Seen(count, None if count.is_whole else epoch, seconds, place))
            epochs_of[key] = epochs
    for key, track in tracks.items():
        if course := _course(track, epochs_of[key], lowest == 0, lines[track[-1].place].seconds):
            yield course


def _course(track: list[_Seen], epochs: int | None, from_zero: bool, heard_seconds: float) -> Course | None:
    last, places = track[-1].count, (track[0].place, track[-1].place)
    unit, total, doubt, scale = last.unit, last.total, 1.0, 1.0
    done, is_least = [each.count.done for each in track], False
    known = [each for each in track if each.epoch not in (None, _UNKNOWN_EPOCH)]
    if known and not _runs_through_epochs(known):
        if not epochs:
            return None
        # From 0, "Epoch 0/9" and "Epoch 0/24" name the last epoch, and "Epoch 0/10" their number.
        epochs += from_zero and epochs % 5 == 4
        places_in_epochs = [((each.epoch or 0) - (not from_zero), each.count.done / total) for each in known]
        may_be_whole = all(-0.1 <= share * epochs - before <= 1.1 for before, share in places_in_epochs)
        is_least = may_be_whole and not last.is_bar and total % epochs == 0
        if not is_least:
            done = [before + share for before, share in places_in_epochs]
            if may_be_whole and done[-1] < epochs:
                doubt = (1 - places_in_epochs[-1][1]) / (epochs - done[-1])
            unit, total, scale, track = "epoch", epochs, total, known
    elif unit == "batch" or (total < _LEAST_TOTAL and unit not in ("epoch", "time")):
        return None
    points: list[Point] = []
    is_stamped = sum(each.seconds is not None for each in track) * 2 > len(track)
    for value, seconds in zip(done, _clock(track, is_stamped), strict=True):
        if points and value < points[-min(len(points), _OUT_OF_ORDER)].done + (value == 0 < points[-1].done):
            if points[-1].done >= total * _NEARLY_ALL and value < total * (1 - _NEARLY_ALL):
                return None  # it is one of an unknown number of rounds
            points = []  # the work was started again
        if (not points or value > points[-1].done) and (seconds is not None or not is_stamped):
            points.append(Point(value, seconds))
    if not points or points[-1].done >= total:
        return None
    return Course(
        unit=unit,
        total=total,
        points=points,
        steps=(points[-1].done - points[0].done) * scale if unit != "time" else len(points),
        places=places,
        heard_seconds=heard_seconds,
        is_stamped=is_stamped,
        left_seconds=last.left_seconds if total == last.total and scale == 1 else None,
        doubt=doubt,
        is_least=is_least,
    )


def _runs_through_epochs(track: list[_Seen]) -> bool:
    changes = any(a.epoch != b.epoch for a, b in pairwise(track))
    return changes and all(a.count.done <= b.count.done for a, b in pairwise(track))


def _clock(track: list[_Seen], is_stamped: bool) -> Iterator[float | None]:
    """It runs on where a bar starts anew, and where a time without a date passes midnight."""
    offset = before = 0.0
    for each in track:
        seconds = each.seconds if is_stamped else each.count.elapsed_seconds
        if seconds is not None:
            if is_stamped and before - seconds > DAY_SECONDS / 2 and before < DAY_SECONDS:
                offset += DAY_SECONDS
            elif not is_stamped and seconds < before / 2:
                offset += before + 0.5  # a bar drops the fraction
            before = seconds
        yield None if seconds is None else seconds + offset
