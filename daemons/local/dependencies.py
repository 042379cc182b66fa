"""Whether a pending job's dependencies let it start."""

from typing import Literal

from stepwire.daemons.local.table import JobTable
from stepwire.schemas.errors import NotFound, StepwireError
from stepwire.schemas.jobs import Job
from stepwire.schemas.specs import Dependency

Verdict = Literal["met", "wait", "never"]


def jobs_meant(dependency: Dependency, table: JobTable) -> list[Job]:
    first = table.find(dependency.job).job
    if not first.array or first.array.job != first.id:
        return [first]
    members = [table.find(job).job for job in range(first.id, first.id + first.array.count)]
    found = [job for job in members if job.array and dependency.array_task in (None, job.array.index)]
    if not found:
        raise NotFound(f"array {first.id} has no task {dependency.array_task}")
    return found


class DependencyCheck:
    """Good for one pass over the queue: the tasks of an array share their verdicts."""

    def __init__(self, table: JobTable, now_ns: int) -> None:
        self._table = table
        self._now_ns = now_ns
        self._meant: dict[Dependency, list[Job]] = {}
        self._verdicts: dict[Dependency, Verdict] = {}
        self._first_by_name: dict[str, int] = {}

    def judge(self, job: Job, any_of: bool) -> Verdict:
        verdicts = {self._judge_one(job, dependency) for dependency in job.dependencies}
        order: tuple[Verdict, ...] = ("met", "wait", "never") if any_of else ("never", "wait", "met")
        return next((verdict for verdict in order if verdict in verdicts), "met")

    def _judge_one(self, job: Job, dependency: Dependency) -> Verdict:
        if dependency.kind == "singleton":
            if not self._first_by_name:
                active = sorted(
                    self._table.active.values(), key=lambda each: (each.job.state == "PENDING", each.job.id)
                )
                self._first_by_name = {each.job.name: each.job.id for each in reversed(active)}
            return "met" if self._first_by_name[job.name] == job.id else "wait"
        if dependency not in self._meant:
            try:
                self._meant[dependency] = jobs_meant(dependency, self._table)
            except StepwireError:
                self._meant[dependency] = []  # retention has removed them
            self._verdicts[dependency] = self._verdict(dependency, self._meant[dependency])
        if dependency.kind == "aftercorr" and job.array:
            index = job.array.index
            twins = [other for other in self._meant[dependency] if other.array and other.array.index == index]
            return self._verdict(dependency, twins or self._meant[dependency])
        return self._verdicts[dependency]

    def _verdict(self, dependency: Dependency, jobs: list[Job]) -> Verdict:
        if dependency.kind == "after":
            latest = self._now_ns - dependency.delay_seconds * 1e9
            return "met" if all(0 < (job.started_ns or job.ended_ns) <= latest for job in jobs) else "wait"
        failed = any(not job.active and job.state != "COMPLETED" for job in jobs)
        if failed and dependency.kind in ("afterok", "aftercorr"):
            return "never"
        if any(job.active for job in jobs):
            return "wait"
        return "never" if dependency.kind == "afternotok" and not failed else "met"
