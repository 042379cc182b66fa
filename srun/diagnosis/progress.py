"""When a step last got somewhere, and what its loss did."""

import re
import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from stepwire.srun.diagnosis.errors import Error
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.transcript import Transcript, shown

SECOND_NS = 10**9
_MOMENT_NS = SECOND_NS // 20
_DYING_NS = SECOND_NS * 3 // 10
_RECENT_MOMENTS = 10
_RECENT_CHARACTERS = 4096
_STEP = re.compile(
    r"(?i)\b(?:global_)?(step|iter(?:ation)?|batch|cycle)['\"]?[ :=#\[]{1,8}(\d{1,12})|\| *(\d{1,12})/\d+ \["
)
_EPOCH = re.compile(r"(?i)\b(epoch)['\"]?[ :=#\[]{1,8}(\d{1,12})")
_LOSS = re.compile(
    r"(?i)(?<!best_)(?<!best )(?<!min_)(?<!val_)(?<!eval_)"
    r"loss['\"]?(?: is| became)?[ :=]{1,8}(?:tensor\()?['\"]?"
    r"[-+]?(?:(nan|inf(?:inity)?)\b|\.?\d)"
)


def step_in(line: str) -> str:
    """Such as `step 1200`, or empty."""
    match = _STEP.search(line) or _EPOCH.search(line)
    return f"{(match[1] or 'step').lower()} {match[2] or match[3]}" if match else ""


def _moments(times_ns: Sequence[int]) -> list[int]:
    """Output that comes in one burst is one sign of life."""
    moments: list[int] = []
    for time_ns in sorted(times_ns):
        if not moments or time_ns - moments[-1] > _MOMENT_NS:
            moments.append(time_ns)
    return moments


class Progress:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._transcripts = [each for rank in ranks for each in rank.transcripts]
        self._moments = _moments([time_ns for each in self._transcripts for time_ns in each.times_ns])
        self._troubles = sorted(
            error.time_ns for rank in ranks for error in rank.errors if error.consequence and error.certain
        )
        self._failures = sorted(rank.ended_ns for rank in ranks if rank.state == "failed")
        self.last_ns = self._moments[-1] if self._moments else 0

    def usual_pause_seconds(self) -> float:
        """Of late. The longest is left out: it may be the start, or a checkpoint."""
        newest = max(self._transcripts, key=lambda each: each.times_ns[-1], default=Transcript())
        pauses = sorted(b - a for a, b in pairwise(_moments(newest.times_ns)[-_RECENT_MOMENTS:]))
        return pauses[-2] / SECOND_NS if len(pauses) > 1 else 0

    def last_step(self) -> str:
        """Such as `the last progress was step 1200, at 03:14:07`, or empty."""
        found = []
        for each in self._transcripts[:64]:
            text = each.text
            matches = list(_STEP.finditer(text, max(0, len(text) - _RECENT_CHARACTERS)))
            found += [(each.time_at(match.start()), step_in(match[0])) for match in matches[-1:]]
        if not found:
            return ""
        time_ns, step = max(found)
        clock = time.strftime(", at %H:%M:%S", time.localtime(time_ns / SECOND_NS)) if time_ns > 0 else ""
        return f"the last progress was {step}{clock}"

    def survived(self, rank: Rank, error: Error) -> bool:
        later = error.transcript.text[error.end : error.end + _RECENT_CHARACTERS * 4]
        if len({match[0] for match in _STEP.finditer(later)}) > 2:
            return True
        if error is rank.errors[-1] and rank.state == "failed" and rank.signal in (0, 6):
            # Others may work on for long while it uploads its logs. Only its own word counts.
            return any(
                _STEP.search(each.since(error.time_ns + _DYING_NS).text) is not None
                for each in rank.transcripts
                if each is not error.transcript
            ) and self._went_on(rank, error)
        return self._went_on(rank, error)

    def _went_on(self, rank: Rank, error: Error) -> bool:
        limits = [rank.ended_ns] if rank.ended_ns else []
        for times in (self._troubles, self._failures):
            limits += times[bisect_left(times, error.time_ns + 1) :][:1]
        first = bisect_left(self._moments, error.time_ns + _DYING_NS)
        return bisect_left(self._moments, min(limits, default=self.last_ns + 1)) - first > 2


def first_bad_loss(transcript: Transcript) -> tuple[str, int, bool] | None:
    """If the loss is NaN or infinite now: the first such line, its time, and whether it follows a number."""
    text = transcript.text
    recent = text[-_RECENT_CHARACTERS * 4 :].lower()
    if "loss" not in recent or not ("nan" in recent or "inf" in recent):
        return None
    last = recent.rfind("loss")
    newest = list(_LOSS.finditer(recent, max(0, last - 1000), last + 100))
    if not (newest and newest[-1][1]):
        return None
    matches = list(_LOSS.finditer(text))
    good = max((index for index, match in enumerate(matches) if not match[1]), default=-1)
    start, end = transcript.line_around(matches[good + 1].start())
    return shown(text[start:end]), transcript.time_at(start), good >= 0


def bad_value(line: str) -> str:
    values = [match[1].lower() for match in _LOSS.finditer(line) if match[1]]
    return "infinite" if values and "nan" not in values else "NaN"
