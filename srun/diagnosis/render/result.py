"""The one result that `why`, srun's summary, the watchdog, the dashboard and the report show."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas.ids import BATCH, STDERR, STDOUT, StepKey, task_stream
from stepwire.schemas.runs import Python
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.diagnosis.case import JobCase
from stepwire.srun.diagnosis.causes import node_failure
from stepwire.srun.diagnosis.choose import Choice
from stepwire.srun.diagnosis.decide import Decision
from stepwire.srun.diagnosis.read.groups import Group, group_tasks
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.render.arrays import ArrayResult, group_members
from stepwire.srun.diagnosis.render.notes import notes_on
from stepwire.srun.diagnosis.render.quotes import quoted_lines
from stepwire.srun.diagnosis.render.sentence import verdict_of
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.error_lines import Meaning
from stepwire.srun.foresight.forecast import Forecast

_REQUEUED = "the job has been requeued since, and waits to start again"
_ONLY_A_GUESS = "the output does not tell how much was left to do, so the advice is only twice the limit"
_LATE_WORD_NS = 2 * 10**9
"""Word of a cancellation may come after the exits that it has caused."""


class Member(Struct, frozen=True):
    step: StepKey
    task: int
    node: str
    pid: int | None


class Culprit(Struct, frozen=True):
    step: StepKey
    task: int | None
    """None if the trouble is no known task's."""
    rank: int | None
    """None for a launcher."""
    cause: str
    evidence: Sequence[str]


class Diagnosis(Struct, kw_only=True):
    verdict: Verdict
    culprits: Sequence[Culprit] = ()
    """Those that the verdict names, and then those of an array's other failures."""
    steps: list[StepState] = []
    members: list[Member] = []
    """The tasks of all steps in one row. Groups name tasks by their index here."""
    groups: list[Group] = []
    ranks: list[Rank] = []
    """Of the step that the verdict is about."""
    notes: list[str] = []
    job_names: dict[int, str] = {}
    """As squeue shows them: an array's tasks go by 7_3."""
    array: ArrayResult | None = None
    forecasts: Sequence[Forecast] = ()


def render(case: JobCase, steps: Sequence[Decision], choice: Choice | None) -> Diagnosis:
    nothing = "it ended before anything ran" if case.is_over else "nothing has run yet"
    result = Diagnosis(verdict=Verdict(kind="unknown", summary=next(iter(case.missing), nothing)))
    if choice:
        verdict = verdict_of(choice, steps)
        is_partial = (
            case.missing and case.file_troubles is None and verdict.kind in ("ended", "healthy", "unknown")
        )
        summary = f"of the steps that have a journal: {verdict.summary}" if is_partial else verdict.summary
        slowdown = [str(case.history.slowdown)] if case.history.slowdown else []
        verdict = replace(verdict, summary=summary, evidence=verdict.evidence + slowdown)
        if python := case.history.python:
            verdict = _with_python(verdict, python)
        if choice.decisive[0].facts.case.job.state == "PENDING":
            verdict = replace(verdict, evidence=[_REQUEUED, *verdict.evidence])
        result.verdict, result.forecasts = _with_forecasts(verdict, case.forecasts), case.forecasts
        result.steps = [step.state for step in steps]
        result.job_names = {job: step.facts.case.job.display_id for job, step in choice.by_job.items()}
        result.culprits = [*_culprits(choice)]
        result.ranks = _ranks_with_stacks(choice.decisive[0])
        # The script is unlike any task, and would always be the odd one out.
        for scripts in (False, True):
            if own := [step for step in steps if (step.state.info.key.step == BATCH) == scripts]:
                result.groups += _group(own, result.members, choice.decisive)
    if len(case.members) > 1:
        findings = {job: step.finding for job, step in choice.by_job.items()} if choice else {}
        result.array = group_members(case.members, findings)
    result.notes = [*dict.fromkeys(notes_on(case, result.verdict))]
    return result


def _culprits(choice: Choice) -> Iterator[Culprit]:
    jobs = {step.state.info.key.job for step in choice.decisive}
    for step in [*choice.decisive, *(step for job, step in choice.by_job.items() if job not in jobs)]:
        key, found = step.state.info.key, step.finding
        yield from (
            Culprit(key, rank.task, rank.number, found.cause, found.evidence) for rank in found.guilty
        )
        if not found.guilty and found.kind in ("error", "killed", "diverged"):
            yield Culprit(key, None, None, found.cause, found.evidence)


def _may_be_first(step: Decision, task: int) -> bool:
    """Not if it was only told to stop, nor by the order of a log file, which is that of srun's report."""
    ranks = [rank for rank in step.facts.ranks if rank.task == task]
    if step.finding.kind in ("error", "killed") and any(rank.task == task for rank in step.finding.guilty):
        return True
    slack_ns = 0 if any(rank.errors for rank in ranks) else _LATE_WORD_NS
    if (ending := step.facts.ending) and ending.time_ns - slack_ns <= step.state.tasks[task].exited_ns:
        return False
    is_stopped = any(
        rank.was_signalled or any(each.meaning == Meaning.TERMINATED for each in rank.errors)
        for rank in ranks
    )
    return step.facts.timeline.timed and not is_stopped


def _with_python(verdict: Verdict, python: Python) -> Verdict:
    path = printable(python.path)
    advice = [f"{shlex.quote(path)} -m pip list"] * ("pip" in python.packages)
    return replace(
        verdict,
        evidence=[*verdict.evidence, f"the step was started with {path}"],
        advice=[*advice, *verdict.advice],
    )


def _with_forecasts(verdict: Verdict, forecasts: Sequence[Forecast]) -> Verdict:
    advice = [line for each in forecasts for line in each.advice]
    if not advice and verdict.kind == "ended" and any("--time=" in line for line in verdict.advice):
        verdict = replace(verdict, evidence=[*verdict.evidence, _ONLY_A_GUESS])
    guesses = [line for line in verdict.advice if line in advice or ("--time=" in line and advice)]
    return replace(
        verdict,
        evidence=[*verdict.evidence, *(each.text for each in forecasts)],
        advice=[*advice, *(line for line in verdict.advice if line not in guesses)],
    )


def _ranks_with_stacks(step: Decision) -> list[Rank]:
    """Those of a step that has ended have theirs from the evidence."""
    seen = {
        (task.task, each.rank): each
        for task in step.facts.case.seen_probes
        for each in task.workers or [task]
    }
    return [
        replace(rank, probe=rank.probe or seen.get((rank.task, rank.number)) or seen.get((rank.task, None)))
        for rank in step.facts.ranks
        if rank.number is not None
    ]


def _group(steps: list[Decision], members: list[Member], decisive: list[Decision]) -> list[Group]:
    """Groups the tasks as if they were one step's, and adds them to `members`."""
    joint, lines, probes = StepState(steps[0].state.info, []), {}, []
    blamed, involved = set(), set()
    owners: dict[int, Decision] = {}
    deciding = {each.facts: each for each in decisive}
    for step in (deciding.get(each.facts, each) for each in steps):
        guilty = {rank.task for rank in step.finding.guilty if step.facts in deciding}
        state, probed = step.state, {probe.task: probe for probe in step.facts.case.seen_probes}
        quoted = quoted_lines(step.facts.case, step.facts.ranks, step.finding)
        for task, known in sorted(state.tasks.items()):
            index = len(members)
            owners[index] = step
            pid = probed[task].pid if task in probed else None
            members.append(Member(state.info.key, task, state.node_of_task(task), pid))
            joint.tasks[index] = replace(known, source=len(joint.sources) + known.source)
            lines[index] = quoted.get(task, [])
            blamed.update([index] if task in guilty else [])
            involved.update([index] if guilty else [])
            if task in probed:
                probes.append(replace(probed[task], task=index))
            for channel in (STDOUT, STDERR):
                if stream := state.streams.get(task_stream(task, channel)):
                    joint.streams[task_stream(index, channel)] = stream
        joint.sources += [
            replace(each, lost=state.outcome.state) if state.outcome else each for each in state.sources
        ]
    groups = group_tasks(joint, lines, probes, max(step.facts.case.now_ns for step in steps), blamed)
    lost_a_node = any(node_failure.find in step.row and not step.finding.guilty for step in decisive)
    return [
        replace(
            group,
            victim=group.victim and involved.issuperset(group.tasks),
            failed_first=group.failed_first
            and not lost_a_node
            and _may_be_first(owners[group.example], members[group.example].task),
        )
        for group in groups
    ]
