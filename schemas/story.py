"""What was decided about an attempt of a job that failed or hung, and what that rests on."""

from typing import Literal

from msgspec import Struct

from stepwire.schemas.wire import FileFormat


class Reach(Struct, frozen=True, kw_only=True):
    """How far an attempt got. None is not known."""

    completed_steps: int = 0
    """Of its calls of srun."""
    epoch: float | None = None
    step: int | None = None
    total: int | None = None
    """These three are the program's own counts."""

    def is_beyond(self, other: "Reach") -> bool:
        """A run that resumes may also count from 0 again, towards a smaller total."""
        if self.completed_steps > other.completed_steps:
            return True
        if self.epoch is not None and other.epoch is not None and self.epoch != other.epoch:
            return self.epoch > other.epoch
        if self.step is None or other.step is None:
            return self.step is not None
        if self.total and other.total:
            return self.total - self.step < other.total - other.step
        return self.step > other.step


class Trouble(Struct, frozen=True, kw_only=True):
    """A verdict as it may be kept: its texts are masked, and quote no output that the script captured."""

    kind: str
    summary: str = ""
    fault: str = "unknown"
    nodes: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    likeness: str = ""
    """A digest of the cause without its numbers and nodes."""
    was_sent: bool = False
    """Somebody ended it on purpose, as with a signal."""
    reach: Reach = Reach()
    is_reach_private: bool = False
    """It may be from output that the script captured, so it is compared and never shown."""


class Ruling(Struct, frozen=True, kw_only=True):
    attempt: int
    trouble: Trouble
    action: Literal["requeue", "cancel", "none"]
    target: Literal["job", "step"] = "job"
    """Of a cancellation."""
    reason: str = ""
    excluded: tuple[str, ...] = ()
    """By this requeue, beside the nodes that were already."""
    done: bool = False
    """A requeue is stored before it is asked for, and again once its nodes are left out."""


class Standing(Struct, frozen=True, kw_only=True):
    """What the scheduler says of a job."""

    attempt: int
    is_running: bool
    """And nobody has begun to cancel, requeue, suspend or preempt it."""
    refusal: str = ""
    """Why it cannot be requeued."""
    nodes: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()


RULING_FORMAT: FileFormat[Ruling] = FileFormat("ruling", 1, Ruling)
