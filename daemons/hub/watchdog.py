"""Saving evidence when a step falls silent, and sending errands: for foresight, hangs, failures, hooks."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.hub.errands import Errands
from stepwire.daemons.hub.job_watch import JobWatch, is_heard, is_observable, watched_among
from stepwire.daemons.hub.outlook import Outlook
from stepwire.daemons.hub.relay import ProbeRelay
from stepwire.daemons.hub.silence import Silence, waits_for_reader
from stepwire.daemons.hub.step import HubStep
from stepwire.daemons.hub.step_table import StepTable
from stepwire.fabric.net.sockets import new_token
from stepwire.schemas.errands import RESOURCES, Check, Errand, Event, Finding, Hook, Remark
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.evidence import PACKED_BYTES, Evidence, pack_evidence
from stepwire.schemas.frames import Frame, Notice, SourceJoined, TaskExited, Usage
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import NO_LIMIT_SECONDS, Job
from stepwire.schemas.messages import Done, KeepEvidence, Probe, ProbeReport
from stepwire.schemas.stored import ENDED_BY_SLURM, EarlyEnd
from stepwire.schemas.text import age_text
from stepwire.schemas.usage import unpack_node_points

EVIDENCE_SECONDS = 300.0
_FAILURE_SECONDS = 3.0
"""For the other tasks to follow, or for Slurm to say that it is ending the step."""
_FIRST_SEARCH_SECONDS = 5.0
_MOST_SEARCH_SECONDS = 60.0
_RESULTS = ("progress", "postpone", "evidence", "quiet", "hung")
_NO_FAILURE = ("COMPLETED", "CANCELLED", "REQUEUED")
_KEPT_OUTLOOKS = 1024


def _name_of(step: HubStep) -> str:
    facts = step.stored.facts
    return str(facts.id) if facts.array_job is None else f"{facts.array_job}_{facts.array_index}"


class _Watched:
    def __init__(self, step: HubStep, script: HubStep | None) -> None:
        self.script = script
        """Of the step's job. It may end first."""
        self.silence = Silence()
        self.has_evidence = any(notice.evidence for notice in step.state.notices)
        self.look: Probe | None = None
        self.end = self.written = 0
        self.failed_seconds: float | None = None
        self.failure_told = self.ruling_asked = self.has_lost_a_peer = False
        self.greets = False
        self.newest_step: HubStep | None = None
        """Of a script."""
        self.searched_written = 0
        self.search_seconds = self.next_search_seconds = _FIRST_SEARCH_SECONDS


class Watchdog:
    """A batch script's options hold for its steps too."""

    def __init__(self, step_table: StepTable, probes: ProbeRelay) -> None:
        self._step_table = step_table
        self._probes = probes
        self._watched: dict[HubStep, _Watched] = {}
        self._jobs: dict[tuple[int, int], JobWatch] = {}
        self._stranded: dict[tuple[int, int], JobWatch] = {}
        """Both by job and attempt. The second has those in which a task has failed."""
        self._outlooks: dict[tuple[int, int], Outlook] = {}
        """They outlast the pauses between the steps of an allocation."""
        self.job_record: Callable[[int], Job | None] = lambda job: None
        self.errand_variables: dict[bytes, bytes] = {}
        """These win over a step's own."""
        self._diverged: dict[StepKey, None] = {}
        self._errands = Errands(self._remark, self._errand_over)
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
        if errand.event == "foresight":
            return bool(self._running_steps(errand.step))
        return errand.event != "divergence" or errand.step not in self._diverged

    def _watch_steps(self, seconds: float, elapsed_seconds: float) -> None:
        """`elapsed_seconds` includes time for which we were frozen ourselves."""
        running = [
            step for step in self._step_table.steps.values() if step.stored.launched and not step.outcome
        ]
        with_steps = {step.key.job for step in running if step.key.step != BATCH}
        by_job: dict[tuple[int, int], list[HubStep]] = defaultdict(list)
        for step in running:
            by_job[step.key.job, step.key.attempt].append(step)
        self._watch_jobs(by_job, elapsed_seconds)
        self._watch_stranded(by_job, elapsed_seconds)
        writers = set()
        for step in running:
            watched = self._of(step)
            written = watched.written
            if watched.end != step.live.writer.end:
                watched.end = step.live.writer.end
                watched.written = sum(stream.size for stream in step.state.streams.values())
            if watched.written != written:
                writers.add(step)
            if watched.written != written or (step.key.step == BATCH and step.key.job in with_steps):
                watched.silence, watched.look = Silence(), None
            elif watched.written and not watched.has_evidence:
                self._watch_silence(step, watched, elapsed_seconds)
            self._watch_failure(step, watched, seconds)
            if watched.greets:
                self._greet(step, watched)
            if step.awaits_ruling and not watched.ruling_asked:
                self._ask_for_ruling(step, watched)
            watched.next_search_seconds -= seconds
            if watched.next_search_seconds <= 0 and not self._errands.has(step.key.job):
                watched.next_search_seconds = watched.search_seconds
                watched.search_seconds = min(_MOST_SEARCH_SECONDS, watched.search_seconds * 1.25)
                self._search(step, watched)
        for steps in by_job.values():
            self._look_ahead(steps, seconds, wrote=not writers.isdisjoint(steps))

    def _running_steps(self, key: StepKey) -> list[HubStep]:
        """Of the same job."""
        return [
            step for step in self._step_table.steps.values() if step.key.job == key.job and not step.outcome
        ]

    def _look_ahead(self, steps: list[HubStep], seconds: float, *, wrote: bool) -> None:
        key = steps[0].key
        if not (outlook := self._outlooks.get((key.job, key.attempt)) or self._new_outlook(steps)):
            return
        own: dict[Hashable, float] = {
            step.key: limit for step in steps if (limit := step.state.info.time_limit_seconds)
        }
        if outlook.advance(seconds, own, wrote=wrote) and not self._errands.has(key.job, of_any_kind=True):
            outlook.begin_look()
            running, left = [step.key.step for step in steps], outlook.seconds_left
            self._send(steps[0], "foresight", running=running, seconds_left=left, told=[*outlook.told])

    def _new_outlook(self, steps: list[HubStep]) -> Outlook | None:
        key = steps[0].key
        if not (job := self.job_record(key.job)):
            return None
        if limit := job.finite_limit_seconds:
            outlook = Outlook(limit - job.used_seconds(time.time_ns()))
        else:
            is_unknown = steps[0].stored.run == "slurm" and not job.time_limit_seconds
            outlook = Outlook(None if is_unknown else NO_LIMIT_SECONDS)
        # A hub before us may have told.
        notices = [each.text for step in steps for each in step.state.notices if each.kind == "limit"]
        outlook.told.update(each for each in RESOURCES if any(f"out of {each}:" in text for text in notices))
        self._outlooks[key.job, key.attempt] = outlook
        if len(self._outlooks) > _KEPT_OUTLOOKS:
            active = {step.key.job for step in self._step_table.steps.values()}
            self._outlooks = {each: kept for each, kept in self._outlooks.items() if each[0] in active}
        return outlook

    def _take_forecast(self, key: StepKey, remark: Remark) -> None:
        outlook = self._outlooks.get((key.job, key.attempt))
        if outlook and remark.kind == "left":
            outlook.learn(remark.seconds)
        elif outlook and remark.kind == "limit" and remark.resource not in outlook.told:
            for step in (step for step in self._running_steps(key) if step.key.step == remark.step):
                outlook.told.add(remark.resource)
                self._step_table.notice(step, "limit", remark.text)
                self._send(step, "limit")

    def _of(self, step: HubStep) -> _Watched:
        if step not in self._watched:
            script = self._step_table.steps.get(StepKey(step.key.job, BATCH, step.key.attempt))
            self._watched[step] = _Watched(step, script)
            if script and script is not step and not script.outcome:
                self._of(script).newest_step = step
        return self._watched[step]

    def _watch_silence(self, step: HubStep, watched: _Watched, seconds: float) -> None:
        """Nobody has asked for this evidence, so it is taken once, and the job cannot tell."""
        silence = watched.silence
        if not silence.advance(seconds, counts=is_observable(step), heard=is_heard(step)):
            watched.look = None
        elif silence.seconds >= EVIDENCE_SECONDS:
            watched.look = watched.look or Probe(step.key, new_token(), stacks=True)
            if isinstance(report := self._probes.gather(watched.look), ProbeReport):
                watched.silence, watched.look = Silence(), None
                if not (step.routes and waits_for_reader(report.tasks)):
                    evidence = Evidence(
                        time_ns=time.time_ns(),
                        position=step.live.writer.end,
                        quiet_seconds=silence.seconds,
                        hung=False,
                        probes=report.tasks,
                    )
                    self._save(step, pack_evidence(evidence), silence.seconds)

    def _save(self, step: HubStep, evidence: bytes, seconds: float) -> None:
        self._of(step).has_evidence = True
        self._note(step, evidence, seconds)

    def keep(self, keep: KeepEvidence) -> Done:
        """Only one evidence is kept, and an action on a hang depends on the watchdog's own."""
        step = self._step_table.running(keep.step)
        job = self._jobs.get((keep.step.job, keep.step.attempt))
        if len(keep.evidence) <= PACKED_BYTES and not (job and job.told == "hung"):
            self._note(step, keep.evidence, keep.seconds)
        return Done()

    def _note(self, step: HubStep, evidence: bytes, seconds: float) -> None:
        now_ns = time.time_ns()
        text = f"step {step.key} has shown no progress for {age_text(seconds)}: see `stepwire why {step.key}`"
        self._step_table.collector.note(step.live, Notice("evidence", text, now_ns, [], evidence), now_ns)

    def _watch_jobs(self, by_job: dict[tuple[int, int], list[HubStep]], seconds: float) -> None:
        before, self._jobs = self._jobs, {}
        for key, steps in by_job.items():
            if watched_among(steps):
                job = self._jobs[key] = (
                    before[key] if key in before and before[key].steps == steps else JobWatch(steps)
                )
                if job.advance(seconds, self._probes.gather) and not self._errands.has(key[0]):
                    acting = (step for step in job.watched if step.spec.guard.on_hang != "report")
                    step = next(acting, job.watched[0])
                    self._send(step, "check", action=step.spec.guard.on_hang, check=job.begin_check())

    def _watch_stranded(self, by_job: dict[tuple[int, int], list[HubStep]], seconds: float) -> None:
        """Ranks may also wait for another step, so nothing in the whole job may be at work."""
        before, self._stranded = self._stranded, {}
        for key, steps in by_job.items():
            if stranded := list(filter(self._may_be_stranded, steps)):
                is_same = key in before and before[key].steps == steps
                job = self._stranded[key] = before[key] if is_same else JobWatch(steps, after_failure=True)
                if job.advance(seconds, self._probes.gather) and not self._errands.has(key[0]):
                    action, running = stranded[0].spec.guard.on_failure, [each.key.step for each in stranded]
                    self._send(stranded[0], "check", action=action, running=running, check=job.begin_check())

    def _may_be_stranded(self, step: HubStep) -> bool:
        acts = step.spec.guard.on_failure != "report" and step.key.step != BATCH
        return acts and (self._of(step).failed_seconds is not None or self._of(step).has_lost_a_peer)

    def _take_result_after_failure(self, job: JobWatch, remark: Remark) -> None:
        if remark.kind == "quiet" or (remark.kind == "progress" and remark.seconds < job.limit / 2):
            job.be_patient()
        if remark.kind == "progress":
            job.progressed(remark.seconds)
        elif remark.kind == "postpone":
            job.postpone(remark.seconds)

    def _greet(self, script: HubStep, watched: _Watched) -> None:
        """Slurm has emptied the job's output file, and with it our reason for the requeue."""
        watched.greets, job, attempt = False, _name_of(script), script.key.attempt
        earlier = f"`stepwire why {job}` and `stepwire logs {job} --attempt {attempt - 1}` tell of the last"
        self._step_table.notice(script, "watchdog", f"this is attempt {attempt} of job {job}: {earlier}")

    def _ask_for_ruling(self, script: HubStep, watched: _Watched) -> None:
        assert script.requeues
        watched.ruling_asked = True
        self._tell_of_failure(script, watched)
        self._send(script, "ruling", action="requeue", max_requeues=script.requeues.max_requeues)

    def _errand_over(self, errand: Errand) -> None:
        if errand.event == "ruling" and (script := self._step_table.steps.get(errand.step)):
            script.requeues = None
            self._step_table.try_end(script)

    def _take_result(self, job: JobWatch, check: Check, remark: Remark) -> None:
        if remark.kind == "progress":
            job.progressed(remark.seconds)
        elif remark.kind == "postpone":
            job.postpone(remark.seconds)
        elif remark.kind == "evidence":
            for step in (step for step in job.steps if step.key.step == remark.step):
                self._save(step, remark.evidence, remark.seconds)
        else:
            self._tell_of_stall(job, check, "hung" if remark.kind == "hung" else "quiet", remark.text)

    def _tell_of_stall(self, job: JobWatch, check: Check, finding: Finding, text: str) -> None:
        """The options of a script speak once for all of its steps. Those of an srun speak for its own."""
        job.told, heard = finding, set()
        for step in job.watched:
            guard, script = step.spec.guard, self._of(step).script
            whole_job = script is not None and script.spec.guard.on_hang == guard.on_hang
            if whole_job and (guard.notify, guard.on_hang) in heard:
                continue
            heard.add((guard.notify, guard.on_hang))
            words = f"step {step.key} is {finding}: {text}; see `stepwire why {step.key.job}`"
            self._step_table.notice(step, "hang" if finding == "hung" else "silent", words)
            action = guard.on_hang if finding == "hung" else "report"
            asked = {"action": action, "max_requeues": guard.max_requeues, "whole_job": whole_job}
            self._send(step, "hang", check=replace(check, told=finding), **asked)

    def _event(self, step: HubStep, event: Frame) -> None:
        if isinstance(event, TaskExited) and event.exit.failed and not step.outcome:
            watched = self._of(step)
            watched.failed_seconds = watched.failed_seconds or 0
            if (script := watched.script) and not self._of(script).ruling_asked:
                script.requeues = script.requeues or step.requeues  # the option may be this srun's alone
        elif isinstance(event, TaskExited) and step.key.step == BATCH and not step.outcome:
            self._tell_of_hidden_failure(step)
        elif isinstance(event, SourceJoined) and step.key.step == BATCH and step.key.attempt:
            actions = step.spec.guard.on_failure, step.spec.guard.on_hang
            self._of(step).greets = step.stored.run == "slurm" and "requeue" in actions
        elif isinstance(event, Usage) and (outlook := self._outlooks.get((step.key.job, step.key.attempt))):
            with suppress(StepwireError):
                outlook.see_memory(unpack_node_points(event.data))

    def _tell_of_hidden_failure(self, script: HubStep) -> None:
        """A script that ends with `echo done` exits with 0 whatever its steps did."""
        last = self._of(script).newest_step
        exits = [each.exit for each in last.state.tasks.values()] if last and script.requeues else []
        if any(each.failed for each in exits if each):
            why = "its script exited with 0 after its last step had failed; next: write `srun ... || exit`"
            self._step_table.notice(script, "watchdog", f"job {_name_of(script)} is not requeued, as {why}")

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
            for other in self._running_steps(step.key) if step.spec.guard.program else ():
                self._of(other).has_lost_a_peer |= other.spec.guard.program == step.spec.guard.program
            if (script := watched.script) and not script.outcome:
                self._of(script).failure_told = True  # it mostly fails because its step did

    def _search(self, step: HubStep, watched: _Watched) -> None:
        """For a divergence. It takes reading lines, which a hub never does."""
        told = any(notice.kind == "divergence" for notice in step.state.notices)
        if watched.written != watched.searched_written and not told:
            self._send(step, "divergence")
            watched.searched_written = watched.written

    def _ended(self, step: HubStep) -> None:
        assert step.outcome
        watched = self._of(step)
        watched.written = sum(stream.size for stream in step.state.streams.values())
        self._search(step, watched)
        if step.outcome.state not in _NO_FAILURE:
            self._tell_of_failure(step, watched)
        self._send(step, "end")
        del self._watched[step]
        if not self._running_steps(step.key):
            self._errands.stop_foresight(step.key.job)

    def _send(self, step: HubStep, event: Event, **details: Any) -> None:
        script = self._of(step).script
        hooks = {
            each.spec.guard.notify: Hook(
                each.spec.guard.notify, each.spec.process.environment, each.spec.process.cwd
            )
            for each in (step, script)
            if each and each.spec.guard.notify
        }
        if event == "end" and script and script is not step:
            hooks.pop(script.spec.guard.notify, None)  # it hears of the job's end
        if hooks or event in ("check", "foresight") or details.get("action", "report") != "report":
            errand = Errand(
                event=event,
                backend="slurm" if step.stored.run == "slurm" else "local",
                step=step.key,
                job_name=_name_of(step),
                hooks=[] if event == "ruling" else list(hooks.values()),
                ended=step.outcome is not None or step.awaits_ruling,
                end=step.live.writer.end,
                **details,
            )
            environment = step.spec.process.environment if errand.backend == "slurm" else {}
            self._errands.add(errand, environment | self.errand_variables)

    def _remark(self, errand: Errand, remark: Remark) -> None:
        if errand.event == "foresight":
            return self._take_forecast(errand.step, remark)
        if errand.check and remark.kind in _RESULTS:
            jobs = self._stranded if errand.check.after_failure else self._jobs
            job = jobs.get((errand.step.job, errand.step.attempt))
            if job and {step.key.step for step in job.steps} == errand.check.ends.keys():
                if job.after_failure:
                    return self._take_result_after_failure(job, remark)
                self._take_result(job, errand.check, remark)
            return
        if remark.kind == "requeued":
            script = self._step_table.steps.get(replace(errand.step, step=BATCH))
            if script and script.awaits_ruling:  # a local scheduler has said so itself
                script.stored.verdict = EarlyEnd("REQUEUED", ENDED_BY_SLURM)
            return
        if remark.kind == "divergence":
            self._diverged = dict.fromkeys([*self._diverged, errand.step][-1024:])
        step = self._step_table.steps.get(errand.step)
        if step and not step.outcome:
            self._step_table.notice(step, remark.kind, remark.text)
        elif remark.kind == "notify":
            processes.log(remark.text)
