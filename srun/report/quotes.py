"""The lines that a diagnosis quotes, in a form in which they can be found in a log."""

import re
from collections.abc import Iterable

from stepwire.schemas.ids import StepKey
from stepwire.srun.diagnosis.render.result import Culprit, Diagnosis

_QUOTES = 16
_SHORTEST_BYTES = 8
_ALTERED = re.compile(r"\*{3,}|\\[xu][0-9a-f]{2,4}|\s{2,}|\.\.\.|\n")
"""Where a quote may differ from its line: it was masked, made printable or cut short."""


def _quote_of(text: str) -> bytes:
    """Its longest part that stands in the log as it is. Empty if that is too short to tell lines apart."""
    longest = max((each.strip() for each in _ALTERED.split(text)), key=len).encode(errors="replace")
    return longest if len(longest) >= _SHORTEST_BYTES else b""


def _quotes(texts: Iterable[str]) -> list[bytes]:
    return [*filter(None, dict.fromkeys(map(_quote_of, texts)))][:_QUOTES]


def quotes_against(culprit: Culprit) -> list[bytes]:
    """The cause first. Our own words come before a colon, as in `first seen in: step 9 loss=nan`."""
    return _quotes([culprit.cause, *(each.partition(": ")[2] for each in (culprit.cause, *culprit.evidence))])


class Quotes:
    def __init__(self, diagnosis: Diagnosis) -> None:
        verdict = diagnosis.verdict
        said = [each.partition(": ")[2] for each in (verdict.summary, *verdict.evidence, *diagnosis.notes)]
        self._everywhere = _quotes([verdict.cause, *said])
        self._of_job: dict[int, list[bytes]] = {}
        for culprit in diagnosis.culprits:
            if culprit.step.job not in self._of_job:
                self._of_job[culprit.step.job] = quotes_against(culprit)
        self._of_task: dict[tuple[StepKey, int | None], list[bytes]] = {}
        for group in diagnosis.groups:
            example = diagnosis.members[group.example]
            self._of_task[example.step, example.task] = _quotes(reversed(group.lines))

    def of_task(self, key: StepKey, task: int | None) -> list[bytes]:
        own = [*self._of_job.get(key.job, ()), *self._of_task.get((key, task), ())]
        return [*dict.fromkeys([*self._everywhere, *own])]
