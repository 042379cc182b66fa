"""A job as it is stored and listed. It holds no secrets: viewers read it."""

from typing import Literal

from msgspec import Struct

from stepwire.schemas.frames import Exit
from stepwire.schemas.specs import Dependency, Shape

JobState = Literal[
    "PENDING", "RUNNING", "COMPLETING", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "UNKNOWN"
]
ACTIVE_STATES = frozenset({"PENDING", "RUNNING", "COMPLETING"})
UNKNOWN = "UNKNOWN"
"""The state of a job or a step whose end nothing has recorded. Its exit says nothing."""
DEFAULT_PARTITION = "main"
NO_LIMIT_SECONDS = 365 * 86400
"""Slurm expects a job without a time limit to end after so long."""


class Share(Struct, frozen=True, array_like=True):
    """A job's part of one node."""

    node: str
    cpus: int
    tasks: int


class ArrayMember(Struct, frozen=True, kw_only=True):
    job: int
    """The id of the array, which is the id of its first task."""
    index: int
    count: int
    lowest: int
    highest: int
    stride: int = 1
    throttle: int | None = None


class Job(Struct, kw_only=True, omit_defaults=True):
    id: int
    name: str
    user: str
    kind: str
    """sbatch, salloc, srun or tap; or file, for log files that are read as a job."""
    state: str = "PENDING"
    """One of ACTIVE_STATES, or COMPLETED, FAILED, CANCELLED, TIMEOUT, NODE_FAIL or UNKNOWN."""
    reason: str = ""
    attempt: int = 0
    exit: Exit = Exit()
    submitted_ns: int = 0
    started_ns: int = 0
    ended_ns: int = 0
    slurms_start_seconds: int = 0
    """By the clock of Slurm's controller. The three before are by those of various hosts."""
    time_limit_seconds: float | None = None
    suspended_seconds: float = 0
    """As Slurm has last listed it, while it ran."""
    shape: Shape = Shape()
    shares: tuple[Share, ...] = ()
    array: ArrayMember | None = None
    dependencies: tuple[Dependency, ...] = ()
    partition: str = DEFAULT_PARTITION
    account: str = ""
    requeue: bool = False
    work_dir: bytes = b""
    script_path: bytes = b""
    stdin: bytes = b""
    stdout: bytes = b""
    stderr: bytes = b""
    """The three paths of a batch job, with patterns expanded."""

    @property
    def active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def finite_limit_seconds(self) -> float | None:
        return self.time_limit_seconds if 0 < (self.time_limit_seconds or 0) < NO_LIMIT_SECONDS else None

    def used_seconds(self, now_ns: int) -> float:
        """Of its time limit. An allocation is older than its first step, with which our record starts."""
        started = self.started_ns / 1e9
        if self.kind == "salloc" and self.slurms_start_seconds:
            started = min(started, self.slurms_start_seconds)
        return max(0, now_ns / 1e9 - started - self.suspended_seconds)

    @property
    def known_exit(self) -> Exit | None:
        """None until it has run and ended, and where it has failed and Slurm has not said how."""
        untold = self.state == UNKNOWN or (self.state == "FAILED" and not self.exit.failed)
        return None if untold or self.active or not self.started_ns else self.exit

    @property
    def severity(self) -> tuple[bool, bool, tuple[int, int]]:
        """Orders the ended members of an array from the best to the worst."""
        return self.state != "COMPLETED", self.state != UNKNOWN, self.exit.severity

    @property
    def display_id(self) -> str:
        return f"{self.array.job}_{self.array.index}" if self.array else str(self.id)

    @property
    def nodes(self) -> list[str]:
        return [share.node for share in self.shares]


class JobFacts(Struct, frozen=True, kw_only=True):
    """What file name patterns need to know of a job."""

    id: int
    name: str
    user: str
    attempt: int = 0
    array_job: int | None = None
    array_index: int | None = None
    sluid: str = ""
    """SLURM_JOB_SLUID, where Slurm gives jobs such a unique name."""

    @classmethod
    def of(cls, job: Job) -> "JobFacts":
        return cls(
            id=job.id,
            name=job.name,
            user=job.user,
            attempt=job.attempt,
            array_job=job.array.job if job.array else None,
            array_index=job.array.index if job.array else None,
        )
