"""The controller's answers to requests about jobs."""

import signal
import time
from collections import Counter

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import Home
from stepwire.daemons.hub.dispatch import Call
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.hub.step import HubStep
from stepwire.daemons.local import new_records
from stepwire.daemons.local.dependencies import jobs_meant
from stepwire.daemons.local.placement import place_job, place_step, step_cpus
from stepwire.daemons.local.scheduler import Scheduler
from stepwire.daemons.local.table import submission_of
from stepwire.schemas import limits
from stepwire.schemas.errors import NotFound, StepwireError, UsageError
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job, JobFacts
from stepwire.schemas.messages import (
    AwaitJob,
    Cancel,
    Done,
    Forward,
    JobReport,
    LoggerStarted,
    Order,
    ReleaseJob,
    Requeue,
    StartRun,
    StartStep,
    StepStarted,
    Submit,
    Submitted,
    Waiting,
)
from stepwire.schemas.specs import JobSpec, Process, StepSpec
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.schemas.stored import StoredJob, StoredStep


class JobRequests:
    def __init__(self, hub: Hub, home: Home, scheduler: Scheduler) -> None:
        self.accepting = True
        self._hub = hub
        self._home = home
        self._scheduler = scheduler
        self._table = scheduler.table
        # For repeats that cross a restart; the dispatcher catches the others.
        self._submitted = {stored.token: submission_of(stored.job) for stored in self._table.jobs.values()}
        on = hub.dispatcher.on
        on(Submit, self._submit, once=True)
        on(AwaitJob, self._await)
        on(ReleaseJob, self._release)
        on(Cancel, self._cancel, once=True)
        on(Requeue, self._requeue, once=True)
        on(StartStep, self._start_step, once=True)
        on(StartRun, self._start_run, once=True)
        on(Forward, self._forward, once=True)

    def _submit(self, call: Call, request: Submit) -> Submitted | Waiting:
        if request.token in self._submitted:
            return Submitted(self._submitted[request.token])
        if not self._scheduler.nodes.settled:
            return Waiting()
        spec, capacity = request.spec, self._scheduler.capacity()
        place_job(spec.shape, capacity, capacity)
        for dependency in spec.dependencies:
            if dependency.kind != "singleton":
                jobs_meant(dependency, self._table)
        jobs = self._new(spec)
        self._table.add(spec, [StoredJob(job=job, token=request.token, owner=request.owner) for job in jobs])
        self._scheduler.reconsider()
        return Submitted(jobs[0].id)

    def _new(self, spec: JobSpec) -> list[Job]:
        if not self.accepting:
            raise StepwireError("the fabric is shutting down: run the command again")
        if (spec.kind == "sbatch") != (spec.batch is not None):
            raise UsageError("a batch job, and no other, needs a script")
        jobs = new_records.new_jobs(spec, self._table.newest + 1)
        if len(self._table.active) + len(jobs) > limits.QUEUED_JOBS:
            raise UsageError(f"the queue holds at most {limits.QUEUED_JOBS} jobs: wait for some to end")
        return jobs

    def _await(self, call: Call, request: AwaitJob) -> JobReport | Waiting:
        job = self._table.find(request.job).job
        known = job.id in self._table.jobs
        if request.whole_array and job.array:
            if self._table.is_unfinished(job.array.job):
                return Waiting()
            members = [
                self._table.find(each).job for each in range(job.array.job, job.array.job + job.array.count)
            ]
            return JobReport(max(members, key=lambda each: (each.state != "COMPLETED", each.exit.severity)))
        if known and job.active and (request.finished or job.state == "PENDING"):
            return Waiting(job.reason)
        running = known and job.state == "RUNNING"
        return JobReport(
            job, new_records.job_environment(job, self._table.spec(job), self._home.root) if running else {}
        )

    def _release(self, call: Call, request: ReleaseJob) -> Done:
        if stored := self._table.active.get(request.job):
            self._scheduler.release(stored, request.exit)
        return Done()

    def _cancel(self, call: Call, request: Cancel) -> Done:
        stored = self._table.find(request.job)
        job, number = stored.job, request.signal
        if request.step is not None:
            step = self._hub.step_table.running(StepKey(job.id, request.step, job.attempt))
            if number in (None, signal.SIGKILL):
                self._hub.step_table.cancel(step, signal.SIGKILL)
            else:
                self._hub.step_table.order(
                    step, Order("signal", number or 0, leaders_only=request.step == BATCH)
                )
        elif job.id not in self._table.active:
            pass  # as in Slurm, cancelling what has ended is no error
        elif number is None or (number == signal.SIGKILL and request.scope != "batch"):
            self._scheduler.cancel(stored)
            if number:
                self._scheduler.signal_job(job, number, "full")
        elif job.state == "PENDING":
            if number == signal.SIGTERM:
                self._scheduler.cancel(stored)
        else:
            self._scheduler.signal_job(job, number, request.scope)
        return Done()

    def _requeue(self, call: Call, request: Requeue) -> Done:
        stored = self._table.find(request.job)
        job = stored.job
        if not job.requeue:
            raise UsageError(f"job {job.id} cannot be requeued: only batch jobs without --no-requeue can")
        if job.id not in self._table.jobs:
            raise NotFound(f"job {job.id} ended too long ago to be requeued: submit it again")
        if request.attempt is not None:
            self._scheduler.requeue_attempt(stored, request.attempt, request.without)
        elif job.state != "PENDING":
            self._scheduler.requeue(stored)
        return Done()

    def _start_step(self, call: Call, request: StartStep) -> StepStarted | Waiting:
        known = (each for each in self._hub.step_table.steps.values() if each.stored.token == request.token)
        step = next(known, None) or self._open_step(request)
        if isinstance(step, Waiting):
            return step
        if not step.stored.launched:
            if step.stored.file_error or step.stored.verdict:
                raise StepwireError(
                    step.stored.file_error or f"step {step.key} was cancelled before it began"
                )
            return Waiting()
        return StepStarted(step.key)

    def _open_step(self, request: StartStep) -> HubStep | Waiting:
        stored, spec = self._table.find(request.job), request.spec
        job = stored.job
        if job.id in self._table.active and job.state == "PENDING":
            return Waiting(
                f"job {job.id} queued and waiting for resources ({job.reason})" if job.reason else ""
            )
        if job.id not in self._table.active or stored.verdict:
            raise StepwireError(f"job {job.id} has ended: leave its shell, or unset SLURM_JOB_ID")
        if request.owner and processes.is_alive(request.owner) is False:
            raise StepwireError("the srun that asked is gone")
        if not (spec.process.argv or spec.process.task_argv):
            raise UsageError("no command given")
        placements = place_step(spec.shape, job.shares, None if spec.overlap else self._used_cpus(job))
        if placements is None:
            return Waiting(f"Job {job.id} step creation temporarily disabled, retrying (its CPUs are busy)")
        variables = new_records.job_environment(job, self._table.spec(job), self._home.root)
        record = new_records.new_step(job, stored.next_step, spec, placements, variables)
        record.token, record.owner, record.detached = request.token, request.owner, request.owner is None
        step = self._scheduler.open_step(record)
        if job.kind != "srun" or step.key.step:  # a restart counts the steps that are still stored
            self._table.save(stored)
        return step

    def _used_cpus(self, job: Job) -> dict[str, int]:
        shares = {share.node: share for share in job.shares}
        used: Counter[str] = Counter()
        for step in self._scheduler.steps_of(job):
            if not (step.spec.overlap or step.outcome):
                for placement in step.stored.placements:
                    used[placement.node] += step_cpus(step.spec.shape, placement, shares[placement.node])
        return used

    def _start_run(self, call: Call, request: StartRun) -> StepStarted:
        if request.rank >= request.size:
            raise UsageError(
                f"rank {request.rank} is not among {request.size} ranks: check the launcher's variables"
            )
        for step in self._hub.step_table.steps.values():
            if (
                step.stored.run == request.run
                and step.state.info.task_count == request.size
                and not step.outcome
            ):
                source = step.state.sources[request.rank]
                if source.open and not source.joined_ns and request.rank not in step.promised_ranks:
                    break
        else:
            step = self._open_run(request)
        step.promised_ranks.add(request.rank)
        return StepStarted(step.key)

    def _open_run(self, request: StartRun) -> HubStep:
        spec = JobSpec(name=request.name, kind="tap")
        (job,) = self._new(spec)
        job.state, job.started_ns = "RUNNING", time.time_ns()
        self._table.add(spec, [StoredJob(job=job, started_clock=time.monotonic())])
        return self._scheduler.open_step(
            StoredStep(
                info=StepInfo(
                    key=StepKey(job.id, 0),
                    name=job.name,
                    task_count=request.size,
                    started_ns=job.started_ns,
                    privacy=request.privacy,
                ),
                placements=[Placement("", (rank,)) for rank in range(request.size)],
                spec=StepSpec(name=job.name, process=Process(), overlap=True),
                facts=JobFacts.of(job),
                run=request.run,
            )
        )

    def _forward(self, call: Call, request: Forward) -> LoggerStarted:
        job = self._table.find(request.job).job
        facts = replace(JobFacts.of(job), attempt=request.attempt)
        key = None if request.step is None else StepKey(job.id, request.step, request.attempt)
        return LoggerStarted(self._hub.loggers.start(facts, key, request.spec, request.token))
