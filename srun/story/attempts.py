"""The story as people and programs get it. Its texts may be sent on."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.store.rulings import rulings_on
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.hostlist import compress
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.story import Reach, Ruling, Trouble
from stepwire.schemas.text import printable
from stepwire.srun.reading.sendable import masker_of, sendable
from stepwire.srun.reading.targets import Target
from stepwire.srun.story.trouble import reach_of, trouble_of

_READING_SECONDS = 3.0
_MOST_ATTEMPTS = 1000


class Attempt(Struct, frozen=True, kw_only=True):
    job: str
    """As in 12, or 7_3."""
    attempt: int
    state: str
    """REQUEUED for all but the last."""
    ending: str = ""
    """The verdict's sentence. Empty if nothing went wrong, or if that was not read."""
    fault: str | None = None
    action: Literal["requeue", "cancel", "none"] | None = None
    """Of the watchdog, if it has ruled."""
    excluded: tuple[str, ...] = ()
    response: str = ""
    """What was done and why, in words."""
    reach: Reach = Reach()

    @property
    def how_far(self) -> str:
        reach, total = self.reach, f" of {self.reach.total}" if self.reach.total else ""
        words = [f"epoch {reach.epoch:g}"] if reach.epoch is not None else []
        return ", ".join(words + [f"step {reach.step}{total}"] * (reach.step is not None))

    @property
    def outcome(self) -> str:
        return self.response or self.state.lower()

    def line(self, *, with_job: bool = False) -> str:
        """What was done comes before the verdict, which a narrow screen may cut."""
        name = f"{self.job}, " * with_job + f"attempt {self.attempt}"
        reached = f" reached {self.how_far}" if self.how_far else ""
        return f"{name}{reached}: {self.outcome}" + (f"; {self.ending}" if self.ending else "")


def response_to(ruling: Ruling) -> str:
    if ruling.action == "none":
        return f"not requeued, as {ruling.reason}"
    if ruling.action == "cancel":
        return ("cancelled" if ruling.target == "job" else "a step was ended") + f", as {ruling.reason}"
    without = f" without {compress(ruling.excluded)}" if ruling.excluded else ""
    without += " (not confirmed)" if without and not ruling.done else ""
    return f"requeued{without}" + (f" ({ruling.reason})" if ruling.reason else "")


def _read(target: Target, state: str) -> Trouble:
    with suppress(StepwireError, OSError):
        if state not in ("PENDING", "RUNNING", "COMPLETED") and target.steps():
            return trouble_of(target)
        return Trouble(kind="healthy", reach=reach_of(sendable(target, masker_of(target))))
    return Trouble(kind="unknown")


def _breaking_off(target: Target) -> str:
    """Slurm keeps no word of a node's crash once the job runs again."""
    with suppress(StepwireError, OSError):
        state = target.catalog.state(StepKey(target.job.id, BATCH, target.attempt))
        if not state.outcome and state.sources:
            return f"its journal breaks off, as when its node {printable(state.sources[0].node)} goes down"
    return ""


def _attempt(target: Target, ruling: Ruling | None, deadline: float) -> Attempt:
    job, is_last = target.job, target.attempt >= target.job.attempt
    told = Attempt(job=job.display_id, attempt=target.attempt, state=job.state if is_last else "REQUEUED")
    if ruling:
        response = response_to(ruling)
        if ruling.action == "requeue" and is_last and not ruling.done:
            response = "to be requeued" if job.active else "its requeue did not come about"
        elif ruling.target == "step" and is_last:
            response = f"{job.state.lower()}; {response}"
        elif ruling.action != "requeue" and not is_last:
            response += "; then requeued by Slurm or by hand"
        told = replace(told, action=ruling.action, excluded=ruling.excluded, response=response)
    elif not is_last:
        told = replace(told, response="requeued by Slurm, by the script or by hand")
    trouble = ruling.trouble if ruling else Trouble(kind="unknown")
    if (not ruling or ruling.target == "step") and time.monotonic() < deadline:  # its script went on
        trouble = _read(target, told.state)
    told = told if trouble.is_reach_private else replace(told, reach=trouble.reach)
    if trouble.kind == "ended" and not (ruling or is_last) and trouble.fault == "unknown":
        return replace(told, ending=_breaking_off(target) or trouble.summary, fault=trouble.fault)
    if trouble.kind in ("healthy", "unknown"):
        return told
    return replace(told, ending=trouble.summary, fault=trouble.fault)


def story_of(
    target: Target, members: Sequence[Job] | None = None, deadline: float | None = None
) -> list[Attempt]:
    """Oldest first. A job that has run once has none, unless the watchdog has ruled on it.

    Attempts without a ruling are read from their journals, the newest first, until the monotonic `deadline`.
    """
    deadline = time.monotonic() + _READING_SECONDS if deadline is None else deadline
    story: list[Attempt] = []
    for job in target.jobs() if members is None else members:
        if job.kind == "file" or not (job.attempt or job.started_ns):
            continue
        rulings = {each.attempt: each for each in rulings_on(target.catalog.files, job.id)}
        own = replace(target, job=job, step=None, one_attempt=True, whole_array=False, all_attempts=False)
        numbers = range(job.attempt, -1, -1)[:_MOST_ATTEMPTS] if rulings or job.attempt else ()
        story += [_attempt(replace(own, attempt=n), rulings.get(n), deadline) for n in numbers][::-1]
    return story


def story_lines(story: Sequence[Attempt], most: int) -> list[str]:
    several = len({each.job for each in story}) > 1 or any("_" in each.job for each in story)
    shown = story if len(story) <= most else story[1 - most :]
    hidden = [f"{len(story) - len(shown)} more attempts: see --json"] * (len(shown) < len(story))
    return hidden + [each.line(with_job=several) for each in shown]
