"""What to look for in output."""

import re
from collections.abc import Iterator

from msgspec import Struct


class Query(Struct, frozen=True):
    text: str
    pattern: re.Pattern[str]
    clues: tuple[str, ...]
    """Every match holds one of these, in lower case. They rule text out far faster than the pattern."""

    @classmethod
    def of(cls, text: str) -> "Query":
        """Plain text. Case matters only if it has a capital."""
        flags = re.IGNORECASE if text == text.lower() else 0
        return cls(text, re.compile(re.escape(text), flags), (text.lower(),))

    def lines_in(self, text: str) -> list[int]:
        """The numbers of the lines that match."""
        lowered = text.lower()
        if not any(clue in lowered for clue in self.clues):
            return []
        return [number for number, line in enumerate(text.split("\n")) if self.pattern.search(line)]

    def spans_in(self, line: str) -> Iterator[tuple[int, int]]:
        return (match.span() for match in self.pattern.finditer(line))


_ALARMS = ("traceback", "fatal", "panic", "segmentation fault", "out of memory", "exited with exit code")
ERRORS = Query(
    "an error",
    re.compile(
        # Not the "error=0.03", "val_error" and "error rate" of a healthy training run.
        r"(?<!no )\b[a-z]*(?:error|exception)\b(?! ?=| rate|: *[0-9.e-]+\s*(?:$|,))|\b(?:"
        + "|".join(_ALARMS)
        + r")",
        re.IGNORECASE,
    ),
    ("error", "exception", *_ALARMS),
)
