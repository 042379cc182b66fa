"""The rounds of one wait, and what it returns on. Any of its reads may hang: see `bounded.py`."""

import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from stepwire.daemons.host.masking import Masker
from stepwire.schemas.errors import Malformed, NotFound, StepwireError, Unreachable, UsageError
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.text import counted
from stepwire.srun.alarms.payload import Explained, Occasion, explain, payload, unexplained
from stepwire.srun.reading.arrays import overall
from stepwire.srun.reading.targets import Target
from stepwire.srun.waiting.members import Members
from stepwire.srun.waiting.pace import Pace
from stepwire.srun.waiting.request import BADLY, TIMED_OUT, TROUBLE, WELL, Request, Waited
from stepwire.srun.waiting.search import Search
from stepwire.srun.waiting.troubles import FAILURE_SECONDS, Trouble, Troubles, afresh, name_of

_ROUND_SECONDS = 5.0
_SEARCH_SECONDS = 1.0
_ROUNDS_PER_HANG = 5
_LAST_LINES_SECONDS = 10.0
_PATIENCE_SECONDS = 600.0
"""For a job that cannot be read at all."""
_FAILURES = ("FAILED", "TIMEOUT", "NODE_FAIL")
_NEVER = "DependencyNeverSatisfied"
_PASSING = (NotFound, Malformed, Unreachable, OSError)
NO_ANSWER = "the job could not be read in time"


def without_verdict(exit_code: int, occasion: Occasion, job: int, reason: str = NO_ANSWER) -> Waited:
    return Waited(exit_code, payload(occasion, unexplained(job, reason)))


def _may_be_requeued(target: Target, step: StepKey, ended_ns: int) -> bool:
    """A job counts as running until its script has ended too, and the watchdog has ruled on that."""
    if (script := replace(step, step=BATCH)) not in target.catalog.steps(step.job):
        return False
    has_exited = any(task.exit for task in target.catalog.state(script).tasks.values())
    return has_exited or time.time() - ended_ns / 1e9 < FAILURE_SECONDS


class Waiter:
    def __init__(
        self,
        target: Target,
        request: Request,
        deadline: float,
        foretell: Callable[[Waited], None],
        pause: Callable[[float], None],
    ) -> None:
        """`foretell` hears what is to be returned if nothing more comes. `pause` may raise to give up."""
        self._request, self._deadline, self._foretell, self._pause = request, deadline, foretell, pause
        self._foretold = ""
        self._foretell_timeout(target, target.job.state)
        self._members = Members(target)
        self._troubles: dict[int, Troubles] = {}
        self._questions = Pace(15, 60)
        self._failed_since: dict[int, float] = {}
        self._requeued: set[StepKey] = set()
        self._search: Search | None = None
        self._searched_attempts = 0
        self._first_attempts = {job.id: job.attempt for job in self._members.jobs.values()}

    @property
    def _target(self) -> Target:
        return self._members.target

    def run(self) -> Waited:
        most = min(_ROUND_SECONDS, max(1, (self._request.hang_seconds or 60) / _ROUNDS_PER_HANG))
        rounds, read_at = Pace(0.1, most), time.monotonic()
        try:
            while True:
                try:
                    if waited := self._line() or (None if rounds.seconds_left else self._round(rounds)):
                        return waited
                    read_at = time.monotonic()
                except _PASSING:
                    if time.monotonic() - read_at > _PATIENCE_SECONDS:
                        raise
                    self._close_search()
                    self._pause(_SEARCH_SECONDS)
                if (left := self._deadline - time.monotonic()) <= 0:
                    return self._timed_out()
                search = (0 if self._search.is_busy else _SEARCH_SECONDS) if self._search else left
                self._pause(min(left, search, rounds.seconds_left))
        finally:
            self._close_search()

    def _round(self, rounds: Pace) -> Waited | None:
        members, trouble = self._members, None
        with rounds.turn():
            for job in members.round():
                with suppress(*_PASSING):  # such as a journal whose first record is on its way
                    trouble = trouble or self._trouble_in(job)
            self._troubles = {job: each for job, each in self._troubles.items() if members.jobs[job].active}
            jobs = [*members.jobs.values()] or [members.target.job]
            self._foretell_timeout(self._target, "COMPLETING" if members.seem_ended else overall(jobs).state)
        if members.seem_ended:
            if ends := members.confirmed_ends():
                return self._end(self._step_state(ended=overall(ends)) or overall(ends).state)
            return None
        if state := self._step_state():
            return self._end(state)
        if trouble := trouble or self._failed_member():
            return self._line(_SEARCH_SECONDS * 2) or self._told(
                TROUBLE, trouble.occasion, trouble.target, trouble.explained
            )
        return None

    def _target_of(self, job: Job) -> Target:
        return replace(self._members.target, job=job, attempt=job.attempt, whole_array=False)

    def _trouble_in(self, job: Job) -> Trouble | None:
        if (job.state, job.reason) == ("PENDING", _NEVER) and "failure" in self._request.events:
            note = "it will never start, as its dependency cannot be met: change that, or cancel it"
            target = afresh(self._target_of(job))
            return Trouble(Occasion(event="failure", id=job.display_id, notes=[note]), target)
        if job.state != "RUNNING" or self._request.events <= {"end", "line"}:
            self._troubles.pop(job.id, None)
            return None
        if job.id not in self._troubles or self._troubles[job.id].target.attempt != job.attempt:
            self._troubles[job.id] = Troubles(self._target_of(job), self._request, self._questions)
        return self._troubles[job.id].look(job)

    def _failed_member(self) -> Trouble | None:
        if not (self._members.target.whole_array and "failure" in self._request.events):
            return None
        now, since = time.time(), self._failed_since
        failed = [job for job in self._members.jobs.values() if job.state in _FAILURES]
        self._failed_since = {
            job.id: since.get(job.id, min(now, job.ended_ns / 1e9 or now)) for job in failed
        }
        for job in [each for each in failed if now - self._failed_since[each.id] >= FAILURE_SECONDS][:1]:
            if self._members.read(job.id).state in _FAILURES:
                target, others = afresh(self._target_of(job)), name_of(self._target)
                note = f"array {others} goes on, with {counted(len(failed), 'failed job')} so far"
                return Trouble(Occasion(event="failure", id=job.display_id, notes=[note]), target)
        return None

    def _step_state(self, ended: Job | None = None) -> str:
        """How the step that was named has ended, if it has and will not run again."""
        target = self._target
        if target.step is None:
            return ""
        if not (keys := target.steps()):
            return UNKNOWN if ended else ""
        key, state = keys[-1], target.catalog.state(keys[-1])
        if not (outcome := state.outcome):
            return "" if not ended else UNKNOWN if ended.state == "COMPLETED" else ended.state
        if ended or outcome.state == "COMPLETED":
            return outcome.state
        if outcome.state == "REQUEUED" or key in self._requeued or target.job.state != "RUNNING":
            return ""
        may_return = outcome.state == "CANCELLED" or state.info.on_failure == "requeue"
        if may_return and _may_be_requeued(target, key, outcome.ended_ns):
            return ""
        if target.backend.was_requeued(key, target.job.display_id):
            self._requeued.add(key)
            return ""
        return outcome.state

    def _end(self, state: str) -> Waited | None:
        if waited := self._line(_LAST_LINES_SECONDS):
            return waited
        target, notes = self._target, []
        if self._search:
            notes = ["no line has matched --grep", *self._search.notes]
        is_well = state == "COMPLETED" and not self._request.needs_line
        if target.step is not None and not target.steps():
            notes.append(f"it has ended without a journal of step {name_of(target)}")
            target, state = replace(target, step=None), target.job.state
        was_requeued = target.job.attempt and not (target.whole_array or target.lacks_id(target.job))
        if was_requeued and not target.steps() and (ran := target.catalog.steps(target.job.id)):
            notes.append("it ended while it waited to start again: this is of its last attempt that ran")
            target = replace(target, attempt=ran[-1].attempt)
        occasion = Occasion(event="end", id=name_of(target), state=state, notes=notes)
        return self._told(WELL if is_well else BADLY, occasion, afresh(target))

    def _line(self, seconds: float = 0) -> Waited | None:
        """With `seconds`, it reads all that was written and waits so long for more: a line is told first."""
        if not (pattern := self._request.pattern):
            return None
        attempts = sum(job.attempt for job in self._members.jobs.values())
        if self._search and self._search.finished and attempts != self._searched_attempts:
            self._close_search()  # it may have taken an attempt's end for the job's
        if not self._search:
            self._search = Search(afresh(self._target), pattern, self._first_attempts)
            self._searched_attempts = attempts
        search, deadline = self._search, time.monotonic() + seconds
        search.advance()
        while seconds and not (search.match or search.finished):
            if time.monotonic() > deadline and not search.is_behind:
                break
            self._pause(0)
            search.advance()
        if not (match := search.match):
            return None
        target = self._target
        if target.whole_array:
            target = self._target_of(target.catalog.job(match.step.job))
        occasion = Occasion(event="line", id=name_of(target))
        return self._told(
            WELL, occasion, afresh(target), stacks=False, line=lambda masker: search.quote(match, masker)
        )

    def _close_search(self) -> None:
        if self._search:
            self._search.close()
        self._search = None

    def _timed_out(self) -> Waited:
        occasion = Occasion(event="timeout", id=name_of(self._target), state=self._foretold)
        return self._told(TIMED_OUT, occasion, afresh(self._target), stacks=False)

    def _foretell_timeout(self, target: Target, state: str) -> None:
        if state != self._foretold:
            occasion, self._foretold = Occasion(event="timeout", id=name_of(target), state=state), state
            self._foretell(without_verdict(TIMED_OUT, occasion, target.job.id))

    def _told(
        self,
        exit_code: int,
        occasion: Occasion,
        target: Target,
        explained: Explained | None = None,
        *,
        stacks: bool | None = None,
        line: Callable[[Masker], dict[str, object]] | None = None,
    ) -> Waited:
        bare = replace(occasion, state=occasion.state or target.job.state)
        self._foretell(without_verdict(exit_code, bare, target.job.id))
        try:
            explained = explained or explain(target, stacks=stacks)
            occasion = replace(occasion, line=line(explained.masker)) if line else occasion
        except (StepwireError, OSError) as error:
            return without_verdict(exit_code, bare, target.job.id, str(error))
        return Waited(exit_code, payload(occasion, explained))


def left_in_a_file(target: Target, name: str) -> Waited:
    """All that may be left of a job that Slurm has forgotten is its file, which does not say how it ended."""
    if not name:
        raise UsageError("a log file does not tell when its job ends: name the job by its id")
    occasion = Occasion(
        event="end", id=name, notes=["Slurm has forgotten the job, and only its file is left"]
    )
    return Waited(BADLY, payload(occasion, explain(target)))
