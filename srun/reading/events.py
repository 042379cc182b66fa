"""What `logs` yields. Each event carries the cursor from which to read on after it."""

from msgspec import Struct

from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.schemas.steps import Outcome


class OfStream(Struct, frozen=True, gc=False):
    """An event at one place in one stream."""

    step: StepKey
    node: str
    task: int | None
    """None for a forwarded file."""
    stream: str
    """stdout, stderr or file."""
    file: str | None
    """The label of a forwarded file."""
    offset: int
    """Where in the stream it begins, in bytes."""


class Frame(OfStream, frozen=True, gc=False):
    """Bytes as the node read them from the task, with no regard for lines."""

    time_ns: int
    data: bytes
    cursor: str
    rank: int | None = None
    """The task, or under torchrun the worker's global rank. None for torchrun itself and for files."""


class Line(OfStream, frozen=True, gc=False):
    """A line. Joining the `data` of a stream's lines gives its exact bytes."""

    time_ns: int
    """When the node read its first byte."""
    data: bytes
    """With its newline, if it has one."""
    cursor: str
    rank: int | None = None
    """As of a Frame. A line ends as `partial` where another worker of its task begins to write."""

    @property
    def text(self) -> str:
        """Without the newline, and with U+FFFD for bytes that are not UTF-8."""
        return self.data.removesuffix(b"\n").decode(errors="replace")

    @property
    def partial(self) -> bool:
        """It has no newline. If the stream goes on, its next Line is the rest."""
        return not self.data.endswith(b"\n")


class Gap(OfStream, frozen=True, gc=False):
    """Bytes that this reader will never get."""

    size: int | None
    """None if the stream was cut, so that nobody knows how much more there was."""
    cause: str
    """retention, outage, damage or cut."""
    text: str
    cursor: str


class Notice(Struct, frozen=True):
    """News of a step, or with no `step` of the link to the fabric, or of steps that are missing."""

    step: StepKey | None
    kind: str
    text: str
    cursor: str


class TaskExit(Struct, frozen=True):
    step: StepKey
    node: str
    task: int
    exit: Exit
    time_ns: int
    cursor: str


class StepEnd(Struct, frozen=True):
    """The last event of a step."""

    step: StepKey
    outcome: Outcome
    cursor: str


Event = Line | Frame | Gap | Notice | TaskExit | StepEnd
