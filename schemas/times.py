"""Slurm's notations for durations and moments."""

import re
import time

from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import quoted

_LIMIT = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_UNITS_AFTER_DAYS = (3600, 60, 1)
_UNITS_BY_LENGTH = {1: (60,), 2: (60, 1), 3: (3600, 60, 1)}


def parse_time_limit(text: str) -> float | None:
    """Seconds, rounded up to whole minutes. None is no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return None
    match = _LIMIT.fullmatch(text)
    if not match:
        raise UsageError(f"{quoted(text)} is not a time limit; write M, M:S, H:M:S, D-H, D-H:M or D-H:M:S")
    numbers = [int(part) for part in match[2].split(":")]
    units = _UNITS_AFTER_DAYS if match[1] else _UNITS_BY_LENGTH[len(numbers)]
    seconds = int(match[1] or 0) * 86400 + sum(n * unit for n, unit in zip(numbers, units, strict=False))
    return float(-(-seconds // 60) * 60) or None


def _split(seconds: float) -> tuple[int, int, int, int]:
    whole = max(0, int(seconds))
    return whole // 86400, whole // 3600 % 24, whole // 60 % 60, whole % 60


def format_duration(seconds: float | None) -> str:
    """As squeue does: 5:00, 1:30:00, 2-03:00:00."""
    if seconds is None or seconds >= 86400:
        return format_elapsed(seconds)
    _, hours, minutes, rest = _split(seconds)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def format_elapsed(seconds: float | None) -> str:
    """As sacct and scontrol do: 00:05:00, 2-03:00:00."""
    if seconds is None:
        return "UNLIMITED"
    days, hours, minutes, rest = _split(seconds)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:{rest:02}"


def time_option(seconds: float) -> str:
    """Always with hours, since a person reads 3:00 as three of them, and Slurm as minutes."""
    return f"--time={'0:' * (seconds < 3600)}{format_duration(seconds).zfill(5)}"


def format_moment(time_ns: int, unknown: str = "Unknown") -> str:
    """In local time. 0 is a moment that has not come yet."""
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time_ns // 10**9)) if time_ns else unknown
