"""What one line says of how far the work has come, and of when it was written."""

import calendar
import re

from msgspec import Struct

from stepwire.schemas.progress import STEP, step_in
from stepwire.srun.progress.counters import count_in, epoch_in, is_aside
from stepwire.srun.progress.numbers import read_numbers

HINT = re.compile(rb"(?i)/ *\d|of +\d|epoch|step|iter|batch|cycle|cancelled at")
"""Other lines have no mark."""

_WORD_AFTER = re.compile(r"[\s:\](\[-]*[a-z]+(?![\w ]{0,12}[=:]|[\w]* [\d.]+|[\w]* (?:loss|acc))", re.I)
_BAR_TIMES = re.compile(r"\[(\d[\d:]{3,12})<(\d[\d:]{3,12})?|(\d+:\d\d:\d\d) • (\d+:\d\d:\d\d)?")
_CONVERGES = re.compile(r"(?i)resid|toleran|\btol\b|converg")
_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
_CLOCK = r"(?P<clock>[012]\d:[0-5]\d:[0-5]\d)(?:[.,](?P<part>\d{1,9}))?"
_STAMPS = [
    re.compile(each)
    for each in (
        rf"(?P<year>20\d\d)[-/](?P<month>[01]\d)[-/](?P<day>[0-3]\d)[T _]{_CLOCK}",
        rf"(?P<month>[01]\d)/(?P<day>[0-3]\d)/(?P<year>20\d\d) {_CLOCK}",
        rf"(?P<month>{'|'.join(_MONTHS)}) +(?P<day>[0-3]?\d) {_CLOCK}(?: [\w+-]{{2,5}})? (?P<year>20\d\d)",
        rf"^[\[(]?(?:[A-Z]+[ :\]]+\[?)?(?:[IWE]?\d\d[-/]?\d\d |[A-Z][a-z]{{2}} +\d\d? )?{_CLOCK}",
    )
]
DAY_SECONDS = 86400


class Count(Struct, frozen=True, gc=False):
    done: float
    total: float
    unit: str
    is_bar: bool = False
    is_whole: bool = False
    """It counts through all epochs."""
    elapsed_seconds: float | None = None
    left_seconds: float | None = None
    """These two by a bar's own account."""


class Mark(Struct, frozen=True, gc=False):
    count: Count | None
    epoch: int | None = None
    epochs: int | None = None


def _seconds(clock: str | None) -> float | None:
    parts = [int(part) for part in (clock or "").split(":") if part]
    return sum(part * 60**place for place, part in enumerate(reversed(parts))) if parts else None


def read_mark(text: str) -> Mark | None:
    """None also for loading, evaluation and the like, whose end is not the job's."""
    epoch = epoch_in(text)
    numbers, count = read_numbers(text), None
    if numbers and numbers.is_bar:
        title = re.split(r"\d+%\||[|━]", text, maxsplit=1)[0]
        if is_aside(title) or "B/s" in text:
            return None
        if numbers.step is not None and numbers.total:
            times = [*filter(None, found.groups())] if (found := _BAR_TIMES.search(text)) else []
            elapsed, left, *_ = map(_seconds, [*times, None, None])
            unit = "epoch" if not epoch and "epoch" in title.lower() else "step"
            is_whole = unit == "epoch" or bool(epoch and epoch.start() >= len(title) and not epoch[2])
            count = Count(numbers.step, numbers.total, unit, True, is_whole, elapsed, left)
    elif found := count_in(text, epoch):
        after = _WORD_AFTER.match(text, found.end())
        if is_aside(text[: found.start()]) or (after and is_aside(after[0])):
            return None
        said = found.groupdict()
        unit = {"t": "time", "iter": "iteration"}.get(unit := (said.get("unit") or "step").lower(), unit)
        if unit in ("iteration", "cycle") and _CONVERGES.search(text):
            return None  # a solver's total is only where it would give up
        is_whole = bool(said.get("whole") or (epoch and epoch.start() > found.start() and not epoch[2]))
        done, total = (float(said[name].replace(",", "")) for name in ("done", "total"))
        count = Count(done, total, unit, is_whole=is_whole) if total else None
    elif epoch and is_aside(text[: epoch.start()]):
        return None
    if not epoch:
        return Mark(count) if count else None
    return Mark(count, int(epoch[1]), int(epoch[2] or 0) or None)


def step_of_work(text: str) -> object:
    """Something that differs from step to step, also without a total. None for any other line."""
    if mark := read_mark(text):
        return mark.epoch, mark.count and mark.count.done
    found = STEP.search(text)
    return step_in(text) if found and found[1] and not is_aside(text[: found.start()]) else None


def stamp_in(text: str) -> float | None:
    """Seconds, in whatever zone the line was written. Less than a day, if it has no date."""
    if not (found := next(filter(None, (each.search(text, 0, 200) for each in _STAMPS)), None)):
        return None
    said = found.groupdict()
    seconds = (_seconds(said["clock"]) or 0) + float(f"0.{said['part'] or 0}")
    if "year" not in said:
        return seconds
    month = _MONTHS.index(said["month"]) + 1 if said["month"] in _MONTHS else int(said["month"])
    if not (1 <= month <= 12 and int(said["day"])):
        return None
    return calendar.timegm((int(said["year"]), month, 1, 0, 0, 0)) + (int(said["day"]) - 1) * 86400 + seconds
