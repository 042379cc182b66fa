"""When a step last got somewhere."""

import math
import re
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise

from stepwire.schemas.progress import STEP, Progress, step_in
from stepwire.srun.diagnosis.read.blocks import WENT_ON_LINES
from stepwire.srun.diagnosis.read.errors import Error
from stepwire.srun.diagnosis.read.forms import form_of
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.transcript import Transcript
from stepwire.srun.error_lines import Trait

SECOND_NS = 10**9
_MOMENT_NS = SECOND_NS // 20
_DYING_NS = SECOND_NS * 3 // 10
_BACKLOG_NS = 3 * SECOND_NS
"""What a rank wrote to its other stream before an error may well be read this much after it."""
_LONG_BACKLOG_NS = 60 * SECOND_NS
_BACKLOG_CHARACTERS = 1024
"""A pipe with a backlog gives 4 KiB or more at a time, however late it is read."""
_STEPS_OF_SLACK = 5
"""How far ranks may get without a peer that they depend on."""
_RECENT_MOMENTS = 10
_SEARCHED_TRANSCRIPTS = 32
_RECENT_CHARACTERS = 4096
_FAREWELL = re.compile(
    r"(?i)\b(training|run|evaluation) (is |has )?(complete|finished|done)|finished training"
)


def has_more_steps(transcript: Transcript, offset: int, stop: int = sys.maxsize) -> bool:
    """The program went on after this place."""
    later = transcript.text[offset : min(stop, offset + _RECENT_CHARACTERS * 4)]
    return len({match[0] for match in STEP.finditer(later)}) > 2


def _moments(times_ns: Sequence[int]) -> list[int]:
    """Output that comes in one burst is one sign of life."""
    moments: list[int] = []
    for time_ns in sorted(times_ns):
        if not moments or time_ns - moments[-1] > _MOMENT_NS:
            moments.append(time_ns)
    return moments


def _usual_pause_seconds(times_ns: Sequence[int]) -> float:
    """Of late. The longest is left out: it may be the start, or a checkpoint."""
    pauses = sorted(b - a for a, b in pairwise(_moments(times_ns)[-_RECENT_MOMENTS:]))
    return pauses[-2] / SECOND_NS if len(pauses) > 1 else 0


def _fresh_steps(transcript: Transcript, backlog_until_ns: float = math.inf) -> list[int]:
    """When it told of new steps, leaving out what may have waited in a pipe for long."""
    bursts: dict[int, str] = defaultdict(str)
    for text, time_ns in transcript.pieces(0, transcript.size):
        bursts[time_ns] += text
    firsts: dict[str, int] = {}
    for time_ns, text in bursts.items():
        if (len(text) < _BACKLOG_CHARACTERS or time_ns > backlog_until_ns) and (step := STEP.search(text)):
            firsts.setdefault(step[0], time_ns)
    return _moments(list(firsts.values()))


def last_news(transcripts: Iterable[Transcript]) -> tuple[int, float]:
    """When the output last showed progress, and the usual pause between its steps, or else its news."""
    progress = Progress()
    for each in sorted(transcripts, key=lambda each: -each.times_ns[-1])[:_SEARCHED_TRANSCRIPTS]:
        for text, time_ns in each.pieces(max(0, each.size - _RECENT_CHARACTERS * 4), each.size):
            progress.add_output(each, text, time_ns)
    last_ns, steps = progress.last_ns(), progress.step_times_ns
    return last_ns, _usual_pause_seconds(steps if len(_moments(steps)) > 2 else progress.times_ns)


class Timeline:
    def __init__(self, ranks: Sequence[Rank], *, of_journal: bool) -> None:
        self.transcripts = [each for rank in ranks for each in rank.transcripts]
        self._moments = _moments([time_ns for each in self.transcripts for time_ns in each.times_ns])
        self.timed = of_journal or len(self._moments) > 1
        """A log file's times only tell the order of its lines."""
        self._dying_ns = _DYING_NS if self.timed else 1
        if not self.timed and any(rank.errors for rank in ranks):
            self._moments = self._step_times() or self._moments
        self._troubles = sorted(
            error.time_ns for rank in ranks for error in rank.errors if error.consequence and error.certain
        )
        self._failures = sorted(rank.ended_ns for rank in ranks if rank.state == "failed")
        self.last_ns = self._moments[-1] if self._moments else 0

    def _step_times(self) -> list[int]:
        firsts: dict[str, int] = {}
        for each in self.transcripts[:_SEARCHED_TRANSCRIPTS]:
            for match in STEP.finditer(each.text):
                firsts.setdefault(match[2] or match[3], each.time_at(match.start()))
        return sorted(firsts.values())

    def usual_pause_seconds(self) -> float:
        newest = max(self.transcripts, key=lambda each: each.times_ns[-1], default=Transcript())
        return _usual_pause_seconds(newest.times_ns)

    def last_step(self, ranks: Sequence[Rank] = ()) -> list[tuple[int, str]]:
        """Its time and words such as `step 1200`, if there is one. Of `ranks`, if any of them has written."""
        found, own = [], [each for rank in ranks for each in rank.transcripts]
        for each in (own or self.transcripts)[:_SEARCHED_TRANSCRIPTS]:
            matches = list(STEP.finditer(each.text, max(0, each.size - _RECENT_CHARACTERS)))
            found += [(each.time_at(match.start()), step_in(match[0])) for match in matches[-1:]]
        return sorted(found)[-1:]

    def steps_after(self, time_ns: int) -> bool:
        """Some writer has made several since, or has told of the end of the work."""
        return self._last_steps_ns > time_ns or any(moment > time_ns for moment, _ in self._farewells)

    @cached_property
    def _last_steps_ns(self) -> int:
        """When the last three began."""
        newest = sorted(self.transcripts, key=lambda each: -each.times_ns[-1])[:_SEARCHED_TRANSCRIPTS]
        steps = (
            {match[0]: each.time_at(match.start()) for match in STEP.finditer(each.text)} for each in newest
        )
        return max((sorted(each.values())[-3] for each in steps if len(each) > 2), default=0)

    def survived(self, rank: Rank, error: Error) -> bool:
        if has_more_steps(error.transcript, error.end):
            return True
        if (
            not error.certain
            and rank.number is not None
            and not rank.is_script
            and rank.errors[-1] is not error
        ):
            # One writer that says the same again and again is not dying.
            if sum(form_of(each.text) == form_of(error.text) for each in rank.errors[-20:]) >= WENT_ON_LINES:
                return True
        if (
            rank.exit is None
            and (Trait.OF_NCCL in error.traits or (Trait.OF_SHELL in error.traits and "Killed" in error.text))
            and not (self._failures or error.is_traceback)
        ):
            if any(place < (error.time_ns, error.end) for place in self._farewells):
                return True  # NCCL complains at teardown, and scripts kill their monitors
        if not self.timed and error.certain and error.record[-1] == rank.last_line:
            # In a log file, a rank that reported its steps and then only this has not got over it.
            if any(STEP.search(each.text) for each in rank.transcripts):
                return False
        if error is rank.errors[-1] and rank.gave_up:
            later = error.transcript.text[error.end : error.end + _RECENT_CHARACTERS * 4]
            return self._exited_for_another_reason(rank, error, last_word=not later.strip())
        return self._went_on(rank, error) or error.is_outdone

    @cached_property
    def _farewells(self) -> list[tuple[int, int]]:
        """When and where the program said that its work was done."""
        return [
            (each.time_at(match.start()), match.start())
            for each in self.transcripts[:_SEARCHED_TRANSCRIPTS]
            for match in _FAREWELL.finditer(each.text)
            if not has_more_steps(each, match.end())
        ]

    def _exited_for_another_reason(self, rank: Rank, error: Error, *, last_word: bool) -> bool:
        """For the last error of a rank that then failed by itself."""
        handled, since_ns = error.caught or not error.certain, error.time_ns + _DYING_NS
        if handled and not error.consequence and self._kept_peers_going(rank, since_ns):
            return True
        if last_word and rank.ended_ns - error.time_ns < _BACKLOG_NS:
            return False
        # Independent ranks may work on for long while it uploads its logs. Only its own word counts.
        until_ns = error.time_ns + _LONG_BACKLOG_NS if handled else math.inf
        own = (each.since(since_ns) for each in rank.transcripts if each is not error.transcript)
        return any(len(_fresh_steps(each, until_ns)) > 2 for each in own) and self._went_on(rank, error)

    def _kept_peers_going(self, rank: Rank, since_ns: int) -> bool:
        """Ranks that could not do without it, as their complaints show, made many steps in that time."""
        if not self._troubles or self._troubles[0] < since_ns:
            return False
        until_ns = min(rank.ended_ns, self._troubles[0])
        return any(
            bisect_left(times, until_ns) - bisect_left(times, since_ns) > _STEPS_OF_SLACK
            for writer, times in self._steps_by_writer.items()
            if writer not in rank.transcripts
        )

    @cached_property
    def _steps_by_writer(self) -> dict[Transcript, list[int]]:
        return {each: _fresh_steps(each) for each in self.transcripts[:_SEARCHED_TRANSCRIPTS]}

    def _went_on(self, rank: Rank, error: Error) -> bool:
        limits = [rank.ended_ns] if rank.ended_ns else []
        for times in (self._troubles, self._failures):
            limits += times[bisect_left(times, error.time_ns + 1) :][:1]
        first = bisect_left(self._moments, error.time_ns + self._dying_ns)
        return bisect_left(self._moments, min(limits, default=self.last_ns + 1)) - first > 2
