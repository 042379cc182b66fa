"""How a job stands, from what its collectors have recorded and what Slurm has listed."""

import os
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from stepwire.daemons.host.home import user_name
from stepwire.daemons.slurm.archive.reuse import predates
from stepwire.daemons.slurm.says.listings import Queued
from stepwire.daemons.slurm.says.messages import CANCELLATIONS, Event, messages_in
from stepwire.schemas import hostlist
from stepwire.schemas.errors import UsageError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import UNKNOWN, ArrayMember, Job, JobFacts, Share
from stepwire.schemas.patterns import expand_path
from stepwire.schemas.specs import FileRoute
from stepwire.schemas.stored import ENDED_BY_SLURM
from stepwire.srun.backends.slurm.job_state.queue import Listing

_CLOCK_SLACK_SECONDS = 2.0
_FIRST_PAUSE_SECONDS = 1.0
_UNDECIDED_SECONDS = 600.0
_CAUSES = {
    Event.TIME_LIMIT: ("TIMEOUT", "TimeLimit"),
    Event.CANCELLED_FOR_NODE: ("NODE_FAIL", "NodeDown"),
    Event.PREEMPTED: ("FAILED", "Preempted"),
    Event.REQUEUED: (UNKNOWN, "it was requeued, and nothing is known of the next attempt"),
}
FORGOTTEN = "Slurm has forgotten it, and nothing recorded its end"


def changed_at(job: Job) -> float:
    return max(job.submitted_ns, job.started_ns, job.ended_ns) / 1e9


def _was_signalled(job: Job) -> bool:
    """Slurm's SIGTERM or SIGKILL can end a script without its collector noticing whose signal it was."""
    return job.reason == ENDED_BY_SLURM or (job.kind == "sbatch" and job.exit.shell_code in (137, 143))


def _knows_better(queued: Queued, job: Job) -> bool:
    """Such as that a script which failed had run out of memory."""
    return job.kind == "sbatch" and queued.state != "COMPLETED" and queued.reason != "NonZeroExitCode"


def needs_last_word(job: Job) -> bool:
    """Its collector saw Slurm's signal, which is the same for a time limit and for scancel."""
    return job.kind == "sbatch" and job.reason == ENDED_BY_SLURM and not job.active


def by_last_word(job: Job, output: bytes) -> Job:
    """From the line that Slurm writes to the output of a job that it ends."""
    causes = [each.event for each in messages_in(output, *CANCELLATIONS)]
    if not causes:
        return replace(job, state=UNKNOWN)
    state, reason = _CAUSES.get(causes[-1], ("CANCELLED", job.reason))
    return replace(job, state=state, reason=reason)


def is_undecided(job: Job, now: float) -> bool:
    """Slurm has just signalled it, and only Slurm knows whether that was a requeue or the end."""
    return _was_signalled(job) and not job.active and now - changed_at(job) < _UNDECIDED_SECONDS


def next_question(job: Job, listing: Listing) -> float:
    """From when on a new listing is worth a turn, for an undecided job. The pauses double."""
    queued = current_entry(job, listing)
    if listing.asked > changed_at(job) and (queued is None or queued.state not in ("RUNNING", "COMPLETING")):
        return 0
    if queued and (queued.attempt > job.attempt and queued.state == "RUNNING" or not queued.active):
        return 0
    since_end = listing.tried - changed_at(job)
    return (
        changed_at(job) + _FIRST_PAUSE_SECONDS
        if since_end < 0
        else listing.tried + max(_FIRST_PAUSE_SECONDS, since_end)
    )


def is_superseded(job: Job, listing: Listing) -> bool:
    """Whether Slurm has given the id to another job."""
    queued = listing.jobs.get(job.id)
    if queued is None:
        return False
    # Within what clocks may differ by, another name tells.
    renamed = job.kind == "sbatch" and job.started_ns and queued.name != job.name
    is_older = (
        not job.slurms_start_seconds and changed_at(job) < queued.submitted_seconds - _CLOCK_SLACK_SECONDS
    )
    if not (predates(job, queued.submitted_seconds) or (renamed and is_older)):
        return False
    return queued.attempt <= job.attempt or job.kind == "srun"  # a requeue renews the time of submission


def current_entry(job: Job, listing: Listing) -> Queued | None:
    """Not that of an earlier attempt, nor of an earlier job with this id."""
    queued = listing.jobs.get(job.id)
    if queued and queued.attempt >= job.attempt and listing.asked >= job.submitted_ns / 1e9:
        return queued
    return None


def is_forgotten(job: Job, listing: Listing) -> bool:
    return job.id not in listing.jobs and listing.asked > changed_at(job) + _CLOCK_SLACK_SECONDS


def unrecorded(queued: Queued) -> Job:
    kind = "sbatch" if queued.is_batch else "salloc"
    job = Job(id=queued.id, name=queued.name, user=user_name(), kind=kind)
    return with_facts(_updated(job, queued), queued)


def as_member(job: Job, array: int, index: int, indexes: Collection[int]) -> Job:
    known = job.array
    if known and known.count >= len(indexes):
        return replace(job, array=replace(known, index=index))
    member = ArrayMember(
        job=array, index=index, count=len(indexes), lowest=min(indexes), highest=max(indexes)
    )
    return replace(job, array=member)


def with_facts(job: Job, queued: Queued) -> Job:
    """What the job's own record has seen stays, apart from what can be changed while it runs."""
    if queued.indexes and not (job.array and job.started_ns):
        job = as_member(job, queued.array, queued.indexes[0], queued.indexes)
    shares = job.shares
    with suppress(UsageError):
        if queued.nodes and (nodes := hostlist.expand(queued.nodes)) != job.nodes:
            shares = tuple(Share(node, 0, 0) for node in nodes)
    stdout = job.stdout or _output_path(job, queued, queued.stdout)
    return replace(
        job,
        shares=shares if job.kind != "srun" or not job.shares else job.shares,
        submitted_ns=job.submitted_ns or queued.submitted_seconds * 10**9,
        ended_ns=job.ended_ns or (0 if job.active else queued.ended_seconds * 10**9),
        time_limit_seconds=queued.time_limit_seconds or job.time_limit_seconds,
        suspended_seconds=queued.suspended_seconds,
        slurms_start_seconds=job.slurms_start_seconds or queued.started_seconds,
        partition=queued.partition or job.partition,
        account=queued.account or job.account,
        work_dir=job.work_dir or queued.work_dir,
        stdout=stdout,
        stderr=job.stderr or _output_path(job, queued, queued.stderr) or stdout,
    )


def _output_path(job: Job, queued: Queued, pattern: bytes) -> bytes:
    if not pattern or (job.array and not job.started_ns):
        return b""  # a member that has not started has no id of its own yet
    if job.array and pattern == os.path.join(queued.work_dir, b"slurm-%d.out" % job.id):
        pattern = b"slurm-%A_%a.out"  # squeue names the default of a single job
    route = FileRoute(pattern=pattern, base=queued.work_dir or b"/")
    return expand_path(route, JobFacts.of(job), BATCH, node=queued.batch_host)


def reconciled(job: Job, listing: Listing, now: float) -> Job | None:
    """None if the record says that it is active, and Slurm has forgotten it or cannot be asked."""
    queued = current_entry(job, listing)
    later = listing.asked > changed_at(job)
    if queued and queued.attempt > job.attempt:
        return _updated(job, queued)
    if job.active:
        if queued:
            return job if queued.state == "PENDING" != job.state else _updated(job, queued)
        return None if is_forgotten(job, listing) or listing.failed else job
    if queued and not queued.active and (_was_signalled(job) or _knows_better(queued, job)):
        return _updated(job, queued)
    if (
        job.kind == "sbatch"
        and is_undecided(job, now)
        and (queued or not later)
        and (listing.asked or not listing.failed)
    ):
        return replace(job, state="COMPLETING")
    return job


def _updated(job: Job, queued: Queued) -> Job:
    if queued.attempt > job.attempt:
        job = replace(job, attempt=queued.attempt, exit=Exit(), ended_ns=0)
    exit = job.exit if job.ended_ns or queued.active else queued.exit
    started_ns = job.started_ns or queued.started_seconds * 10**9
    return replace(job, state=queued.state, reason=queued.reason, exit=exit, started_ns=started_ns)
