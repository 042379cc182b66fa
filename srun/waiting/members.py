"""How the jobs of a target stand: one job, or thousands of an array, of which a few are read in a round."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from stepwire.schemas.errors import NotFound
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.srun.reading.targets import ListsJobs, Target

_PER_ROUND = 8
_LEAVING_SECONDS = 10.0
_RECENT_SECONDS = 60.0
_GONE = "nothing is kept of it any more"


class _StillThere(Exception):
    pass


class Members:
    def __init__(self, target: Target) -> None:
        self.target = target = replace(target, attempt=target.job.attempt)
        self.jobs = {job.id: job for job in target.jobs()}
        """Those that have an id."""
        self._active = dict.fromkeys(job.id for job in self.jobs.values() if job.active)
        """In the order of their next turns."""
        self._listed = self._listing()
        self._was_active = target.job.active or bool(self._active)

    @property
    def seem_ended(self) -> bool:
        return not (self._active or (not self.jobs and self.target.job.active))

    def round(self) -> Iterator[Job]:
        """Reads those that are new, those of which Slurm lists a change, and the next few that run."""
        target = self.target
        if not self.jobs:  # a member of an array, which gets its id when it starts
            with suppress(NotFound):
                self.target = target = replace(target, job=target.current())
        for new in target.jobs(known=self.jobs):
            self._note(new)
        before, self._listed = self._listed, self._listing()
        for job in [each for each in self.jobs if self._listed.get(each) != before.get(each)]:
            if self._listed.get(job, False) != self.jobs[job].active:
                self.read(job)
        running = (job for job in map(self.read, list(self._active)) if job.active)
        yield from islice(running, _PER_ROUND)

    def read(self, job: int) -> Job:
        try:
            return self._note(self.target.catalog.job(job))
        except NotFound:
            known = self.jobs[job]
            return self._note(replace(known, state=UNKNOWN, reason=_GONE) if known.active else known)

    def _listing(self) -> dict[int, bool]:
        catalog = self.target.catalog
        return catalog.listed_activity() if self.target.whole_array and isinstance(catalog, ListsJobs) else {}

    def _note(self, job: Job) -> Job:
        self.jobs[job.id] = job
        self._active.pop(job.id, None)
        if job.active:
            self._active[job.id], self._was_active = None, True
        if job.id == self.target.job.id:
            self.target = replace(self.target, job=job, attempt=job.attempt)
        return job

    def confirmed_ends(self) -> list[Job] | None:
        """All members once their files are complete, or None if an attempt has ended and not the job."""
        target, job = self.target, self.target.job
        ended_ns = max((each.ended_ns for each in self.jobs.values()), default=0)
        if self.jobs and (self._was_active or time.time() - ended_ns / 1e9 < _RECENT_SECONDS):
            self._await_launcher(job.array.job if job.array and target.whole_array else job.id)
        if target.whole_array:
            members = target.members()
            for each in members:
                if each.active or each.started_ns:
                    self._note(each)
        else:
            members = [self.read(job.id) if self.jobs else job]
        return None if any(each.active for each in members) else members or [*self.jobs.values()]

    def _await_launcher(self, job: int) -> None:
        target, deadline = self.target, time.monotonic() + _LEAVING_SECONDS
        array = target.job.array

        def check(reason: str) -> None:
            if time.monotonic() > deadline:
                raise _StillThere

        with suppress(NotFound):
            # To the launcher, the id of one member may mean the whole array.
            if target.whole_array or not (array and array.job == job):
                with suppress(_StillThere):
                    target.backend.wait(job, check)
            if not target.backend.confirms_end(job):
                target.catalog.job_as_of_now(job)
