"""The step, among those of a job or an array, whose decision explains the whole."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas.ids import BATCH
from stepwire.srun.diagnosis.causes import left_behind
from stepwire.srun.diagnosis.causes.finding import Finding
from stepwire.srun.diagnosis.decide import Decision
from stepwire.srun.diagnosis.read.forms import form_of
from stepwire.srun.diagnosis.read.timeline import SECOND_NS

_URGENCY = ("error", "killed", "hang", "diverged", "straggler", "ended", "unknown", "healthy")
_CONSEQUENCE_NS = 60 * SECOND_NS


class Choice(Struct):
    finding: Finding
    decisive: list[Decision]
    """One step; in an array, one of each job that has the same trouble; or all with a rank left behind."""
    by_job: dict[int, Decision]
    running: list[Decision]
    """Without the script."""
    is_general: bool = False
    """None of several running steps stands out."""


def _urgency(step: Decision) -> int:
    return _URGENCY.index(step.finding.kind)


def _is_script(step: Decision) -> bool:
    return step.state.info.key.step == BATCH


def _remarks(step: Decision) -> list[str]:
    return [remark for remark in (step.finding.remark, *step.remarks) if remark]


def _failed_by_itself(later: Decision, earlier: Decision) -> bool:
    """What an earlier failure brings about is no node's fault, and mostly comes soon."""
    first, second = earlier.state.outcome, later.state.outcome
    if not (
        first and second and second.state != "COMPLETED" and later.state.info.started_ns > first.ended_ns
    ):
        return False
    lasted_ns = max(_CONSEQUENCE_NS, first.ended_ns - earlier.state.info.started_ns)
    return later.finding.fault == "node" or second.ended_ns - later.state.info.started_ns > lasted_ns


def _of_job(own: Sequence[Decision]) -> Decision:
    """A failure that a later step has made up for does not explain the job."""
    job, steps = own[0].facts.case.job, [each for each in own if not _is_script(each)]

    def superseded(step: Decision) -> bool:
        return step.state.outcome is not None and any(
            later.info.started_ns > step.state.outcome.ended_ns
            and later.info.task_count >= step.state.info.task_count
            and (not later.outcome or later.info.name == step.state.info.name or job.state == "COMPLETED")
            for later in (each.state for each in steps)
        )

    current = [each for each in own if _is_script(each) or not superseded(each)]
    if steps:
        last = max(steps, key=lambda each: each.state.info.started_ns)
        if _urgency(last) < _URGENCY.index("ended"):
            current = [each for each in current if not _failed_by_itself(last, each)]
    ends = [
        (None if each.finding.is_vague else each.finding.kind, each.state.outcome)
        for each in current
        if not _is_script(each)
    ]

    def passes_a_code_on(script: Decision) -> bool:
        return any(kind in ("unknown", None) and end and end.state == "FAILED" for kind, end in ends) or any(
            task.exit and task.exit.code == end.exit.shell_code > 0 and end.ended_ns <= task.exited_ns
            for kind, end in ends
            if kind == "ended" and end
            for task in script.state.tasks.values()
        )

    def weight(step: Decision) -> tuple[float, ...]:
        finding, script = step.finding, _is_script(step)
        trouble = _urgency(step) < _URGENCY.index("ended")
        trouble &= not (script and not finding.record and passes_a_code_on(step))
        # A script that waits for its steps is silent, and a step that the script outlives is cancelled.
        return (
            not trouble,
            job.active or trouble or finding.kind != "ended",
            finding.is_vague,
            script,
            step.state.outcome is not None and not trouble and job.active,
            -step.state.info.task_count,
            0 if trouble else _urgency(step),
            finding.time_ns or -step.state.info.started_ns,
        )

    if job.state == "COMPLETED":
        current = [each for each in current if each.finding.kind != "ended"] or current
    return min(current, key=weight)


def choose(steps: Sequence[Decision]) -> Choice:
    """Tasks are compared across the steps, since a job may start one step for each node."""
    jobs: dict[int, list[Decision]] = defaultdict(list)
    for step in steps:
        jobs[step.state.info.key.job].append(step)
    by_job = {job: _of_job(own) for job, own in sorted(jobs.items())}
    first = min(by_job.values(), key=_urgency)
    trouble = first.finding.kind, form_of(first.finding.cause)
    alike = [each for each in by_job.values() if (each.finding.kind, form_of(each.finding.cause)) == trouble]
    running = [each for each in steps if not _is_script(each) and not each.state.outcome]
    if len(jobs) == 1 and (first.finding.kind in ("unknown", "ended") or first.finding.is_vague):
        compared = running or [each for each in steps if not _is_script(each) and each.facts.ending]
        for found in left_behind.find([each.facts.seen for each in compared]):
            stuck = [
                Decision(each.facts, replace(found, guilty=own, basis=each.facts.look), (), _remarks(each))
                for each in compared
                if (own := [rank for rank in found.guilty if rank in each.facts.seen.ranks])
            ]
            return Choice(found, stuck, by_job, running)
    if len(jobs) == 1 and len(running) > 1 and first.finding.kind in ("unknown", "healthy"):
        if all(each.finding.kind == first.finding.kind and not each.finding.cause for each in running):
            newest = max(running, key=lambda each: each.facts.timeline.last_ns)
            return Choice(newest.finding, [newest], by_job, running, is_general=True)
    return Choice(first.finding, alike, by_job, running)
