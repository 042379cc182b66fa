"""The moments that sacct's --starttime and --endtime take."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import quoted

_UNIT_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_HOURS_FROM_MIDNIGHT = {"today": 0, "midnight": 0, "noon": 12, "yesterday": -24, "tomorrow": 24}
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")
_CLOCKS = ("%H:%M", "%H:%M:%S")


def parse_moment(text: str, now_ns: int) -> int:
    """Nanoseconds since the epoch. Dates and times of day are local."""
    now = datetime.fromtimestamp(now_ns // 10**9)
    word = text.lower()
    if word in _HOURS_FROM_MIDNIGHT:
        midnight = now.replace(hour=0, minute=0, second=0)
        return _nanoseconds(midnight + timedelta(hours=_HOURS_FROM_MIDNIGHT[word]))
    if relative := re.fullmatch(r"now(?:([+-][0-9]{1,9})([a-z]*))?", word):
        for unit, seconds in _UNIT_SECONDS.items():
            if unit.startswith(relative[2] or ""):
                return now_ns + int(relative[1] or 0) * seconds * 10**9
    readings = [(f"{now:%Y-%m-%d} {text}", f"%Y-%m-%d {clock}") for clock in _CLOCKS]
    readings += [(f"{now.year} {text}", f"%Y {date}") for date in ("%m/%d", "%m.%d", "%m%d")]
    readings += [(text, date) for date in _DATES]
    readings += [(text, date + joint + clock) for date in _DATES for joint in "T- " for clock in _CLOCKS]
    for candidate, layout in readings:
        with suppress(ValueError, OverflowError, OSError):
            return _nanoseconds(datetime.strptime(candidate, layout))
    raise UsageError(
        f"{quoted(text)} is not a time; write YYYY-MM-DD[THH:MM[:SS]], HH:MM, today or now-2hours"
    )


def _nanoseconds(moment: datetime) -> int:
    return int(moment.timestamp()) * 10**9
