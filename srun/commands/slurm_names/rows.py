"""A job as squeue, sacct and scontrol describe it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stepwire.schemas.hostlist import compress
from stepwire.schemas.jobs import Job
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.specs import Dependency
from stepwire.schemas.text import printable

NULL = "(null)"


def seconds_between(started_ns: int, ended_ns: int) -> int:
    return max(0, ended_ns - started_ns) // 10**9 if started_ns else 0


@dataclass(frozen=True)
class JobRow:
    job: Job
    now_ns: int
    folded: Sequence[int] = ()
    """The indexes of the pending array tasks that this row stands for."""
    exact_paths: bool = False

    @property
    def id(self) -> str:
        return (
            f"{self.job.array.job}_[{self.indexes}]"
            if self.job.array and self.folded
            else self.job.display_id
        )

    @property
    def indexes(self) -> str:
        array = self.job.array
        if array is None or not self.folded:
            return str(array.index) if array else "N/A"
        return _format_indexes(self.folded) + (f"%{array.throttle}" if array.throttle else "")

    @property
    def started_ns(self) -> int:
        return 0 if self.job.state == "PENDING" else self.job.started_ns

    @property
    def ended_ns(self) -> int:
        return 0 if self.job.active else self.job.ended_ns

    @property
    def expected_end_ns(self) -> int:
        limit = self.job.time_limit_seconds
        if self.job.active and self.started_ns and limit:
            return self.started_ns + int(limit) * 10**9
        return self.ended_ns

    @property
    def elapsed(self) -> int:
        return seconds_between(self.started_ns, self.ended_ns or self.now_ns)

    @property
    def time_left(self) -> float | None:
        limit = self.job.time_limit_seconds
        return None if limit is None else limit - self.elapsed

    @property
    def nodelist(self) -> str:
        return "" if self.job.state == "PENDING" else printable(compress(self.job.nodes))

    @property
    def node_count(self) -> int:
        shape = self.job.shape
        return len(self.job.shares) or max(shape.min_nodes or 1, len(set(shape.nodelist)))

    @property
    def task_count(self) -> int:
        shape = self.job.shape
        asked = shape.ntasks or self.node_count * (shape.ntasks_per_node or 1)
        return sum(share.tasks for share in self.job.shares) or asked

    @property
    def cpus(self) -> int:
        return sum(share.cpus for share in self.job.shares) or self.task_count * (
            self.job.shape.cpus_per_task or 1
        )

    @property
    def reason(self) -> str:
        return printable(self.job.reason) or "None"

    @property
    def dependency(self) -> str:
        return ",".join(map(_format_dependency, self.job.dependencies)) or NULL

    def path(self, path: bytes) -> str:
        """Byte for byte for programs, and harmless for terminals."""
        return path.decode(errors="surrogateescape") if self.exact_paths else printable(path)


def _format_indexes(indexes: Sequence[int]) -> str:
    stride = indexes[1] - indexes[0] if len(indexes) > 2 else 0
    if stride > 1 and list(indexes) == list(range(indexes[0], indexes[-1] + 1, stride)):
        return f"{indexes[0]}-{indexes[-1]}:{stride}"
    return format_ranks(indexes)


def _format_dependency(dependency: Dependency) -> str:
    if dependency.kind == "singleton":
        return "singleton"
    task = "" if dependency.array_task is None else f"_{dependency.array_task}"
    delay = f"+{int(dependency.delay_seconds) // 60}" if dependency.delay_seconds else ""
    return f"{dependency.kind}:{dependency.job}{task}{delay}"


def job_rows(jobs: Iterable[Job], now_ns: int, *, fold: bool, exact_paths: bool = False) -> list[JobRow]:
    """In the order of their ids. With `fold`, the pending tasks of an array share one row."""
    rows = []
    pending: dict[int, list[int]] = {}
    for job in sorted(jobs, key=lambda job: job.id):
        if not (fold and job.array and job.state == "PENDING" and not job.attempt):
            rows.append(JobRow(job, now_ns, (), exact_paths))
        elif job.array.job in pending:
            pending[job.array.job].append(job.array.index)
        else:
            pending[job.array.job] = [job.array.index]
            rows.append(JobRow(job, now_ns, pending[job.array.job], exact_paths))
    return rows
