"""What each --json prints. Where the product builds plain dicts, their shape is written down here.

test_reference.py holds each shape against real output. A key whose default is UNSET may be absent.
"""

from typing import Literal

from msgspec import UNSET, Struct, defstruct
from msgspec.structs import fields

from stepwire.schemas.status import DaemonStatus, NodeStatus, StepStatus
from stepwire.srun.backends.base import Check
from stepwire.srun.comparison.result import Comparison
from stepwire.srun.diagnosis.render.arrays import ArrayResult
from stepwire.srun.diagnosis.verdict import Party, Verdict
from stepwire.srun.foresight.forecast import Forecast
from stepwire.srun.story.attempts import Attempt
from stepwire.srun.usage.types import Usage


class Step(Struct):
    id: str
    """As JOB.STEP."""
    name: str
    state: str
    task_count: int


class Task(Struct):
    step: str
    task: int
    node: str
    """For a log file, the file."""
    pid: int | None
    """While it runs."""


class Group(Struct):
    """Tasks that behave alike."""

    tasks: list[Task]
    nodes: list[str]
    state: str
    """starting, running, completed, failed or lost."""
    exit_code: int | None
    signal: int | None
    """These two are null until the tasks end."""
    activity: str | None
    """computing, sleeping, disk, stopped, back-pressure or gone."""
    silent_seconds: float
    """The shortest silence in the group, up to now or to the exit."""
    odd: bool
    """It is the group to blame, or else a minority."""
    failed_first: bool
    """`example` is the first task that failed, leaving out tasks that were told to stop."""
    example: Task
    lines: list[str]
    """The example's last three."""
    stacks: list[list[str]]
    """Up to 100 frames of each of the example's processes, innermost first."""


class Rank(Struct):
    rank: int
    task: int
    node: str
    state: str
    exit_code: int | None
    signal: int | None
    stack: list[str]
    """Innermost first."""


class Diagnosis(Struct, kw_only=True):
    job: int
    array: ArrayResult | None
    """For a whole array."""
    state: str
    verdict: Verdict
    forecasts: list[Forecast]
    steps: list[Step]
    groups: list[Group]
    ranks: list[Rank]
    """Every rank of the verdict's step."""
    reasons: list[str]
    """Why the job or its steps ended, or wait."""
    notes: list[str]
    """What could not be seen, and the like."""


class Why(Diagnosis, kw_only=True):
    story: list[Attempt]
    """The attempts of a requeued job, oldest first."""


class Progress(Struct):
    """The last that the job printed. A number that is unknown or not finite is null."""

    step: int | None
    total: int | None
    rate: float | None
    """Steps in a second."""
    loss: float | None
    text: str


class MatchedLine(Struct):
    text: str
    step: str
    rank: int | None
    stream: str


class Event(Diagnosis, kw_only=True):
    """It holds no secrets, and no output that the script captured."""

    event: Literal["end", "failure", "hang", "divergence", "limit", "line", "timeout"]
    """The last two come from `wait` only."""
    id: str
    """As commands take it: 12, 7_3 or 12.0."""
    name: str
    progress: Progress | None
    hung: bool = UNSET
    """For a hang: false if the job is only quiet."""
    line: MatchedLine = UNSET
    """For `wait --grep`."""
    text: str
    """All that for a person, in under 2,000 bytes. Its first line can be a subject."""
    shortened: bool
    """Lists and texts were cut to keep the object under 16 KiB."""


class Job(Struct):
    """What is not known is null."""

    id: int
    name: str
    state: str
    reason: str | None
    cause: str | None
    fault: Party | None
    """These two are from the verdict on a job that has failed."""
    backend: str
    exit_code: int | None
    signal: int | None
    submitted: str | None
    started: str | None
    ended: str | None
    """These three are in UTC, as in 2030-01-31T06:42:24Z."""
    time_limit_seconds: float | None
    requeues: int
    steps_removed: bool
    """Some of its journals have been removed to make room."""
    nodes: list[str]
    work_dir: str | None
    stdout: str | None
    stderr: str | None
    array: dict[str, str] | None
    """For each state, the indexes that are in it."""
    story: list[Attempt]


class Record(Struct, kw_only=True):
    job: int | None
    step: str | None
    attempt: int | None
    """These three are null for a notice of the kind `link`, which is about the fabric."""
    cursor: str | None
    """For `--cursor`."""


class StreamRecord(Record, kw_only=True):
    node: str
    task: int | None
    """Null for a forwarded file, and where Slurm has mixed the tasks' lines."""
    stream: Literal["stdout", "stderr", "file"]
    file: str | None
    """A forwarded file's label."""
    offset: int
    """Where it begins in its stream, in bytes."""


class Line(StreamRecord, kw_only=True):
    type: Literal["line"]
    rank: int | None
    """The task, or under torchrun the worker. Null for torchrun itself and for forwarded files."""
    time: str | None
    """In UTC. A log file has none."""
    partial: bool
    """No newline followed. If the stream goes on, its next line is the rest."""
    text: str
    """Without its newline. Bytes that are not UTF-8 become U+FFFD."""
    base64: str = UNSET
    """The exact bytes, if some are not UTF-8."""


class Gap(StreamRecord, kw_only=True):
    type: Literal["gap"]
    size: int | None
    """Missing bytes. Null for a stream that was cut."""
    cause: Literal["retention", "outage", "damage", "cut"]
    text: str


class Exit(Record, kw_only=True):
    type: Literal["exit"]
    node: str
    task: int
    time: str | None
    code: int
    signal: int


class Notice(Record, kw_only=True):
    type: Literal["notice"]
    kind: str
    text: str


class End(Record, kw_only=True):
    """The last object of a step."""

    type: Literal["end"]
    time: str | None
    state: str
    reason: str
    code: int
    signal: int


class Sample(Struct):
    """It also has a key for each name, such as `loss`: a number, or the string `nan`, `inf` or `-inf`."""

    job: str
    job_step: str | None
    task: int | None
    rank: int | None
    timestamp: float | None
    """Seconds since 1970. A log file has none."""
    step: int | None
    total: int | None
    epoch: float = UNSET
    attempt: int = UNSET
    """After a requeue."""


class Doctor(Struct):
    ok: bool
    """No check has failed."""
    backend: str
    job: int | None
    """The one that it ran."""
    checks: list[Check]


RunningStep = defstruct(
    "RunningStep",
    [
        ("id", str),
        ("attempt", int),
        *((each.name, each.type) for each in fields(StepStatus) if each.name != "key"),
    ],
)


class Status(Struct):
    backend: str
    home: str
    """The state folder."""
    running: bool
    """Whether a fabric runs. Always true on Slurm."""
    daemons: list[DaemonStatus]
    nodes: list[NodeStatus]
    """Empty on Slurm."""
    steps: list[RunningStep]
    journal_bytes: int
    dropped_messages: int
    endpoints: list[str]


DESCRIBED_BY = {RunningStep: StepStatus}
"""For a shape that has no source of its own."""
OTHER_KEYS = {Sample: float | Literal["nan", "inf", "-inf"]}

OUTPUTS = {
    "why": ("One object", Why),
    "wait": ("One object, which is also what a `--notify` command gets on stdin", Event),
    "jobs": ("An object on each line, for each job or array", Job),
    "logs": ("An object on each line", Line | Gap | Exit | Notice | End),
    "metrics": ("One list", list[Sample]),
    "usage": ("One object", Usage),
    "diff": ("One object", Comparison),
    "doctor": ("One object", Doctor),
    "status": ("One object", Status),
}
