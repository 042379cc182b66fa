"""A limit that a job will miss, or has missed, and the words for that."""

import math
from typing import Literal

from msgspec import Struct

from stepwire.schemas.times import time_option

_TIME_MARGIN = 1.08


class Work(Struct, frozen=True):
    unit: str
    """In the program's own word: step, iteration, epoch."""
    done: float
    total: float
    at_limit: float
    """How far it will have come."""


class Forecast(Struct, frozen=True, kw_only=True):
    resource: Literal["time", "memory"]
    step: str
    """As JOB.STEP."""
    text: str
    advice: list[str] = []
    """To be typed."""
    seconds_left: float = 0
    """Until the limit is met. 0 once it has been."""
    limit: float | None = None
    needed: float | None = None
    """These two in seconds or bytes. `needed` has no margin."""
    work: Work | None = None


def time_flag(needed_seconds: float) -> str:
    """With a margin, and rounded up as a person would."""
    seconds = needed_seconds * _TIME_MARGIN
    grain = 60 if seconds < 3 * 3600 else 300 if seconds < 5 * 3600 else 600
    return time_option(math.ceil(seconds / grain) * grain)


def place_text(work: Work, done: float) -> str:
    if work.unit == "time":
        return f"time {done:.3g} of {work.total:g}"
    number = f"{math.floor(done * 10) / 10:g}" if work.unit == "epoch" else f"{int(done):,}"
    return f"{work.unit} {number} of {int(work.total):,}"
