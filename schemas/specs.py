"""What users ask for. Commands and environments in here are secrets: viewers never get them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stepwire.schemas import limits
from stepwire.schemas.privacy import Privacy

Count = Annotated[int, Meta(ge=1, le=limits.TASKS)]
Natural = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0)]
SignalNumber = Annotated[int, Meta(ge=0, le=64)]
Name = Annotated[str, Meta(max_length=limits.NAME_CHARACTERS)]


class Spec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class Shape(Spec, frozen=True, kw_only=True):
    """Nodes and tasks. None leaves the choice to the scheduler."""

    min_nodes: Count | None = None
    max_nodes: Count | None = None
    ntasks: Count | None = None
    ntasks_per_node: Count | None = None
    cpus_per_task: Count | None = None
    nodelist: tuple[str, ...] = ()
    """Expanded; with the arbitrary distribution, one entry per task."""
    exclude: tuple[str, ...] = ()
    relative: Natural | None = None
    distribution: Literal["block", "cyclic", "arbitrary"] = "block"
    exclusive: bool = False
    overcommit: bool = False


class Process(Spec, frozen=True, kw_only=True):
    """How tasks are started."""

    argv: tuple[bytes, ...] = ()
    task_argv: dict[int, tuple[bytes, ...]] = {}
    """Commands of single tasks, from --multi-prog."""
    environment: dict[bytes, bytes] = {}
    cwd: bytes = b"/"
    umask: int = 0o022
    rlimits: dict[int, int] = {}
    """Soft limits, by resource number."""
    gpus_per_task: Natural = 0


class FileRoute(Spec, frozen=True, kw_only=True):
    """A file name pattern. A relative one starts from `base`, which is never expanded."""

    pattern: bytes
    base: bytes = b"/"
    literal: bool = False
    """The pattern is a finished path."""
    append: bool = False


NO_TASK = -1
"""As a logger's `only_task`, it leaves the forwarded files."""


class LoggerSpec(Spec, frozen=True, kw_only=True):
    """Where a logger writes. A stream without a route is left out."""

    stdout: FileRoute | None = None
    stderr: FileRoute | None = None
    label_format: str = ""
    only_task: int | None = None
    remarks: bool = True
    """Whether gaps and the reason for an early end are written into the files."""
    umask: int = 0o022
    script_writes: bool = False
    """Regular files are truncated by the batch script's node, and written by the script itself."""


class Forwarding(Spec, frozen=True, kw_only=True):
    """Node-local files to publish."""

    globs: tuple[bytes, ...] = ()
    """Absolute."""
    ray: bool = False
    never: tuple[tuple[int, int], ...] = ()
    """Inode and device of files that the step's own output goes to."""

    def __bool__(self) -> bool:
        return bool(self.globs or self.ray)


class Input(Spec, frozen=True, kw_only=True):
    """`fed` tasks read what srun or sattach send; `file` has each task open `file` on its node."""

    mode: Literal["none", "fed", "file"] = "none"
    only_task: int | None = None
    file: FileRoute | None = None


class Terminal(Spec, frozen=True, kw_only=True):
    rows: Annotated[int, Meta(ge=0, le=65535)] = 24
    columns: Annotated[int, Meta(ge=0, le=65535)] = 80


class WarningSignal(Spec, frozen=True, kw_only=True):
    """--signal: sent this long before the time limit."""

    signal: SignalNumber
    seconds: Seconds = 60
    batch_only: bool = False


class Owner(Spec, frozen=True, kw_only=True):
    """The process that waits for a step or holds an allocation."""

    machine: str
    """Equal only for processes that can see each other's ids."""
    pid: int
    started: int


Action = Literal["report", "cancel", "requeue"]
MOST_REQUEUES = 3


class Guard(Spec, frozen=True, kw_only=True):
    """What the user has asked of the watchdog."""

    hang_seconds: Seconds | None = None
    on_hang: Action = "report"
    on_failure: Action = "report"
    max_requeues: Natural = MOST_REQUEUES
    notify: bytes = b""
    program: int = 0
    """With `on_failure`, a digest of the command without its numbers. Steps that share it are like ranks."""

    def context(self, environment: dict[bytes, bytes], cwd: bytes) -> Process:
        """What the watchdog's errands need of a step that another launcher starts."""
        sends_errands = self.notify or {self.on_hang, self.on_failure} != {"report"}
        return Process(environment=environment, cwd=cwd) if sends_errands else Process()


class StepSpec(Spec, frozen=True, kw_only=True):
    name: Name
    process: Process
    shape: Shape = Shape()
    overlap: bool = False
    input: Input = Input()
    logger: LoggerSpec | None = None
    forwarding: Forwarding = Forwarding()
    unbuffered: bool = False
    merge_stderr: bool = False
    pty: Terminal | None = None
    kill_on_bad_exit: bool = False
    wait_seconds: Seconds | None = None
    time_limit_seconds: Seconds | None = None
    warn_silent_seconds: Seconds | None = None
    guard: Guard = Guard()
    on_disconnect: Literal["detach", "cancel"] = "detach"
    pinned: bool = True
    """Whether the owner reads the output, so that retention must wait for it."""
    privacy: Privacy = Privacy()
    options: dict[bytes, bytes] = {}
    """As they were given, for the run's record."""


class Dependency(Spec, frozen=True, kw_only=True):
    kind: Literal["after", "afterany", "afterok", "afternotok", "aftercorr", "singleton"]
    job: int = 0
    """An array's id stands for all of its tasks, unless `array_task` is set."""
    array_task: int | None = None
    delay_seconds: Seconds = 0


class BatchSpec(Spec, frozen=True, kw_only=True):
    script: Annotated[bytes, Meta(max_length=limits.SCRIPT_BYTES)]
    script_path: bytes = b""
    process: Process
    """Its argv holds the script's arguments only."""
    stdin: FileRoute | None = None
    stdout: FileRoute
    stderr: FileRoute | None = None
    """None joins stderr to stdout."""
    truncate_on_requeue: bool = False
    forwarding: Forwarding = Forwarding()
    array: Annotated[tuple[int, ...], Meta(max_length=limits.ARRAY_TASKS)] = ()
    array_throttle: Count | None = None
    requeue: bool = True
    warn_silent_seconds: Seconds | None = None
    guard: Guard = Guard()
    options: dict[bytes, bytes] = {}


class JobSpec(Spec, frozen=True, kw_only=True):
    name: Name
    kind: Literal["sbatch", "salloc", "srun", "tap"]
    shape: Shape = Shape()
    submit_dir: bytes = b"/"
    work_dir: bytes = b"/"
    time_limit_seconds: Seconds | None = None
    warning: WarningSignal | None = None
    dependencies: tuple[Dependency, ...] = ()
    any_dependency: bool = False
    partition: Name = ""
    account: Name = ""
    exports: dict[str, str] = {}
    """Variables that repeat options which are not enforced, such as SLURM_GPUS_PER_NODE."""
    batch: BatchSpec | None = None
