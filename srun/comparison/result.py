"""What a comparison finds. All its text is printable, and holds no secret."""

from typing import Literal

from msgspec import Struct

Section = Literal[
    "git",
    "file",
    "script",
    "command",
    "option",
    "module",
    "python",
    "package",
    "variable",
    "job",
    "usage",
    "rate",
]


class Change(Struct, frozen=True):
    section: Section
    name: str
    before: str | None
    """None if only the other run has it."""
    after: str | None
    step: str | None = None
    """The second run's step in which it was first found, such as `batch` or `0`."""
    secret: bool = False
    """What differs is a secret, for which both sides show stars."""


class LineKind(Struct, frozen=True):
    """Lines that are alike but for their numbers."""

    text: str
    """The first of them."""
    count: int


class RunInfo(Struct, frozen=True):
    job: str
    """As commands take it, or the name of a log file."""
    name: str
    state: str
    started_ns: int
    seconds: float | None


class Comparison(Struct, frozen=True, kw_only=True):
    a: RunInfo
    b: RunInfo
    changes: list[Change]
    only_a: list[LineKind]
    only_b: list[LineKind]
    notes: list[str]
    """What could not be compared, and why."""
