"""Watching one attempt of one running job for a failure, a hang, a divergence and a missed limit."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas.errands import ERRAND_SECONDS
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import age_text
from stepwire.srun.alarms.payload import Explained, Occasion, explain
from stepwire.srun.diagnosis.diagnose import divergence_of, examine
from stepwire.srun.foresight.foresee import foresee_steps
from stepwire.srun.foresight.log_times import Sightings
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.targets import ListsJobs, Target
from stepwire.srun.waiting.pace import Pace
from stepwire.srun.waiting.plain import PlainOutput
from stepwire.srun.waiting.request import Request
from stepwire.srun.waiting.stalls import DEFAULT_SECONDS, Stall, own_limit

FAILURE_SECONDS = 10.0
"""For the rest of a job to follow what has failed, so that its end is told instead."""
_ONLY_A_FILE = (
    "this rests on the job's output file alone, so work that prints nothing looks the same: "
    "`stepwire why` looks at its processes"
)


class Trouble(Struct, frozen=True):
    occasion: Occasion
    target: Target
    explained: Explained | None = None


def name_of(target: Target) -> str:
    job = target.job
    name = str(job.array.job) if job.array and target.whole_array else job.display_id
    return name if target.step is None else f"{name}.{StepKey(job.id, target.step).step_name}"


def afresh(target: Target) -> Target:
    """A catalog reads a job's log files only once."""
    return replace(target, catalog=target.backend.catalog())


def _failed_ns(state: StepState) -> int:
    """When the first task of a step failed, unless the step is being ended anyway."""
    if state.info.key.step == BATCH or any(notice.kind == "cancel" for notice in state.notices):
        return 0
    return min((each.exited_ns for each in state.tasks.values() if each.exit and each.exit.failed), default=0)


class Troubles:
    def __init__(self, target: Target, request: Request, questions: Pace) -> None:
        """`questions` paces the calls to Slurm beside the shared listing, for all members of an array."""
        self.target = target
        """Of one job, never a whole array."""
        self._request, self._questions = request, questions
        self._ended: set[StepKey] = set()
        self._stall: Stall | None = None
        self._plain: PlainOutput | None = None
        self._was_suspended = False
        self._failures, self._divergences, self._limits = Pace(3, 60), Pace(2, 60), Pace(5, 300)
        self._searched = 0
        self._sightings: Sightings = {}

    def look(self, job: Job) -> Trouble | None:
        paused = job.suspended_seconds > self.target.job.suspended_seconds
        self.target = replace(self.target, job=job)
        if paused:
            self._restart()
        if files_of(self.target.catalog, job.id):
            self._plain = plain = self._plain or PlainOutput(job)
            plain.read()
            written = plain.written
            looks: dict[str, Callable[[], Trouble | None]] = {
                "failure": lambda: self._failure_in_files(plain),
                "hang": lambda: self._hang_in_files(plain),
            }
        else:
            states = self._running(self.target)
            written = sum(stream.size for state in states for stream in state.streams.values())
            looks = {"failure": lambda: self._failure(states), "hang": lambda: self._hang(states, written)}
        looks |= {"divergence": lambda: self._divergence(written), "limit": self._limit}
        return next(filter(None, (looks[each]() for each in looks if each in self._request.events)), None)

    def _running(self, target: Target) -> list[StepState]:
        states = [target.catalog.state(key) for key in target.steps() if key not in self._ended]
        self._ended.update(state.info.key for state in states if state.outcome)
        return [state for state in states if not state.outcome]

    def _for_reading(self) -> Target:
        if not self._plain:
            return self.target
        target = afresh(self.target)
        if not files_of(target.catalog, target.job.id):  # it has run `stepwire srun` since
            self.target, self._plain = target, None
        return target

    def _found(self, event: str, **details: Any) -> Trouble:
        return Trouble(Occasion(event=event, id=name_of(self.target), **details), afresh(self.target))

    def _failure(self, states: Sequence[StepState]) -> Trouble | None:
        catalog = self.target.catalog
        for state in states if not self._failures.seconds_left else ():
            key, failed_ns = state.info.key, _failed_ns(state)
            seconds = FAILURE_SECONDS if state.info.on_failure == "report" else ERRAND_SECONDS
            if failed_ns and catalog.now_ns(key) - failed_ns >= seconds * 1e9:
                with self._failures.turn():
                    if examine(catalog, [key]).verdict.kind != "ended":  # as by scancel or a requeue
                        return self._found("failure")
        return None

    def _failure_in_files(self, plain: PlainOutput) -> Trouble | None:
        """`srun` does not say whose task has failed. It is the only step's, if that ran by then."""
        catalog, job = self.target.catalog, self.target.job
        is_due = plain.failed_tasks and time.time() - plain.failed_before >= FAILURE_SECONDS
        if not (is_due and isinstance(catalog, ListsJobs) and not self._questions.seconds_left):
            return None
        with self._questions.turn():
            steps, failed, plain.failed_tasks = catalog.listed_steps(job.id), plain.failed_tasks, set()
        for step, started_seconds, tasks in steps if len(steps) == 1 else ():
            if (step == 0 or started_seconds + 1 < plain.failed_after) and failed < set(range(tasks)):
                if catalog.job(job.id).state == "RUNNING":
                    return self._found("failure")
        return None

    def _restart(self) -> None:
        if clock := self._plain or self._stall:
            clock.restart()

    def _is_paused(self) -> bool:
        """Or may be. If it was at the last question, nothing tells when it went on."""
        before = self._was_suspended
        if self._questions.seconds_left:
            return True
        with self._questions.turn():
            self._was_suspended = self.target.backend.is_suspended(self.target.job.display_id)
        if before or self._was_suspended:
            self._restart()
        return before or self._was_suspended

    def _hang(self, states: Sequence[StepState], written: int) -> Trouble | None:
        given = self._request.hang_seconds or own_limit(states)
        keys, limit = [state.info.key for state in states], given or DEFAULT_SECONDS
        if not keys:
            return None
        if not self._stall or (self._stall.keys, self._stall.limit) != (keys, limit):
            self._stall = Stall(self.target.backend, keys, limit, alone=self.target.step is not None)
        if not (remark := self._stall.advance(written)):
            return None
        trouble = self._found("hang", hung=remark.kind == "hung", stall=remark.text)
        if remark.kind == "quiet":  # something may be at work, so the diagnosis has the last word
            explained = explain(trouble.target)
            kind = explained.diagnosis.verdict.kind
            if kind != "hang" and (kind not in ("unknown", "error", "killed") or not given):
                return None
            trouble = replace(trouble, explained=explained)
        return None if self._is_paused() else trouble

    def _hang_in_files(self, plain: PlainOutput) -> Trouble | None:
        limit, seconds = self._request.hang_seconds, plain.idle_seconds
        if not limit or seconds < limit or self._questions.seconds_left:
            return None
        self._for_reading()
        if not self._plain or self._is_paused():
            return None
        stall = f"the job's output has shown no progress for {age_text(seconds)}"
        return self._found("hang", hung=False, stall=stall, notes=[_ONLY_A_FILE])

    def _divergence(self, written: int) -> Trouble | None:
        if self._divergences.seconds_left or written == self._searched:
            return None
        with self._divergences.turn():
            self._searched, target = written, self._for_reading()
            keys = [state.info.key for state in self._running(target)]
            if any(divergence_of(target.catalog, key) for key in keys):
                return self._found("divergence")
        return None

    def _limit(self) -> Trouble | None:
        if self._limits.seconds_left or (self._plain and not self.target.job.finite_limit_seconds):
            return None
        with self._limits.turn():
            target = self._for_reading()
            catalog, states = target.catalog, self._running(target)
            if not foresee_steps(catalog, target.job, states, self._sightings):
                return None
            job = catalog.job_as_of_now(target.job.id)  # its limit may have been raised
            forecasts = foresee_steps(catalog, job, states, self._sightings)
        return self._found("limit", forecasts=forecasts) if forecasts else None
