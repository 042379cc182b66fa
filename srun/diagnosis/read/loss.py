"""Since when the loss has been NaN or infinite."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, takewhile

from msgspec import Struct

from stepwire.schemas.progress import step_in
from stepwire.srun.diagnosis.transcript import Transcript, shown
from stepwire.srun.progress.divergence import LossWatch
from stepwire.srun.progress.numbers import read_numbers

_RECENT_CHARACTERS = 16_384
_READ_TRANSCRIPTS = 16
_FIRST_VALUES, _RISE_FACTOR = 5, 10
_NO_NUMBER = re.compile(r"\b(nan|inf|infinity)\b")


class BadLoss(Struct, frozen=True):
    value: float
    line: str
    time_ns: int
    exact: bool
    """The loss before it was a number."""
    transcript: Transcript
    rise: str = ""
    """The line from which on it had been far too high before that."""


def _is_worth_reading(transcript: Transcript) -> bool:
    recent = transcript.text[-_RECENT_CHARACTERS:].lower()
    last = recent.rfind("loss")
    return last >= 0 and bool(_NO_NUMBER.search(recent, max(0, last - 1000), last + 100))


def _rise(losses: Sequence[tuple[float, str]]) -> str:
    """Against its first values, since a loss near zero changes many times over."""
    usual = max((abs(value) for value, _ in losses[:_FIRST_VALUES]), default=0)
    high = [*takewhile(lambda each: abs(each[0]) > _RISE_FACTOR * usual > 0, reversed(losses))]
    return shown(high[-1][1]) if high else ""


def first_bad_loss(transcripts: Iterable[Transcript]) -> BadLoss | None:
    """Of the writers whose newest loss is no number, the first such loss in a row."""
    found = []
    for transcript in islice(filter(_is_worth_reading, transcripts), _READ_TRANSCRIPTS):
        watch, read = LossWatch[tuple[str, int, int]](), list[tuple[Mapping[str, float], str]]()
        for line, time_ns in transcript.lines():
            if "loss" in line.lower() and (numbers := read_numbers(line)):
                watch.add(None, numbers.values, (line, time_ns, len(read)))
                read.append((numbers.values, line))
        if watch.first:
            name, value, (line, time_ns, at) = watch.first
            rise = _rise([(values[name], text) for values, text in read[:at] if name in values])
            found.append(BadLoss(value, shown(line), time_ns, watch.saw_the_start, transcript, rise))
    return min(found, key=lambda bad: (not step_in(bad.line), bad.time_ns), default=None)
