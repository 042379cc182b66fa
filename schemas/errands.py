"""What a hub hands to the short-lived process that runs a user's hook, judges a job, and ends a hung one."""

from typing import Literal

from msgspec import Struct

from stepwire.schemas.ids import StepKey
from stepwire.schemas.specs import MOST_REQUEUES, Action

HOOK_SECONDS = 30
ERRAND_SECONDS = 150
ERRAND_KIB = 48 * 1024
"""More than one for foresight takes of the job's memory."""

ALARM_KINDS = ("silent", "hang", "watchdog", "notify", "divergence")
"""Notices that the user has asked for, so the job's own output has them too."""

RESOURCES = ("time", "memory")
"""What a job may be foreseen to run out of."""

Event = Literal["check", "foresight", "ruling", "hang", "failure", "divergence", "limit", "end"]
Finding = Literal["quiet", "hung"]
"""Of a job without progress: something in it may be at work, or nothing is."""


class Check(Struct, frozen=True, kw_only=True):
    limit_seconds: float
    paused_seconds: float = 0
    """Time that does not count towards the limit, such as a suspension."""
    ends: dict[int, int] = {}
    """Where the journal of each running step ended."""
    told: Finding | None = None
    """What the user has already heard about this lack of progress."""
    postponed: bool = False
    after_failure: bool = False
    """A task has failed. If the rest only wait, the errand ends the steps that needed it."""


class Hook(Struct, frozen=True):
    command: bytes
    environment: dict[bytes, bytes]
    cwd: bytes


class Errand(Struct, frozen=True, kw_only=True):
    event: Event
    """For a divergence, the errand first looks whether there is one. No hook hears of the first three."""
    backend: str
    step: StepKey
    job_name: str
    """As commands take it: 12, or 7_3. To Slurm, one member's own id means the whole array."""
    hooks: list[Hook]
    action: Action = "report"
    max_requeues: int = MOST_REQUEUES
    tries: int = 1
    whole_job: bool = False
    """The action was asked of sbatch."""
    ended: bool = False
    end: int = 0
    """Where the journal ended when the errand was made."""
    check: Check | None = None
    """With a check or a hang."""
    running: list[int] = []
    """For foresight, the job's steps. After a failure, those that are ended if all only wait."""
    seconds_left: float | None = None
    told: list[str] = []
    """For foresight: the job's time if the hub knows that, and the resources already told of."""


class Remark(Struct, frozen=True):
    """An errand prints these as JSON lines. The hub makes notices of them, but for the results of a check."""

    kind: str
    """Of a notice; or `progress`, `postpone`, `left`, `requeued`, or a Finding."""
    text: str = ""
    seconds: float = 0
    """Since the last progress, until the next check, or until the time limit."""
    step: int | None = None
    evidence: bytes = b""
    """Of that step."""
    resource: str = ""
    """Of which it will run out."""
