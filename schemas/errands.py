"""What a hub hands to the short-lived process that runs a user's hook, and ends a hung step."""

from typing import Literal

from msgspec import Struct

from stepwire.schemas.ids import StepKey

HOOK_SECONDS = 30
ERRAND_SECONDS = 150

ALARM_KINDS = ("silent", "hang", "watchdog", "notify", "divergence")
"""Notices that the user has asked for, so the job's own output has them too."""

Event = Literal["hang", "failure", "divergence", "end"]


class Hook(Struct, frozen=True):
    command: bytes
    environment: dict[bytes, bytes]
    cwd: bytes


class Errand(Struct, frozen=True, kw_only=True):
    event: Event
    """For a divergence, the errand first looks whether there is one."""
    backend: str
    step: StepKey
    job_name: str
    """As commands take it: 12, or 7_3. To Slurm, one member's own id means the whole array."""
    hooks: list[Hook]
    action: Literal["report", "cancel", "requeue"] = "report"
    whole_job: bool = False
    """The action was asked of sbatch."""
    ended: bool = False
    start: int = 0
    """Up to here, the journal has been searched for a divergence."""
    end: int = 0
    """Where the journal ended when the errand was made."""


class Remark(Struct, frozen=True):
    """An errand prints these as JSON lines, and the hub makes notices of them."""

    kind: str
    text: str
