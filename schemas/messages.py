"""Everything that passes through the control socket."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from stepwire.schemas import limits
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job, JobFacts
from stepwire.schemas.privacy import Privacy
from stepwire.schemas.specs import (
    Count,
    JobSpec,
    LoggerSpec,
    Name,
    Natural,
    Owner,
    SignalNumber,
    StepSpec,
    Terminal,
)
from stepwire.schemas.status import DaemonStatus, NodeStatus, StepStatus, TaskProbe


class Message(Struct, tag=True, omit_defaults=True):
    pass


# General replies


class Done(Message):
    pass


class Waiting(Message):
    """Not yet. The answer follows unasked while the request is repeated."""

    reason: str = ""


class Refusal(Message):
    text: str
    not_found: bool = False


# Reading: open to viewers


class GetStatus(Message):
    pass


class FabricStatus(Message):
    daemons: list[DaemonStatus]
    nodes: list[NodeStatus]
    steps: list[StepStatus]
    journal_bytes: int
    dropped_messages: int
    endpoints: list[str]


class GetTime(Message):
    """Open to nodes too."""

    asked_ns: int


class HubTime(Message):
    asked_ns: int
    time_ns: int


class ListJobs(Message):
    """Jobs that are active or ended in the last minutes."""


class JobList(Message):
    jobs: list[Job]
    steps: list[StepStatus]


class ListFolder(Message):
    path: str


class FolderList(Message):
    names: list[str]


class ReadFile(Message):
    path: str
    offset: Annotated[int, Meta(ge=0, le=2**60)]
    size: Annotated[int, Meta(ge=0, le=limits.READ_BYTES)]


class FileData(Message):
    data: bytes


class Probe(Message):
    """Asks what the tasks are doing. Stacks need the owner's key."""

    step: StepKey
    token: int
    stacks: bool = False
    asked: bool = False
    """The user wants this very look. No other may start a helper step or pause a thread."""
    ras_task: int | None = None
    """Its node asks NCCL's RAS. That takes the place of the stacks, and needs `stacks` all the same."""


class ProbeReport(Message):
    tasks: list[TaskProbe]


class KeepEvidence(Message):
    """What a viewer has seen of a step that stands still, for when that has ended."""

    step: StepKey
    evidence: bytes
    seconds: Natural


# Jobs: owner only. A token makes a repeated request take effect once.


class Submit(Message):
    token: int
    spec: JobSpec
    owner: Owner | None = None


class Submitted(Message):
    job: int


class AwaitJob(Message):
    """With `finished`, waits for the end of the job, or of its whole array; else for its start."""

    job: int
    finished: bool = False
    whole_array: bool = False


class JobReport(Message):
    job: Job
    """Of a finished array, the task that ended worst."""
    environment: dict[bytes, bytes] = {}


class ReleaseJob(Message):
    job: int
    exit: Exit


class Cancel(Message):
    """scancel: without a signal, ends one job, or one step of it."""

    token: int
    job: int
    step: int | None = None
    signal: SignalNumber | None = None
    scope: Literal["steps", "batch", "full"] = "steps"


class Requeue(Message):
    token: int
    job: int
    attempt: int | None = None
    """The watchdog's: only while that attempt runs, and nobody else is ending it."""
    without: tuple[str, ...] = ()


class StartStep(Message):
    token: int
    job: int
    spec: StepSpec
    owner: Owner | None = None


class StartRun(Message, tag="JoinRun"):
    """Asks the controller for a step id for `tap`. All ranks that name the same run get the same one."""

    token: int
    run: Name
    name: Name
    size: Count
    rank: Natural
    privacy: Privacy = Privacy()


class JoinStep(Message):
    """From a node of a real Slurm's step, which only the nodes know the id and size of."""

    launch: int
    """The token of the srun that started the step."""
    step: StepKey
    source_count: Count
    task_count: Count
    source: Natural
    node: Name
    tasks: list[Natural]
    array: tuple[int, int] | None = None
    """The array's id, and this job's index in it."""


class StepStarted(Message):
    step: StepKey


class Shutdown(Message):
    pass


# Steps: owner only


class Hold(Message):
    """Pins the journal from `position` on for the step's owner (logger 0) or a logger. None lets go."""

    step: StepKey
    position: int | None
    logger: int = 0


class SrunReport(Message):
    """From beside the srun of a step whose tasks have no parent of ours: what Slurm has put out.

    It is repeated until answered. `tap` sends empty ones, for the answer.
    """

    launch: int
    joins: list[JoinStep] = []
    batch: bytes = b""
    task_offsets: dict[str, Natural] = {}
    """By node, what to add to the task numbers in Slurm's messages on a heterogeneous step."""
    mixed: bool = False
    """As in StepInfo."""
    last: bool = False


class HeldOutput(Message):
    """Bytes of a container on Spur, from a helper on its node or from srun. The journal takes each once."""

    launch: int
    joins: list[JoinStep] = []
    """Of the node's tasks. The output is filed under the first."""
    channel: Annotated[int, Meta(ge=0, le=1)] = 0
    offset: Natural = 0
    data: bytes = b""
    by_helper: bool = False
    inexact: bool = False
    """Spur may have replaced bytes that are no UTF-8, so the offset may not be the helper's."""
    last: bool = False
    """The real srun has ended."""


class StepNews(Message):
    """The answer to a SrunReport or a HeldOutput."""

    archiving: bool = True
    """The journal is still on its way to the state folder."""
    failing: bool = False
    """It cannot get there for now."""
    ended: bool = False
    probed: bool = False
    """Somebody has asked what its tasks are doing."""


class Order(Message):
    """Something for every node of a step to do. The hub numbers orders and repeats them until done."""

    action: Literal["signal", "terminate", "close_stdout", "close_stderr", "resize"]
    signal: SignalNumber = 0
    grace_seconds: float = 0
    """For terminate: the time from `signal` to SIGKILL."""
    terminal: Terminal | None = None
    leaders_only: bool = False
    number: int = 0


class Steer(Message):
    token: int
    step: StepKey
    order: Order


class Forward(Message):
    """Starts a logger for one step, or for a whole job."""

    token: int
    job: int
    step: int | None
    attempt: int
    spec: LoggerSpec


class LoggerStarted(Message):
    logger: int


class AwaitLogger(Message):
    """Waits until a logger has opened its files or, with `finished`, completed them."""

    logger: int
    finished: bool = False


class AwaitFiles(Message):
    """Waits until the step's own logger has written all that the journal holds at the first asking."""

    step: StepKey


class LoggerReport(Message):
    logger: int
    state: Literal["ready", "troubled", "done", "failed"]
    text: str = ""
    files: list[str] = []
    """Identities of the files it writes, which must never be forwarded."""


class InputChunk(Message, tag="Feed"):
    """Input for the tasks, from byte `offset` of this sender's. Without data, it asks for a receipt."""

    step: StepKey
    sender: int = field(name="feeder")
    offset: Natural
    data: memoryview = memoryview(b"")
    end: bool = False
    round: int = 0


# Nodes


class Attach(Message):
    """Tells the hub which connection a source listens on."""

    step: StepKey
    source: Natural
    pid: int = 0


class Ack(Message):
    """Batches up to `number` are in the journal."""

    number: int
    credit_bytes: int
    interval_seconds: float
    """The pace of small batches."""
    resend_round: int = -1
    newest_tag: int = 12
    """Of the frames that it reads. After an upgrade in place, a job's collector is older than its nodes."""


class Abandon(Message):
    """The hub has given this source up, or does not know its step."""


class InputReceipt(Message, tag="Fed"):
    """How much of a feeder's input a source has passed on to its tasks."""

    step: StepKey
    source: Natural
    sender: int = field(name="feeder")
    consumed: int
    closed: bool = False
    resend_round: int = -1


class ProbeAnswer(Message):
    step: StepKey
    source: Natural
    token: int
    tasks: list[TaskProbe]


class FileMark(Struct, frozen=True, array_like=True):
    """How far a forwarded file has been read, and a digest of the bytes just before that."""

    offset: int
    digest: int


class ClaimFiles(Message):
    """Asks to be the job's one reader of the `wanted` files, and hands back the `released` ones."""

    step: StepKey
    source: Natural
    wanted: list[str] = []
    released: dict[str, FileMark] = {}


class FileClaims(Message):
    granted: dict[str, FileMark | None] = {}
    """With the mark of the reader before, if there was one."""
    busy: list[str] = []
    never: list[str] = []
    released: list[str] = []


class Launch(Message):
    step: StepKey
    source: int
    node: str
    tasks: tuple[int, ...]
    spec: StepSpec
    facts: JobFacts
    script: bytes = b""
    output_paths: tuple[bytes, bytes] | None = None
    """Of a batch script: where its stdout and stderr end up."""


class AgentReport(Message):
    node: str
    hostname: str
    pid: int
    cpus: Annotated[int, Meta(ge=1, le=limits.CPUS_PER_NODE)]
    running: list[tuple[StepKey, int]] = []
    """Steps, with their stepd's process id."""
    ended: list[tuple[StepKey, str]] = []
    """Steps whose stepd is gone, and how it went. They are reported until the reply says to forget them."""


class AgentReply(Message):
    forget: list[StepKey] = []
    stop: bool = False


ToHub = (
    GetStatus | GetTime | ListJobs | ListFolder | ReadFile | Probe | KeepEvidence
    | Submit | AwaitJob | ReleaseJob | Cancel | Requeue | StartStep | StartRun | JoinStep | Shutdown
    | Hold | SrunReport | HeldOutput | Steer | Forward | AwaitLogger | AwaitFiles | LoggerReport | InputChunk
    | Attach | InputReceipt | ProbeAnswer | ClaimFiles | AgentReport
)  # fmt: skip
FromHub = (
    Done | Waiting | Refusal | FabricStatus | HubTime | JobList | FolderList | FileData | ProbeReport
    | Submitted | JobReport | StepStarted | StepNews | LoggerStarted
    | Ack | Abandon | Order | InputChunk | InputReceipt | Probe | FileClaims | Launch | AgentReply
)  # fmt: skip


class Request(Struct, array_like=True):
    """An id of 0 expects no reply."""

    id: int
    body: ToHub


class Reply(Struct, array_like=True):
    """An id of 0 was sent unasked."""

    id: int
    body: FromHub
