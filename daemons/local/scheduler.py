"""The life of jobs: first come, first served, counting CPUs."""

import signal
import time
from collections import Counter

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import Home
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.hub.step import HubStep
from stepwire.daemons.hub.step_table import cancel_notice
from stepwire.daemons.local import new_records
from stepwire.daemons.local.dependencies import DependencyCheck
from stepwire.daemons.local.nodes import NodeTable
from stepwire.daemons.local.placement import place_job
from stepwire.daemons.local.table import JobTable
from stepwire.fabric.net.sockets import new_token
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit, Frame, SourceLost, TaskExited
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job, Share
from stepwire.schemas.messages import Order
from stepwire.schemas.stored import OVER, EarlyEnd, StoredJob, StoredStep

REQUEUED = "REQUEUED"
_UNUSED_ALLOCATION_SECONDS = 120.0


class Scheduler:
    def __init__(self, hub: Hub, home: Home, table: JobTable, cpus: dict[str, int]) -> None:
        self.table = table
        self.nodes = NodeTable(hub, cpus, self.reconsider)
        self.grace_seconds = limits.KILL_GRACE_SECONDS
        self._hub = hub
        self._step_table = hub.step_table
        self._home = home
        self._unfinished: dict[int, dict[StepKey, HubStep]] = {}
        """For each job, the steps that still run or whose files are not complete."""
        self._due = True
        hub.step_table.on_event.append(self._event)
        hub.step_table.on_ended.append(self._advance)
        hub.loggers.on_report.append(self._advance)
        hub.on_tick.append(self._tick)

    def recover(self) -> None:
        for step in list(self._step_table.steps.values()):
            self._adopt(step)
        for step in list(self._step_table.steps.values()):
            if step.stored.launched and not step.outcome:
                self.nodes.launch(step)
            self._advance(step)
        for stored in list(self.table.active.values()):
            job = stored.job
            if stored.verdict:
                self._end_steps(stored)
            elif job.state == "RUNNING" and job.kind == "sbatch" and not self.steps_of(job):
                self._start_script(stored)

    def reconsider(self) -> None:
        self._due = True

    def steps_of(self, job: Job) -> list[HubStep]:
        return list(self._unfinished.get(job.id, {}).values())

    def used_cpus(self) -> Counter[str]:
        used: Counter[str] = Counter()
        for stored in self.table.active.values():
            for share in stored.job.shares:
                used[share.node] += share.cpus
        return used

    def capacity(self) -> dict[str, int]:
        return {name: node.cpus for name, node in self.nodes.nodes.items()}

    def schedule(self) -> None:
        """Starts what can start, if anything has changed."""
        if not self._due or not self.nodes.settled:
            return
        self._due = False
        pending = [stored for stored in self.table.active.values() if stored.job.state == "PENDING"]
        if not pending:
            return
        capacity, used = self.capacity(), self.used_cpus()
        up = {name: cpus if self.nodes.is_up(name) else 0 for name, cpus in capacity.items()}
        running = Counter(s.job.array.job for s in self.table.active.values() if s.job.array and s.job.shares)
        dependencies = DependencyCheck(self.table, time.time_ns())
        blocked = False
        for stored in pending:
            job = stored.job
            verdict = (
                dependencies.judge(job, self.table.spec(job).any_dependency) if job.dependencies else "met"
            )
            if verdict != "met":
                job.reason = "Dependency" if verdict == "wait" else "DependencyNeverSatisfied"
            elif job.array and job.array.throttle and running[job.array.job] >= job.array.throttle:
                job.reason = "JobArrayTaskLimit"
            elif blocked:
                job.reason = "Priority"
            elif shares := self._place(job, capacity, {name: max(0, up[name] - used[name]) for name in up}):
                used.update({share.node: share.cpus for share in shares})
                running[job.array.job if job.array else 0] += 1
                self._start(stored, shares)
            else:
                # A job that waits for a node to come back must not hold up the others.
                blocked = self._place(job, capacity, up) is not None
                job.reason = "Resources" if blocked else "ReqNodeNotAvail"

    def open_step(self, stored: StoredStep) -> HubStep:
        """The tasks start once the logger, if there is one, has opened its files."""
        stored.logger = new_token() if stored.spec.logger else 0
        stored.launched = not stored.logger
        step = self._step_table.open(stored)
        self._adopt(step)
        if stored.spec.logger:
            try:
                self._hub.loggers.start(stored.facts, step.key, stored.spec.logger, stored.logger)
            except OSError as error:
                stored.file_error = f"cannot start a logger: {error.strerror}"
                self._advance(step)
        elif not stored.run:
            self.nodes.launch(step)
        return step

    def end(self, stored: StoredJob, verdict: EarlyEnd) -> None:
        """The first verdict stands, except that a cancellation overrules a requeue."""
        earlier = stored.verdict
        may_return = earlier and (
            earlier.state == REQUEUED or any(step.awaits_ruling for step in self.steps_of(stored.job))
        )
        overrules = may_return and verdict.state == "CANCELLED"
        if stored.job.active and (
            earlier is None or overrules or (earlier.state == OVER and verdict.state == REQUEUED)
        ):
            stored.verdict = verdict
            stored.job.state = "COMPLETING"
            if self.steps_of(stored.job):
                self.table.save(stored)
            self._end_steps(stored)

    def cancel(self, stored: StoredJob, state: str = "CANCELLED", why: str = "") -> None:
        job = stored.job
        for step in self.steps_of(job):
            step.cancelled = True
        notice = cancel_notice(StepKey(job.id, BATCH), job.shares[0].node, why) if job.shares else ""
        self.end(stored, EarlyEnd(state, "TimeLimit" if state == "TIMEOUT" else why.lower(), notice))

    def release(self, stored: StoredJob, exit: Exit) -> None:
        if not stored.verdict or stored.verdict.state != OVER:
            stored.job.exit = exit
        self.end(stored, EarlyEnd(OVER))

    def requeue(self, stored: StoredJob) -> None:
        if stored.job.active:
            self.cancel(stored, REQUEUED, "JOB REQUEUE")
        else:
            self._queue_again(stored)

    def requeue_attempt(self, stored: StoredJob, attempt: int, without: tuple[str, ...]) -> None:
        """Asking twice does no harm."""
        job, ending = stored.job, stored.verdict and stored.verdict.state
        if job.attempt > attempt or ending == REQUEUED:
            return
        if not job.active or ending not in (None, OVER):
            raise StepwireError("it is no longer running")
        job.shape = replace(job.shape, exclude=tuple(dict.fromkeys([*job.shape.exclude, *without])))
        self.requeue(stored)

    def signal_job(self, job: Job, number: int, scope: str) -> None:
        for step in self.steps_of(job):
            is_batch = step.key.step == BATCH
            if not step.outcome and (scope == "full" or is_batch == (scope == "batch")):
                self._step_table.order(step, Order("signal", number, leaders_only=scope == "batch"))

    def _place(self, job: Job, capacity: dict[str, int], free: dict[str, int]) -> tuple[Share, ...] | None:
        try:
            return place_job(job.shape, capacity, free)
        except StepwireError:
            return None  # the nodes that it was accepted for are gone for now

    def _start(self, stored: StoredJob, shares: tuple[Share, ...]) -> None:
        job = stored.job
        job.state, job.reason, job.shares, job.started_ns = "RUNNING", "", shares, time.time_ns()
        stored.started_clock = time.monotonic()
        new_records.fill_paths(job, self.table.spec(job))
        self.table.save(stored)
        self._hub.dispatcher.wake()
        if job.kind == "sbatch":
            self._start_script(stored)

    def _start_script(self, stored: StoredJob) -> None:
        job = stored.job
        direct = self.nodes.is_local(job.shares[0].node) and not self._shares_a_file(job)
        try:
            self.open_step(
                new_records.batch_step(job, self.table.spec(job), self._home.root, script_writes=direct)
            )
        except OSError as error:
            stored.job.exit = Exit(code=1)
            self.end(stored, EarlyEnd("FAILED", f"cannot write its journal: {error.strerror}"))

    def _shares_a_file(self, job: Job) -> bool:
        """In such a file, nobody could tell which script has written a line."""
        others = (self.table.active.get(other) for other in self._unfinished if other != job.id)
        return any({job.stdout, job.stderr} & {each.job.stdout, each.job.stderr} for each in others if each)

    def _adopt(self, step: HubStep) -> None:
        self._hub.loggers.pin_new_step(step)
        stored = self.table.active.get(step.key.job)
        if stored and stored.job.attempt == step.key.attempt:
            self._unfinished.setdefault(step.key.job, {})[step.key] = step
            step.kept_open = (
                step.key.step == BATCH
            )  # the reason for an early end comes after every step's output
            stored.next_step = max(stored.next_step, step.key.step + 1)
        else:
            self._step_table.cancel(step, signal.SIGKILL)

    def _event(self, step: HubStep, event: Frame) -> None:
        if step.key.step == BATCH and isinstance(event, TaskExited | SourceLost):
            self._advance(step)

    def _advance(self, step: HubStep) -> None:
        """Acts on whatever has changed in a step or its logger. Calling it again does no harm."""
        self._launch_or_fail(step)
        stored = self.table.active.get(step.key.job)
        steps = self._unfinished.get(step.key.job, {})
        if stored is None or step.key not in steps:
            return
        job, outcome = stored.job, step.outcome
        leads = step.key.step == BATCH or (job.kind in ("srun", "tap") and step.key.step == 0)
        if outcome and not self._hub.loggers.writing(step):
            del steps[step.key]
            self._hub.dispatcher.wake()
            if leads or (step.spec.logger and step.spec.logger.stdout and step.spec.logger.stdout.literal):
                stored.file_error = stored.file_error or step.stored.file_error
        if leads:
            script_over = step.key.step == BATCH and (
                step.state.tasks[0].exit or not step.state.sources[0].open
            )
            if outcome or script_over:
                result = outcome or step.decide_outcome()
                job.exit = result.exit
                early = result.state not in ("COMPLETED", "FAILED") or result.reason
                self.end(stored, EarlyEnd(result.state, result.reason) if early else EarlyEnd(OVER))
        self._settle(stored)

    def _launch_or_fail(self, step: HubStep) -> None:
        stored = step.stored
        if stored.launched or stored.verdict or step.outcome:
            return
        logger = self._hub.loggers.loggers.get(stored.logger)
        if logger is None:
            stored.file_error = stored.file_error or "its logger was lost before the step began"
            self._step_table.terminate(step, EarlyEnd("FAILED", stored.file_error), signal.SIGKILL)
        elif logger.ready:
            stored.launched = True
            self._step_table.save(step)
            self.nodes.launch(step)

    def _end_steps(self, stored: StoredJob) -> None:
        verdict = stored.verdict
        assert verdict
        for step in self.steps_of(stored.job):
            step.job_ending = True
            if step.key.step != BATCH:
                why = "TIME LIMIT" if verdict.state == "TIMEOUT" else ""
                self._step_table.cancel(step, signal.SIGTERM, self.grace_seconds, why)
            elif verdict.state != OVER:
                self._step_table.terminate(step, verdict, signal.SIGTERM, self.grace_seconds)
        self._settle(stored)

    def _settle(self, stored: StoredJob) -> None:
        job = stored.job
        steps = self.steps_of(job)
        if not stored.verdict or job.id not in self.table.active:
            return
        if len(steps) == 1 and steps[0].kept_open:
            steps[0].kept_open = False
            self._step_table.try_end(steps[0])
        elif not steps:
            self._unfinished.pop(job.id, None)
            self._finish(stored, stored.verdict)

    def _finish(self, stored: StoredJob, verdict: EarlyEnd) -> None:
        job = stored.job
        if verdict.state == REQUEUED:
            self._queue_again(stored)
            return
        if stored.file_error and not job.exit.failed:
            job.exit = Exit(code=1)
        job.state = verdict.state if verdict.state != OVER else "FAILED" if job.exit.failed else "COMPLETED"
        job.reason = (
            stored.file_error or verdict.reason or ("NonZeroExitCode" if job.state == "FAILED" else "")
        )
        job.ended_ns = time.time_ns()
        self._changed(stored)

    def _queue_again(self, stored: StoredJob) -> None:
        job = stored.job
        stored.job = replace(
            job,
            state="PENDING",
            reason="",
            attempt=job.attempt + 1,
            exit=Exit(),
            started_ns=0,
            ended_ns=0,
            shares=(),
        )
        stored.next_step, stored.warned, stored.verdict, stored.file_error = 0, False, None, ""
        self._changed(stored)

    def _changed(self, stored: StoredJob) -> None:
        self.table.save(stored)
        self.reconsider()
        self._hub.dispatcher.wake()

    def _tick(self, seconds: float, now: float) -> None:
        for stored in list(self.table.active.values()):
            job = stored.job
            if job.state == "PENDING" and any(each.delay_seconds for each in job.dependencies):
                self.reconsider()
            if stored.verdict:
                continue
            if job.state == "RUNNING" and job.time_limit_seconds:
                self._watch_time(stored, job.time_limit_seconds - (now - stored.started_clock))
            if job.kind != "sbatch" and not self.steps_of(job) and self._owner_is_gone(stored, now):
                self.cancel(stored, why=f"THE LOSS OF ITS {job.kind.upper()}")

    def _owner_is_gone(self, stored: StoredJob, now: float) -> bool:
        alive = processes.is_alive(stored.owner) if stored.owner else None
        if alive is None:
            unused = stored.job.kind != "salloc" and stored.job.state == "RUNNING"
            return unused and now - stored.started_clock > _UNUSED_ALLOCATION_SECONDS
        return not alive

    def _watch_time(self, stored: StoredJob, seconds_left: float) -> None:
        warning = self.table.spec(stored.job).warning
        if seconds_left <= 0:
            self.cancel(stored, "TIMEOUT", "TIME LIMIT")
        elif warning and not stored.warned and seconds_left <= warning.seconds:
            # With a limit shorter than the notice, the tasks get a moment to set up their handlers.
            if time.monotonic() - stored.started_clock >= min(30, (stored.job.time_limit_seconds or 0) / 2):
                stored.warned = True
                self.table.save(stored)
                self.signal_job(stored.job, warning.signal, "batch" if warning.batch_only else "steps")
