"""Seeing that the loss has become NaN or infinite, and finding out since when."""

import re
from collections.abc import Sequence

from msgspec import Struct

from stepwire.fabric.journal.reader import JournalReader
from stepwire.schemas import limits
from stepwire.schemas.ids import STDERR, STDOUT, task_stream
from stepwire.schemas.progress import step_in
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.last_words import read_ends
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.transcript import Transcript, shown

_RECENT_CHARACTERS = 16 * limits.KIB
_PROBED_BYTES = 2 * limits.MIB
_HALVINGS = 12
_LOSS = re.compile(
    r"(?i)(?<!best_)(?<!best )(?<!min_)(?<!val_)(?<!eval_)"
    r"loss['\"]?(?: is| became)?[ :=]{1,8}(?:tensor\()?['\"]?"
    r"[-+]?(?:(nan|inf(?:inity)?)\b|\.?\d)"
)


class _BadLoss(Struct):
    line: str
    time_ns: int
    exact: bool
    """The loss before it was a number."""
    task: int


def _bad_loss(transcript: Transcript, task: int) -> _BadLoss | None:
    """If the newest loss is NaN or infinite, the first of those in a row."""
    text = transcript.text
    recent = text[-_RECENT_CHARACTERS:].lower()
    last = recent.rfind("loss")
    newest = list(_LOSS.finditer(recent, max(0, last - 1000), last + 100)) if last >= 0 else []
    if not (newest and newest[-1][1] and (matches := list(_LOSS.finditer(text))) and matches[-1][1]):
        return None
    good = max((index for index, match in enumerate(matches) if not match[1]), default=-1)
    start, end = transcript.line_around(matches[good + 1].start())
    return _BadLoss(shown(text[start:end]), transcript.time_at(start), good >= 0, task)


def _first(ranks: Sequence[Rank]) -> _BadLoss | None:
    found = (_bad_loss(each, rank.task) for rank in ranks for each in rank.transcripts)
    return min(filter(None, found), key=lambda bad: (not step_in(bad.line), bad.time_ns), default=None)


def _blame(bad: _BadLoss) -> Blame:
    values = [match[1].lower() for match in _LOSS.finditer(bad.line) if match[1]]
    cause = f"the loss is {'infinite' if values and 'nan' not in values else 'NaN'}"
    if step := step_in(bad.line):
        cause += f" from {step}" if bad.exact else f" from {step} or earlier"
    return Blame("diverged", [], cause, cause, [f"first seen in: {bad.line.strip()}"])


def divergence(ranks: Sequence[Rank]) -> Blame | None:
    bad = _first(ranks)
    return _blame(bad) if bad else None


def traced_back(reader: JournalReader, end: int, ranks: Sequence[Rank]) -> Blame | None:
    """As `divergence`. If it began before the ends that were read, halves the journal to find that."""
    bad, low, high = _first(ranks), 0, end
    for _ in range(_HALVINGS):
        if bad is None or bad.exact:
            break
        middle, found = (low + high) // 2, []
        for channel in (STDOUT, STDERR):
            transcript = Transcript()
            size = min(_PROBED_BYTES, max(_RECENT_CHARACTERS * 8, (high - low) // 64))
            for frame in read_ends(reader, [task_stream(bad.task, channel)], size, middle):
                transcript.add(bytes(frame.data).decode(errors="replace"), frame.time_ns)
            found.append(_bad_loss(transcript, bad.task))
        if earlier := min(filter(None, found), key=lambda each: each.time_ns, default=None):
            bad, high = earlier, middle
        else:
            low = middle
    return _blame(bad) if bad else None
