"""What one line says of how far the work has come, and of when it was written."""

import calendar
import re

from msgspec import Struct

from stepwire.schemas.progress import STEP, step_in
from stepwire.srun.progress.numbers import read_numbers

HINT = re.compile(rb"(?i)/ *\d|of +\d|epoch|step|iter|batch|cycle|cancelled at")
"""Other lines have no mark."""

_WHOLE = r"(?:\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15})"
_REAL = r"\d{1,15}(?:\.\d{1,15})?(?:e[-+]?\d\d?)?"
_OF = r"\s*(?:/|of|out of)\s*"
_OUT_OF = rf"(?P<done>{_WHOLE}){_OF}(?P<total>{_WHOLE})(?![\w/]|[.:]\d)"
_UNIT = (
    r"(?P<unit>(?:time)?step|iter(?:ation)?|cycle|frame|round|generation|episode|update|sweep|trial|batch)"
)
_COUNTS = [
    re.compile(each, re.IGNORECASE)
    for each in (
        rf"(?<![a-z])(?P<whole>global[_ ])?{_UNIT}(?:e?s)?['\"]?[\s:=#\[(]{{0,16}}{_OUT_OF}",
        rf"(?<![\w./]){_OUT_OF}\]? {_UNIT}e?s\b",
        rf"\b(?:process(?:ed|ing)|progress|completed):?(?: [a-z]+)?[\s\[(]{{1,16}}{_OUT_OF}",
        rf"(?<![a-z])(?P<unit>t|time)\s*[=:]\s*(?P<done>{_REAL})(?: ?[a-z]{{1,5}})??{_OF}"
        rf"(?P<total>{_REAL})(?![\d/:]|\.\d)",
    )
]
_BRACKETED = re.compile(rf"[\[(]\s*{_OUT_OF}")
_EPOCH = re.compile(
    rf"(?i)(?<![a-z])(?<!from )(?<!best.)(?<!per.)(?<!max.)(?<!num.)epoch['\"]?[\s:=#\[(]{{0,8}}"
    rf"(\d{{1,9}})(?![\d%]|\.\d)(?:{_OF}(\d{{1,9}}))?"
)
_LEADING_EPOCH = re.compile(r"\s*(\d{1,6})/(\d{1,6})\s.*%\|")
"""As YOLO titles its bars."""
_ASIDE = re.compile(
    r"(?i)(?<![a-z])(?:(?:down|up|pre)?load(?:ing|ed)?|tokeni[sz]\w*|eval(?:uat\w*)?|val(?:id\w*)?"
    r"|test(?:ing)?|sanity\w*|map|filter(?:ing)?|shards?|sav(?:ing|ed)|split|extracting|fetching|caching"
    r"|pre-?process\w*|prepar\w+|warm(?:ing)?.?up|scanning|compiling|capturing|resolving|indexing|copying"
    r"|waiting|retry\w*|resum\w+|skipping)(?![a-z])"
)
_NO_TITLE = re.compile(
    r"(?<![\w/.-])[\w/.-]+ ?[=:] *[-+]?[\d.]{1,20}(?![\d.]*[%/])|(?<!\S)(?=\S*\.py|[^\s/]*/[a-z][^\s/]*/)\S+"
)
"""Values such as `val_loss=0.3`, and the paths that loggers print."""
_WORD_AFTER = re.compile(r"[\s:\](\[-]*[a-z]+(?![\w ]{0,12}[=:]|[\w]* [\d.]+|[\w]* (?:loss|acc))", re.I)
_BAR_TIMES = re.compile(r"\[(\d[\d:]{3,12})<(\d[\d:]{3,12})?|(\d+:\d\d:\d\d) • (\d+:\d\d:\d\d)?")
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
_TITLE_CHARACTERS = 200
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


def _is_aside(title: str) -> bool:
    return bool(_ASIDE.search(_NO_TITLE.sub(" ", title[-_TITLE_CHARACTERS:])))


def read_mark(text: str) -> Mark | None:
    """None also for loading, evaluation and the like, whose end is not the job's."""
    epoch = _EPOCH.search(text) or _LEADING_EPOCH.match(text)
    numbers, count = read_numbers(text), None
    if numbers and numbers.bar is not None:
        title = re.split(r"\d+%\||[|━]", text, maxsplit=1)[0]
        if _is_aside(title) or "B/s" in text:
            return None
        if numbers.step is not None and numbers.total:
            times = [*filter(None, found.groups())] if (found := _BAR_TIMES.search(text)) else []
            elapsed, left, *_ = map(_seconds, [*times, None, None])
            unit = "epoch" if not epoch and "epoch" in title.lower() else "step"
            is_whole = unit == "epoch" or bool(epoch and epoch.start() >= len(title) and not epoch[2])
            count = Count(numbers.step, numbers.total, unit, True, is_whole, elapsed, left)
    elif found := _count_in(text, epoch):
        after = _WORD_AFTER.match(text, found.end())
        if _is_aside(text[: found.start()]) or (after and _is_aside(after[0])):
            return None
        said = found.groupdict()
        unit = {"t": "time", "iter": "iteration"}.get(unit := (said.get("unit") or "step").lower(), unit)
        is_whole = bool(said.get("whole") or (epoch and epoch.start() > found.start() and not epoch[2]))
        done, total = (float(said[name].replace(",", "")) for name in ("done", "total"))
        count = Count(done, total, unit, is_whole=is_whole) if total else None
    elif epoch and _is_aside(text[: epoch.start()]):
        return None
    if not epoch:
        return Mark(count) if count else None
    return Mark(count, int(epoch[1]), int(epoch[2] or 0) or None)


def _count_in(text: str, epoch: re.Match[str] | None) -> re.Match[str] | None:
    found = next(filter(None, (each.search(text) for each in _COUNTS)), None)
    if found or not (epoch or "loss" in text.lower()):
        return found
    return _BRACKETED.search(text, epoch.end() if epoch else 0)


def step_of_work(text: str) -> object:
    """Something that differs from step to step, also without a total. None for any other line."""
    if mark := read_mark(text):
        return mark.epoch, mark.count and mark.count.done
    found = STEP.search(text)
    return step_in(text) if found and found[1] and not _is_aside(text[: found.start()]) else None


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
