"""How a job stands, from what its collectors have recorded and what Slurm has listed."""

import os

from msgspec.structs import replace

from stepwire.daemons.slurm.reuse import predates
from stepwire.schemas.frames import Exit
from stepwire.schemas.jobs import Job
from stepwire.srun.backends.slurm.queue import Listing, Queued

_SIGNALLED = "ended by Slurm"
_CLOCK_SLACK_SECONDS = 2.0
_FIRST_PAUSE_SECONDS = 1.0
_UNDECIDED_SECONDS = 600.0


def changed_at(job: Job) -> float:
    return max(job.submitted_ns, job.started_ns, job.ended_ns) / 1e9


def _was_signalled(job: Job) -> bool:
    """Slurm's SIGTERM or SIGKILL can end a script without its collector noticing whose signal it was."""
    return job.reason == _SIGNALLED or (job.kind == "sbatch" and job.exit.shell_code in (137, 143))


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
    if queued is None or not predates(job, queued.submitted_seconds):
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
    return _updated(
        Job(id=queued.id, name=queued.name, user=os.environ.get("USER", ""), kind="salloc"), queued
    )


def standing(job: Job, listing: Listing, now: float) -> Job | None:
    """None if the record says that it is active, and Slurm has forgotten it or cannot be asked."""
    queued = current_entry(job, listing)
    later = listing.asked > changed_at(job)
    if queued and queued.attempt > job.attempt:
        return _updated(job, queued)
    if job.active:
        if queued:
            return job if queued.state == "PENDING" != job.state else _updated(job, queued)
        return None if is_forgotten(job, listing) or listing.failed else job
    if _was_signalled(job) and queued and not queued.active:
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
