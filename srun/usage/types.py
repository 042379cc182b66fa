"""What `stepwire usage` gives: as JSON, to Python programs, and to the views."""

from typing import Literal

from msgspec import Struct


class UsageSample(Struct, frozen=True):
    seconds: float
    """Since the job's first step began."""
    memory_bytes: int
    """The highest since the sample before."""
    cores: float
    """In use, on average since the sample before."""


class RankUsage(Struct, frozen=True, kw_only=True):
    """With all of its child processes."""

    rank: int
    node: str
    step: str
    program: str = ""
    seconds: float
    memory_peak_bytes: int
    """Without file cache."""
    cpu_seconds: float
    cores_given: float | None = None
    read_bytes: int = 0
    written_bytes: int = 0
    """Through files and pipes, as Slurm counts them."""
    gpus: list[int] = []
    gpu_memory_peak_bytes: int = 0
    history: list[UsageSample] = []


class GpuSample(Struct, frozen=True):
    seconds: float
    memory_bytes: int
    busy: float
    watts: float


class GpuUsage(Struct, frozen=True, kw_only=True):
    index: int
    node: str
    step: str
    name: str
    memory_peak_bytes: int
    memory_bytes: int
    busy: float | None
    """The share of the time. A GPU in MIG mode does not tell."""
    watts: float
    most_watts: int
    faults: list[str]
    history: list[GpuSample]


class RoomUsage(Struct, frozen=True):
    path: str
    free_bytes: int
    total_bytes: int
    quota_left_bytes: int | None


class NodeUse(Struct, frozen=True, kw_only=True):
    node: str
    step: str
    memory_peak_bytes: int
    memory_limit_bytes: int | None
    """That of the job's cgroup, or else what was asked for."""
    out_of_memory_kills: int = 0
    cores_given: int | None = None
    gpus_given: int = 0
    rooms: list[RoomUsage] = []


class Usage(Struct, kw_only=True):
    """What a job has used, and the flags that would fit it. All its text is printable."""

    job: str
    state: str
    source: Literal["journal", "sacct"] = "journal"
    """From sacct, `ranks` has one entry for each step: its largest task, with the average CPU time."""
    seconds: float = 0
    time_limit_seconds: float | None = None
    ranks: list[RankUsage] = []
    nodes: list[NodeUse] = []
    gpus: list[GpuUsage] = []
    findings: list[str] = []
    notes: list[str] = []
    """What could not be measured."""
    advice: list[str] = []
    """Flags for sbatch."""
