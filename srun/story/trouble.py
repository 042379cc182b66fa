"""Reading what has ended an attempt, and how far it had got."""

import re
from contextlib import suppress

from msgspec.structs import replace
from xxhash import xxh32_hexdigest

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH
from stepwire.schemas.story import Reach, Trouble
from stepwire.schemas.text import clip
from stepwire.srun.diagnosis.diagnose import diagnose
from stepwire.srun.diagnosis.read.forms import form_of
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.foresight.marks import read_mark, step_of_work
from stepwire.srun.progress.journals import recent_progress
from stepwire.srun.reading.sendable import masker_of, sendable, withheld_notes
from stepwire.srun.reading.targets import Target

_CHARACTERS = 300
_SEARCHED_STEPS = 4
_LAST_LINES = 2000
_LINE_CHARACTERS = 500
_ABOUT_THE_JOB = re.compile(r"stepwire: |srun: |slurmstepd|.*\*\*\* (STEP|JOB) ")
_SENT = re.compile(r"signal \d+ \(SIG(TERM|INT|HUP|QUIT|USR[12]):")


def _epoch_in(lines: list[str]) -> int | None:
    marks = (read_mark(line) for line in lines if "epoch" in line.lower())
    return next((mark.epoch for mark in marks if mark and mark.epoch is not None), None)


def _count_in(lines: list[str]) -> tuple[int | None, int | None]:
    """For an attempt that printed too few steps to make a series, or that counts something else."""
    for line in lines:
        if (mark := read_mark(line)) and mark.count:
            return int(mark.count.done), int(mark.count.total)
        if not mark and isinstance(step := step_of_work(line), str):
            return int(step.split()[-1]), None
    return None, None


def reach_of(target: Target) -> Reach:
    """By the newest of the attempt's steps that counts anything. The script comes last."""
    catalog, keys = target.catalog, target.steps()
    launched = [key for key in keys if key.step != BATCH]
    with suppress(StepwireError, OSError):
        outcomes = (catalog.state(key).outcome for key in launched)
        reach = Reach(completed_steps=sum(each.state == "COMPLETED" for each in outcomes if each))
        for key in [*launched[::-1][:_SEARCHED_STEPS], *(key for key in keys if key.step == BATCH)]:
            position = recent_progress(catalog.reader(key)).position()
            last = catalog.last_lines(key).decode(errors="replace").splitlines()[::-1][:_LAST_LINES]
            lines = [line[:_LINE_CHARACTERS] for line in last if not _ABOUT_THE_JOB.match(line)]
            epoch = _epoch_in(lines)
            step, total = _count_in(lines) if position.step is None else (position.step, position.total)
            if step is not None or epoch is not None:
                return replace(reach, epoch=epoch, step=step, total=total)
        return reach
    return Reach()


def _likeness(verdict: Verdict) -> str:
    cause = verdict.cause
    for node in verdict.nodes:
        cause = form_of(cause, node)
    return xxh32_hexdigest(f"{verdict.kind} {form_of(cause)}".encode(errors="replace"))


def trouble_of(target: Target, *, stacks: bool = False) -> Trouble:
    """All of the output decides. The words are from that which may be sent on."""
    masker = masker_of(target)
    diagnosis = diagnose(sendable(target, masker), stacks=stacks, asked=False)[1]
    told = verdict = diagnosis.verdict
    if is_private := bool(withheld_notes(diagnosis.steps)):
        verdict = diagnose(target, stacks=stacks, asked=False)[1].verdict
    return Trouble(
        kind=verdict.kind,
        summary=clip(masker.text(told.summary), _CHARACTERS),
        fault=verdict.fault,
        nodes=tuple(verdict.nodes),
        advice=tuple(clip(masker.text(each), _CHARACTERS) for each in told.advice),
        likeness=_likeness(verdict),
        was_sent=verdict.fault == "unknown" and bool(verdict.kind == "ended" or _SENT.match(verdict.cause)),
        reach=reach_of(target),
        is_reach_private=is_private,
    )
