"""Saving evidence when a step falls silent, and sending errands for --notify and --on-hang."""

import time
from typing import Any

from stepwire.daemons.host import processes
from stepwire.daemons.hub.errands import Errands
from stepwire.daemons.hub.relay import ProbeRelay
from stepwire.daemons.hub.silence import Look, Silence, is_held, is_starting
from stepwire.daemons.hub.step import HubStep
from stepwire.daemons.hub.step_table import StepTable
from stepwire.fabric.net.sockets import new_token
from stepwire.schemas.errands import Errand, Event, Hook, Remark
from stepwire.schemas.evidence import Evidence, pack_evidence
from stepwire.schemas.frames import Frame, Notice, TaskExited
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.messages import Probe, ProbeReport
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.text import age_text

_AWAY_SECONDS = 5.0
_FAILURE_SECONDS = 3.0
"""For the other tasks to follow, or for Slurm to say that it is ending the step."""
_FIRST_SEARCH_SECONDS = 5.0
_MOST_SEARCH_SECONDS = 60.0
_NO_FAILURE = ("COMPLETED", "CANCELLED", "REQUEUED")


class _Watched:
    def __init__(self, step: HubStep, script: HubStep | None) -> None:
        self.script = script
        """Of the step's job. It may end first."""
        kinds = {notice.kind for notice in step.state.notices}
        self.silence = Silence(step.spec.guard.hang_seconds, "evidence" in kinds)
        self.look: tuple[Look, Probe] | None = None
        self.end = self.written = 0
        self.failed_seconds: float | None = None
        self.failure_told = False
        self.searched = self.searched_written = 0
        self.search_seconds = self.next_search_seconds = _FIRST_SEARCH_SECONDS


class Watchdog:
    """A batch script's options hold for its steps too. While any of them runs, the script may be silent."""

    def __init__(self, step_table: StepTable, probes: ProbeRelay) -> None:
        self._step_table = step_table
        self._probes = probes
        self._watched: dict[HubStep, _Watched] = {}
        self._diverged: dict[StepKey, None] = {}
        self._errands = Errands(self._remark)
        self._ticked = time.monotonic()
        step_table.on_event.append(self._event)
        step_table.on_ended.append(self._ended)

    @property
    def busy(self) -> bool:
        return self._errands.busy

    def tick(self, seconds: float) -> None:
        before, self._ticked = self._ticked, time.monotonic()
        try:
            self._watch_steps(seconds, self._ticked - before)
        except Exception as error:  # watching must never cost a step its collector
            processes.log_failure("the watchdog", error)
        self._errands.tick(seconds, self._is_wanted)

    def _is_wanted(self, errand: Errand) -> bool:
        return errand.event != "divergence" or errand.step not in self._diverged

    def _watch_steps(self, seconds: float, elapsed_seconds: float) -> None:
        """`elapsed_seconds` includes time for which we were frozen ourselves."""
        running = [
            step for step in self._step_table.steps.values() if step.stored.launched and not step.outcome
        ]
        with_steps = {step.key.job for step in running if step.key.step != BATCH}
        for step in running:
            watched = self._of(step)
            if watched.end != step.live.writer.end:
                watched.end = step.live.writer.end
                watched.written = sum(stream.size for stream in step.state.streams.values())
            if step.key.step == BATCH and step.key.job in with_steps:
                watched.silence.restart()
                watched.look = None
            else:
                self._watch_silence(step, watched, elapsed_seconds)
            self._watch_failure(step, watched, seconds)
            watched.next_search_seconds -= seconds
            if watched.next_search_seconds <= 0 and not self._errands.has(step.key.job):
                watched.next_search_seconds = watched.search_seconds
                watched.search_seconds = min(_MOST_SEARCH_SECONDS, watched.search_seconds * 1.25)
                self._search(step, watched)

    def _of(self, step: HubStep) -> _Watched:
        if step not in self._watched:
            script = self._step_table.steps.get(StepKey(step.key.job, BATCH, step.key.attempt))
            self._watched[step] = _Watched(step, script)
        return self._watched[step]

    def _watch_silence(self, step: HubStep, watched: _Watched, seconds: float) -> None:
        live, sources = step.live, step.state.sources
        unheard = not live.relayed and max(step.silences, default=0) >= _AWAY_SECONDS
        present = [step.silences[n] for n, source in enumerate(sources) if source.joined_ns and source.open]
        counts = bool(present) and not (live.stalled or live.trouble or unheard or step.stored.verdict)
        heard = 0 in present or not step.routes  # output that takes Slurm's path has no heartbeats
        if not watched.silence.advance(seconds, watched.written, counts=counts, heard=heard):
            watched.look = None
            return
        if watched.look is None and (due := watched.silence.due()):
            watched.look = due, Probe(step.key, new_token(), stacks=due != "activity")
        if watched.look and isinstance(report := self._probes.gather(watched.look[1]), ProbeReport):
            look, watched.look = watched.look[0], None
            # Without a publisher nobody can answer. The errand then asks Slurm.
            held = bool(step.routes) and is_held(report.tasks)
            if watched.silence.looked(look, held, is_starting(report.tasks, watched.written > 0)):
                self._save(step, watched.silence.seconds, look == "hang", report.tasks)

    def _save(self, step: HubStep, seconds: float, hung: bool, probes: list[TaskProbe]) -> None:
        now_ns = time.time_ns()
        evidence = Evidence(
            time_ns=now_ns, position=step.live.writer.end, quiet_seconds=seconds, hung=hung, probes=probes
        )
        quiet = f"no task has written for {age_text(seconds)}"
        text = f"step {step.key} {'is hung' if hung else 'is quiet'}: {quiet}; see `stepwire why {step.key}`"
        notice = Notice("hang" if hung else "evidence", text, now_ns, [], pack_evidence(evidence))
        self._step_table.collector.note(step.live, notice, now_ns)
        if hung:
            action, script = step.spec.guard.on_hang, self._of(step).script
            whole_job = script is not None and script.spec.guard.on_hang == action
            self._send(step, "hang", action=action, whole_job=whole_job)

    def _event(self, step: HubStep, event: Frame) -> None:
        if isinstance(event, TaskExited) and event.exit.failed and not step.outcome:
            watched = self._of(step)
            watched.failed_seconds = watched.failed_seconds or 0

    def _watch_failure(self, step: HubStep, watched: _Watched, seconds: float) -> None:
        """The other tasks of a step may hold their nodes long after one has failed."""
        if watched.failed_seconds is not None and not step.stored.verdict:
            watched.failed_seconds += seconds
            if watched.failed_seconds >= _FAILURE_SECONDS:
                self._tell_of_failure(step, watched)

    def _tell_of_failure(self, step: HubStep, watched: _Watched) -> None:
        if not watched.failure_told:
            watched.failure_told = True
            self._send(step, "failure")
            if (script := watched.script) and not script.outcome:
                self._of(script).failure_told = True  # it mostly fails because its step did

    def _search(self, step: HubStep, watched: _Watched) -> None:
        """For a divergence. It takes reading lines, which a hub never does."""
        told = any(notice.kind == "divergence" for notice in step.state.notices)
        if watched.written != watched.searched_written and not told:
            self._send(step, "divergence", start=watched.searched)
            watched.searched, watched.searched_written = step.live.writer.end, watched.written

    def _ended(self, step: HubStep) -> None:
        assert step.outcome
        watched = self._of(step)
        watched.written = sum(stream.size for stream in step.state.streams.values())
        self._search(step, watched)
        if step.outcome.state not in _NO_FAILURE:
            self._tell_of_failure(step, watched)
        self._send(step, "end")
        del self._watched[step]

    def _send(self, step: HubStep, event: Event, **details: Any) -> None:
        script, facts = self._of(step).script, step.stored.facts
        hooks = {
            each.spec.guard.notify: Hook(
                each.spec.guard.notify, each.spec.process.environment, each.spec.process.cwd
            )
            for each in (step, script)
            if each and each.spec.guard.notify
        }
        if event == "end" and script and script is not step:
            hooks.pop(script.spec.guard.notify, None)  # it hears of the job's end
        if hooks or details.get("action", "report") != "report":
            errand = Errand(
                event=event,
                backend="slurm" if step.stored.run == "slurm" else "local",
                step=step.key,
                job_name=str(facts.id)
                if facts.array_job is None
                else f"{facts.array_job}_{facts.array_index}",
                hooks=list(hooks.values()),
                ended=step.outcome is not None,
                end=step.live.writer.end,
                **details,
            )
            self._errands.add(errand, step.spec.process.environment if errand.backend == "slurm" else {})

    def _remark(self, errand: Errand, remark: Remark) -> None:
        if remark.kind == "divergence":
            self._diverged = dict.fromkeys([*self._diverged, errand.step][-1024:])
        step = self._step_table.steps.get(errand.step)
        if step and not step.outcome:
            self._step_table.notice(step, remark.kind, remark.text)
        elif remark.kind == "notify":
            processes.log(remark.text)
