"""Asking sacct, where the site keeps accounts, for a forgotten job or for what one has used."""

import os
from contextlib import suppress

from msgspec.structs import replace

from stepwire.daemons.slurm.says import listings
from stepwire.daemons.slurm.says.accounts import SACCT_FIELDS, SSTAT_FIELDS, Account, accounts_in
from stepwire.daemons.slurm.says.listings import Queued
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.jobs import Job
from stepwire.srun.backends.slurm.job_state.queue import CommandFailed, run_real


def ask_accounting(job: int) -> list[Queued]:
    """The job, or all of its array."""
    flags = ["-XnP", "-u", str(os.getuid()), "-j", str(job)]
    jobs: dict[int, Queued] = {}
    with suppress(StepwireError):
        for fields in listings.SACCT_FIELDS:
            with suppress(CommandFailed):
                answer = run_real("sacct", *flags, f"--delimiter={listings.SEPARATOR}", "-o", fields)
                jobs = listings.jobs_in_accounts(answer)
                break
        if any(each.needs_sluid for each in jobs.values()):
            jobs = listings.with_sluids(jobs, run_real("sacct", *flags, "-o", listings.SACCT_SLUIDS))
    return list(jobs.values())


def ask_for_usage(job: Job) -> list[Account]:
    """sacct takes the id of an array's last member for the whole array, and sstat takes no other name."""
    accounts = running = ""
    with suppress(CommandFailed):
        accounts = run_real("sacct", "-nP", "--noconvert", "-j", job.display_id, "-o", SACCT_FIELDS)
    if job.state == "RUNNING":
        with suppress(CommandFailed):
            running = run_real("sstat", "-anP", "--noconvert", "-j", str(job.id), "-o", SSTAT_FIELDS)
    return accounts_in(accounts, running)


def with_end(seen: Queued, accounted: Queued) -> Queued:
    """What the controller had said of a job, with what only the accounts still know."""
    if not seen.active:
        return seen
    return replace(
        accounted, attempt=seen.attempt, batch_host=seen.batch_host, stdout=seen.stdout, stderr=seen.stderr
    )
