"""What a command was asked to do."""

from typing import Literal

from msgspec import Struct

from stepwire.schemas.specs import MOST_REQUEUES, Action, Dependency, WarningSignal


class JobArray(Struct, frozen=True):
    indexes: tuple[int, ...] = ()
    throttle: int | None = None


class Dependencies(Struct, frozen=True):
    conditions: tuple[Dependency, ...] = ()
    any_of: bool = False


class Options(Struct, frozen=True, kw_only=True):
    command: Literal["srun", "sbatch", "salloc"]
    argv: tuple[bytes, ...] = ()
    """The words after the options. For sbatch, the script's path comes first."""
    help: bool = False
    version: bool = False
    backend: str | None = None
    notice: str = ""
    """One line on what is accepted but not enforced."""
    passthrough: tuple[bytes, ...] = ()
    """The flags to hand to a real Slurm."""
    given: dict[bytes, bytes] = {}
    """The value of each flag of the command line and the script, by its long name."""
    inherited: frozenset[str] = frozenset()
    """The fields below that were set by input variables."""
    exports: dict[str, str] = {}
    """Variables that repeat options for the job to read."""

    jobid: int | None = None
    """From --jobid, or else SLURM_JOB_ID."""
    nodes: tuple[int, int] | None = None
    ntasks: int | None = None
    ntasks_per_node: int | None = None
    cpus_per_task: int | None = None
    gpus_per_task: int = 0
    nodelist: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    relative: int | None = None
    distribution: Literal["block", "cyclic", "arbitrary"] = "block"
    exclusive: bool = False
    overcommit: bool = False
    overlap: bool = False
    multi_prog: bool = False

    output: bytes | None = None
    error: bytes | None = None
    input: bytes | None = None
    open_mode: str | None = None
    """append or truncate."""
    label: bool = False
    """Also set by --label-format."""
    label_format: str | None = None
    carry: bool = False
    unbuffered: bool = False
    pty: bool = False
    quiet: bool = False
    parsable: bool = False
    forward_files: tuple[bytes, ...] = ()
    forward_ray: bool = False
    warn_silent: float | None = None
    hang_after: float | None = None
    """0 turns an inherited limit off."""
    on_hang: Action = "report"
    on_failure: Action = "report"
    max_requeues: int = MOST_REQUEUES
    notify: bytes = b""

    job_name: str | None = None
    chdir: bytes | None = None
    export: bytes | None = None
    set_env: tuple[tuple[bytes, bytes], ...] = ()
    container: dict[str, str] = {}
    """The --container-* flags, as variables for the container command."""
    wrap: bytes | None = None
    ignore_pbs: bool = False
    partition: str = ""
    account: str = ""

    time: float | None = None
    signal: WarningSignal | None = None
    array: JobArray = JobArray()
    dependency: Dependencies = Dependencies()
    requeue: bool = True
    kill_on_bad_exit: bool = False
    wait: bool = False
    """sbatch's --wait."""
    wait_seconds: int = 0
    """srun's --wait."""
    detach: bool = False
    on_disconnect: Literal["detach", "cancel"] | None = None
