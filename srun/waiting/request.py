"""What somebody waits for, and what they get."""

import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import quoted
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.options.values import parse_duration
from stepwire.srun.reading.selection import select

EVENTS = ("end", "failure", "hang", "divergence", "limit", "line")
WELL, BADLY, TROUBLE, TIMED_OUT = 0, 1, 3, 124

Duration = float | str | None


class Request(Struct, frozen=True, kw_only=True):
    events: frozenset[str]
    pattern: re.Pattern[str] | None = None
    hang_seconds: float | None = None
    """None goes by the job's own limit."""
    timeout_seconds: float = math.inf

    @property
    def needs_line(self) -> bool:
        """A job that completes without it has not done what was waited for."""
        return "line" in self.events and "end" not in self.events


class Waited(Struct, frozen=True):
    """What `wait` has returned on."""

    exit_code: int
    """That of the command: 0, 1 or 3."""
    data: dict[str, Any]
    """The object that a hook gets."""

    @property
    def event(self) -> str:
        return str(self.data["event"])

    @property
    def state(self) -> str:
        return str(self.data["state"])

    @property
    def verdict(self) -> Verdict:
        return msgspec.convert(self.data["verdict"], Verdict)

    @property
    def text(self) -> str:
        return str(self.data["text"])


def _seconds(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, str):
        return parse_duration(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise UsageError(f"{name} cannot be {quoted(str(value))}: give seconds, or a duration such as 10m")
    return value


def _events(events: object) -> frozenset[str]:
    words = list(events) if isinstance(events, Iterable) and not isinstance(events, str) else [events]
    names = [name.strip() for word in words or [""] for name in str(word).split(",")]
    for name in names:
        if name not in EVENTS:
            raise UsageError(f"there is no event {quoted(name)}: choose among {', '.join(EVENTS)}")
    return frozenset(names)


def request_of(
    events: str | Iterable[str] | None,
    grep: str | re.Pattern[str] | None,
    hang_after: Duration,
    timeout: Duration,
) -> Request:
    chosen = frozenset(EVENTS) - {"line"} if events is None else _events(events)
    hang_seconds, timeout_seconds = _seconds("hang_after", hang_after), _seconds("timeout", timeout)
    if "line" in chosen and grep is None:
        raise UsageError("the event `line` needs a pattern: add --grep")
    if hang_seconds and "hang" not in chosen:
        raise UsageError("--hang-after has no effect on these events: add hang to --for")
    if hang_seconds in (0, math.inf):
        chosen -= {"hang"}
    return Request(
        events=chosen,
        pattern=select(grep=grep).pattern,
        hang_seconds=hang_seconds,
        timeout_seconds=math.inf if timeout_seconds is None else timeout_seconds,
    )
