"""Turning requests into the records of jobs and steps."""

import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.daemons.host.home import user_name
from stepwire.daemons.host.secrets import fingerprints
from stepwire.daemons.local.environment import batch_variables, encoded, job_variables, step_variables
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import DEFAULT_PARTITION, ArrayMember, Job, JobFacts
from stepwire.schemas.patterns import expand_path
from stepwire.schemas.runs import Invocation
from stepwire.schemas.specs import FileRoute, Input, JobSpec, LoggerSpec, StepSpec
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.schemas.stored import StoredStep

OWN_JOB_VARIABLE = "STEPWIRE_JOB_ID"
"""Equal to SLURM_JOB_ID inside a job of ours, which tells it from a real Slurm's."""

_OF_THE_STEP = (b"SLURM_JOB_NAME", b"SLURM_GPUS", b"SLURM_MEM")


def new_jobs(spec: JobSpec, first_id: int) -> list[Job]:
    """One job, or one for each index of an array."""
    batch = spec.batch
    job = Job(
        id=first_id,
        name=spec.name,
        user=user_name(),
        kind=spec.kind,
        submitted_ns=time.time_ns(),
        time_limit_seconds=spec.time_limit_seconds,
        shape=spec.shape,
        dependencies=spec.dependencies,
        partition=spec.partition or DEFAULT_PARTITION,
        account=spec.account,
        work_dir=spec.work_dir,
        requeue=bool(batch and batch.requeue),
        script_path=batch.script_path if batch else b"",
    )
    jobs = [job]
    if batch and (indexes := batch.array):
        strides = {second - first for first, second in zip(indexes, indexes[1:], strict=False)}
        member = ArrayMember(
            job=first_id,
            index=0,
            count=len(indexes),
            lowest=min(indexes),
            highest=max(indexes),
            stride=strides.pop() if len(strides) == 1 else 1,
            throttle=batch.array_throttle,
        )
        jobs = [
            replace(job, id=first_id + n, array=replace(member, index=index))
            for n, index in enumerate(indexes)
        ]
    for each in jobs:
        fill_paths(each, spec)
    return jobs


def fill_paths(job: Job, spec: JobSpec) -> None:
    def expand(route: FileRoute) -> bytes:
        return expand_path(route, JobFacts.of(job), BATCH, node=job.shares[0].node if job.shares else "")

    if batch := spec.batch:
        job.stdin = expand(batch.stdin) if batch.stdin else os.fsencode(os.devnull)
        job.stdout = expand(batch.stdout)
        job.stderr = expand(batch.stderr or batch.stdout)


def job_environment(job: Job, spec: JobSpec, home: str) -> dict[bytes, bytes]:
    own = {OWN_JOB_VARIABLE: str(job.id), "STEPWIRE_HOME": home}
    return encoded(job_variables(job, spec) | own)


def new_step(
    job: Job, number: int, spec: StepSpec, placements: Sequence[Placement], variables: dict[bytes, bytes]
) -> StoredStep:
    """`variables` are the job's."""
    key = StepKey(job.id, number, job.attempt)
    given = spec.process.environment
    own = {name: value for name, value in given.items() if number != BATCH and name.startswith(_OF_THE_STEP)}
    environment = given | variables | own | encoded(step_variables(key, spec, placements))
    task_count = sum(len(placement.tasks) for placement in placements)
    return StoredStep(
        info=StepInfo(
            key=key,
            name=spec.name,
            task_count=task_count,
            started_ns=time.time_ns(),
            pty=bool(spec.pty),
            privacy=spec.privacy,
            time_limit_seconds=spec.time_limit_seconds,
        ),
        placements=list(placements),
        spec=replace(spec, process=replace(spec.process, environment=environment)),
        facts=JobFacts.of(job),
        started_clock=time.monotonic(),
    )


def invocation_of(stored: StoredStep) -> Invocation | None:
    """None where another launcher starts the tasks."""
    process = stored.spec.process
    given = Invocation(
        options=stored.spec.options,
        argv=process.argv,
        environment=process.environment,
        cwd=process.cwd,
        script=stored.script,
    )
    return None if stored.run else given


def batch_step(job: Job, spec: JobSpec, home: str, *, script_writes: bool) -> StoredStep:
    batch = spec.batch
    assert batch
    # Unless told otherwise, a later attempt adds to the earlier ones' output.
    append = batch.stdout.append or (job.attempt > 0 and not batch.truncate_on_requeue)
    stdout, stderr = (
        FileRoute(pattern=path, literal=True, append=append) for path in (job.stdout, job.stderr)
    )
    variables = job_environment(job, spec, home) | encoded(batch_variables(job))
    step_spec = StepSpec(
        name="batch",
        process=batch.process,
        overlap=True,
        input=Input(mode="file", file=batch.stdin) if batch.stdin else Input(),
        logger=LoggerSpec(
            stdout=stdout, stderr=stderr, umask=batch.process.umask, script_writes=script_writes
        ),
        forwarding=batch.forwarding,
        warn_silent_seconds=batch.warn_silent_seconds,
        guard=batch.guard,
        options=batch.options,
        privacy=fingerprints(batch.process.environment | variables, batch.process.argv),
        merge_stderr=job.stdout == job.stderr,  # one pipe keeps the two in the order written
    )
    stored = new_step(job, BATCH, step_spec, [Placement(job.shares[0].node, (0,))], variables)
    stored.script, stored.output_paths = batch.script, (job.stdout, job.stderr)
    return stored
