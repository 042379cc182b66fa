"""What a step's journal is made of: output and events, in one order."""

import signal

from msgspec import Struct

from stepwire.schemas.ids import StepKey


class Exit(Struct, frozen=True, array_like=True, gc=False):
    """How a process ended: with a code, or by a signal."""

    code: int = 0
    signal: int = 0

    @classmethod
    def from_returncode(cls, returncode: int) -> "Exit":
        return cls(signal=-returncode) if returncode < 0 else cls(code=returncode)

    @property
    def failed(self) -> bool:
        return bool(self.code or self.signal)

    @property
    def shell_code(self) -> int:
        return 128 + self.signal if self.signal else self.code

    @property
    def severity(self) -> tuple[int, int]:
        """Slurm's order: any signal outranks any code."""
        return self.signal, self.code

    def __str__(self) -> str:
        if not self.signal:
            return f"Exited with exit code {self.code}"
        return (0 < self.signal < signal.NSIG and signal.strsignal(self.signal)) or f"Signal {self.signal}"


class _Frame(Struct, array_like=True, gc=False):
    pass


class Output(_Frame, tag=0):
    """Raw bytes of a stream, from byte `offset` on, read on the node at `time_ns`."""

    stream: int
    offset: int
    time_ns: int
    data: memoryview
    rank: int | None = None
    """If the task is a launcher such as torchrun: the worker that wrote them, or LAUNCHER."""


class SourceJoined(_Frame, tag=1):
    """A publisher's first frame: its node and the tasks that it speaks for."""

    node: str
    tasks: list[int]
    time_ns: int


class FileNamed(_Frame, tag=2):
    """Opens the stream of a forwarded file, or changes its label."""

    stream: int
    path: bytes
    label: str


class StreamEnded(_Frame, tag=3):
    stream: int
    size: int


class TaskExited(_Frame, tag=4):
    """Follows all that the task wrote before it ended."""

    task: int
    exit: Exit
    time_ns: int


class WorkerChanged(_Frame, tag=12):
    """A worker that the task has launched has started or `ended`. Its exit is not always known."""

    task: int
    rank: int
    time_ns: int
    ended: bool = False
    exit: Exit | None = None


class Usage(_Frame, tag=13):
    """What the source's tasks have used so far: see schemas/usage.py. No viewer of output gets it."""

    time_ns: int
    data: bytes


NEWEST_TAG = 13


class SourceDone(_Frame, tag=5):
    """A publisher's last frame."""


class SourceLost(_Frame, tag=6):
    """Written by the collector: whatever this source had not yet delivered is missing."""

    source: int
    reason: str


HELPER_NOTICE = "helper "
"""With a step's number after it, the kind of a notice which says that this number went to our helper."""


class Notice(_Frame, tag=7):
    """A remark to all viewers. docs/internals/protocol.md lists the kinds."""

    kind: str
    text: str
    time_ns: int
    tasks: list[int] = []
    evidence: bytes = b""
    """The watchdog's: see schemas/evidence.py."""


Frame = (
    Output
    | SourceJoined
    | FileNamed
    | StreamEnded
    | TaskExited
    | WorkerChanged
    | Usage
    | SourceDone
    | SourceLost
    | Notice
)


class Batch(Struct, array_like=True, tag=100):
    """Frames sent together. Each source numbers its batches from 1."""

    step: StepKey
    source: int
    number: int
    frames: list[Frame]


class Poll(Struct, array_like=True, tag=101):
    """Travels behind the batches, so a collector that lacks batch `sent` knows that it is lost."""

    step: StepKey
    source: int
    round: int
    oldest: int
    sent: int
    last_order: int


class Heartbeat(Struct, array_like=True, tag=102):
    """Tells viewers where the journal ends, and whether the collector still writes to it."""

    end: int
    time_ns: int
    live: bool = True
    stalled: bool = False
    trouble: str = ""
    viewers: int = 0
