"""The lines that a diagnosis quotes, in a form in which they can be found in a log."""

import re
from collections import defaultdict
from collections.abc import Iterable

from stepwire.schemas.ids import StepKey
from stepwire.srun.diagnosis.render.result import Diagnosis

_QUOTES = 16
_SHORTEST_BYTES = 8
_ALTERED = re.compile(r"\*{3,}|\\[xu][0-9a-f]{2,4}|\s{2,}|\.\.\.|\n")
"""Where a quote may differ from its line: it was masked, made printable or cut short."""


def quote_of(text: str) -> bytes:
    """Its longest part that stands in the log as it is. Empty if that is too short to tell lines apart."""
    longest = max((each.strip() for each in _ALTERED.split(text)), key=len).encode(errors="replace")
    return longest if len(longest) >= _SHORTEST_BYTES else b""


def _quotes(texts: Iterable[str]) -> list[bytes]:
    return [*filter(None, dict.fromkeys(map(quote_of, texts)))][:_QUOTES]


class Quotes:
    def __init__(self, diagnosis: Diagnosis) -> None:
        verdict = diagnosis.verdict
        said = [each.partition(": ")[2] for each in (verdict.summary, *verdict.evidence, *diagnosis.notes)]
        self.of_verdict = _quotes([verdict.cause, *said[: 1 + len(verdict.evidence)]])
        self._everywhere = _quotes([verdict.cause, *said])
        self._own: dict[tuple[StepKey, int | None], list[str]] = defaultdict(list)
        for culprit in diagnosis.culprits:
            self._own[culprit.step, culprit.task].append(culprit.cause)
        for group in diagnosis.groups:
            example = diagnosis.members[group.example]
            self._own[example.step, example.task] += reversed(group.lines)

    def of_task(self, key: StepKey, task: int | None) -> list[bytes]:
        return [*dict.fromkeys([*self._everywhere, *_quotes(self._own.get((key, task), ()))])]
