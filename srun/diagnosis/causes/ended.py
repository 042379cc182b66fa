"""The step was ended from outside. Only what came well before that can be a cause."""

from collections.abc import Hashable

from stepwire.daemons.slurm.says.messages import Event
from stepwire.schemas.times import time_option
from stepwire.srun.diagnosis.causes.finding import Finding, Findings
from stepwire.srun.diagnosis.read.blocks import ordinary_lines_after
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.faults import Fault
from stepwire.srun.diagnosis.read.statements import Ending, among
from stepwire.srun.diagnosis.read.timeline import SECOND_NS
from stepwire.srun.diagnosis.transcript import shown
from stepwire.srun.error_lines import Meaning

_WORDS = {
    "TIMEOUT": "reached its time limit",
    "PREEMPTED": "was preempted",
    "REQUEUED": "was requeued",
    "CANCELLED": "was cancelled",
}


def _follows(fault: Fault, ending: Ending, limit_ns: int, timed: bool) -> bool:
    """Without times, nothing shows that the job stood still after an error that it may have got over."""
    said, error = ending.said, fault.error
    if timed or not error:
        return fault.time_ns >= limit_ns
    before = [each for each in fault.rank.errors if not said or (each.time_ns, each.end) < said.place]
    since = before[before.index(error) :] if error in before else []
    return not any(each.is_fatal or each.is_traceback for each in since if not each.consequence)


def _twice_the_time(facts: Facts) -> list[str]:
    """A forecast takes its place, where the output tells how much work was left."""
    state = facts.case.state
    limit = state.info.time_limit_seconds if state.met_own_limit else facts.case.job.finite_limit_seconds
    return ["srun " * state.met_own_limit + time_option(2 * limit)] if limit else []


def find(facts: Facts) -> Findings:
    if not (ending := facts.ending):
        return
    timed = facts.timeline.timed
    limit_ns = ending.time_ns - SECOND_NS * timed  # without times, order is all there is
    errors = [each for each in facts.errors.values() if each.meaning != Meaning.TIMED_OUT]
    later: list[Hashable] = [each for each in errors if each.time_ns >= limit_ns]
    later += [each for each in facts.faults + facts.kills if _follows(each, ending, limit_ns, timed)]
    words, before = _WORDS[ending.state], ending.failure_before
    # A task that failed, with nothing but silence after it, is the cause.
    is_cause = (
        before and before.transcript and not ordinary_lines_after(before.transcript.text, before.message.end)
    )
    told = [] if is_cause else facts.mixed.failed_tasks
    earlier = [shown(before.message.text)] if before else []
    earlier += [
        each.error.text
        for each in facts.faults
        if each.error
        and each.time_ns <= limit_ns
        and each.error.certain
        and not (ending.said and ending.said.place < (each.time_ns, each.error.end))
    ]
    sentence = f"the {'job' if ending.of_job else 'step'} {words}"
    yield Finding(
        "ended",
        [],
        sentence,
        words.removeprefix("was "),
        [
            f"before that: {text}"
            for text in [*earlier, *(each.text for each in facts.nccl.warnings[-1:])][:1]
        ],
        basis=ending,
        explains=told if ending.by_itself else [*later, *told],
        fault="limit" if ending.state == "TIMEOUT" else "unknown",
        advice=_twice_the_time(facts) if ending.state == "TIMEOUT" else [],
        remark=f"then {sentence}" * (not ending.by_itself and not among(facts.statements, Event.LEFT_MPI)),
    )
