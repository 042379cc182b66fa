"""What the daemons keep on disk besides journals, each with its format version."""

from msgspec import Struct

from stepwire.schemas import limits
from stepwire.schemas.contact import Contact
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job, JobFacts
from stepwire.schemas.messages import Order
from stepwire.schemas.privacy import Privacy
from stepwire.schemas.specs import JobSpec, LoggerSpec, Owner, StepSpec
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.schemas.wire import FileFormat

OVER = "OVER"
"""The state of a local job's EarlyEnd once its own work has ended. Its exit code then decides."""
ENDED_BY_SLURM = "ended by Slurm"
"""A reason. Only Slurm knows what has become of such a job."""


class Settings(Struct, frozen=True, kw_only=True):
    """What every hub can be told through STEPWIRE_* variables."""

    step_quota_bytes: int = limits.STEP_QUOTA_BYTES
    total_quota_bytes: int = limits.TOTAL_QUOTA_BYTES
    kept_steps: int = limits.KEPT_STEPS
    disk_share_percent: int = limits.DISK_SHARE_PERCENT
    """Of the room on the state folder's disk. With 100, journals never give way."""
    node_silence_seconds: float = limits.NODE_SILENCE_SECONDS
    """After which a node gets no new jobs, and a rank of `tap` is given up."""
    node_patience_seconds: float = limits.NODE_PATIENCE_SECONDS
    """After which a node's tasks are given up, where an agent could prove sooner that they are gone."""
    idle_exit_seconds: float = limits.IDLE_EXIT_SECONDS
    listen: str = ""
    """An address or interface for TCP."""
    ports: tuple[int, int] | None = None


class FabricConfig(Struct, frozen=True, kw_only=True):
    host: str
    local_nodes: int = 4
    cpus: int = 8
    remote_nodes: tuple[str, ...] = ()
    settings: Settings = Settings()


class EarlyEnd(Struct, frozen=True):
    """Why a step or job is being ended early."""

    state: str
    reason: str = ""
    notice: str = ""
    """Recorded after the last byte of output."""


class StoredJob(Struct, kw_only=True, omit_defaults=True):
    job: Job
    token: int = 0
    owner: Owner | None = None
    next_step: int = 0
    started_clock: float = 0
    """On the monotonic clock, which time limits use."""
    warned: bool = False
    verdict: EarlyEnd | None = None
    file_error: str = ""


class StoredStep(Struct, kw_only=True, omit_defaults=True):
    """Exists only while the step is active, because its spec is a secret."""

    info: StepInfo
    placements: list[Placement]
    spec: StepSpec
    facts: JobFacts
    script: bytes = b""
    output_paths: tuple[bytes, bytes] | None = None
    token: int = 0
    owner: Owner | None = None
    run: str = ""
    """Set where another launcher starts the tasks."""
    started_clock: float = 0
    logger: int = 0
    launched: bool = False
    detached: bool = False
    orders: list[Order] = []
    verdict: EarlyEnd | None = None
    file_error: str = ""


class LoggerTask(Struct, frozen=True, kw_only=True):
    id: int
    facts: JobFacts
    step: StepKey | None
    """None follows every step of the job."""
    spec: LoggerSpec
    contact: Contact | None
    """The hub that it reports to."""


CONFIG_FORMAT: FileFormat[FabricConfig] = FileFormat("config", 1, FabricConfig)
JOB_FORMAT: FileFormat[StoredJob] = FileFormat("job", 1, StoredJob)
FINGERPRINTS_FORMAT: FileFormat[list[Privacy]] = FileFormat("fingerprints", 1, list[Privacy])
SPEC_FORMAT: FileFormat[JobSpec] = FileFormat("spec", 1, JobSpec)
STEP_FORMAT: FileFormat[StoredStep] = FileFormat("step", 1, StoredStep)
LOGGER_FORMAT: FileFormat[LoggerTask] = FileFormat("logger", 1, LoggerTask)
