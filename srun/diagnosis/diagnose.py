"""The one way from a job to its diagnosis: gather, read, decide, render."""

from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.case import JobCase
from stepwire.srun.diagnosis.causes import diverged
from stepwire.srun.diagnosis.choose import Choice, choose
from stepwire.srun.diagnosis.decide import Decision, decide
from stepwire.srun.diagnosis.gather.history import gather_history
from stepwire.srun.diagnosis.gather.probes import keep_look
from stepwire.srun.diagnosis.gather.steps import Probes, gather_steps
from stepwire.srun.diagnosis.gather.target import gather_target
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.look import Look
from stepwire.srun.diagnosis.render.result import Diagnosis, render
from stepwire.srun.diagnosis.render.summary import summary_lines
from stepwire.srun.foresight.forecast import Forecast
from stepwire.srun.foresight.foresee import after_time_limit, foresee_steps
from stepwire.srun.reading.arrays import overall
from stepwire.srun.reading.sendable import for_summary
from stepwire.srun.reading.targets import Target

_KEPT_LOOKS = 16


def diagnose(target: Target, *, stacks: bool | None = None, asked: bool = True) -> tuple[Job, Diagnosis]:
    """What `why` says of a target. Running tasks are probed; by default with stacks, if the key allows.

    Unless the user has `asked` for it, the look pauses nothing and starts no step.
    """
    # Why a job waits is not stored: only its scheduler knows.
    job = target.current() if target.job.state == "PENDING" else target.job
    if target.one_attempt and target.attempt < job.attempt:
        job = replace(job, state="REQUEUED", reason="")
    catalog, case = gather_target(target, stacks=stacks, asked=asked)
    return overall(case.members) if len(case.members) > 1 else job, _explain(
        catalog, case, target.backend if asked else None
    )


def examine(
    catalog: Catalog, keys: Sequence[StepKey], backend: Backend | None = None, known: Probes | None = None
) -> Diagnosis:
    return _explain(catalog, gather_steps(catalog, keys, backend, known=known), backend)


def divergence_of(catalog: Catalog, key: StepKey) -> str:
    """Also where another finding would decide."""
    return "".join(
        each.cause for step in gather_steps(catalog, [key]).steps for each in diverged.find(Facts(step))
    )


def failure_summary(catalog: Catalog, key: StepKey) -> list[str]:
    try:
        screened = for_summary(catalog, key)
        # Paths and stacks do not come from the output, which is masked as it is read.
        lines = summary_lines(examine(screened, [key]))
        return [screened.screen.text(line.encode()).decode(errors="replace") for line in lines]
    except (StepwireError, OSError):
        return []  # the step's own exit code matters more than this remark


def _is_worth_keeping(step: Decision, look: Look) -> bool:
    """A look without stacks does not replace an earlier one of the same stall."""
    case, decides = step.facts.case, step.finding.basis is look
    if case.probe_error != "":
        return False
    if any(probe.stacks for probe in case.probes):
        return decides or look.stalled
    is_known = case.saved is not None and case.saved.time_ns > step.facts.timeline.last_ns
    return decides and not is_known


def _forecasts(catalog: Catalog, case: JobCase, choice: Choice) -> list[Forecast]:
    """More time is no advice for a job that failed or hung before its limit."""
    facts = choice.decisive[0].facts
    job, ending = facts.case.job, facts.ending
    steps = [each.state for each in case.steps if each.job.id == job.id]
    if ending and ending.state == "TIMEOUT" and choice.finding.kind == "ended":
        return after_time_limit(catalog, job, steps, ending.time_ns)
    return [] if choice.finding.kind == "hang" else foresee_steps(catalog, job, steps)


def _explain(catalog: Catalog, case: JobCase, backend: Backend | None) -> Diagnosis:
    """People ask, and then cancel. So what was seen of a stall is kept, through the `backend`."""
    decisions = [decide(Facts(step)) for step in case.steps]
    choice = choose(decisions) if decisions else None
    if choice:  # it takes too long to read for every step
        case.history = gather_history(catalog, choice.decisive[0].state, choice.finding.cause)
        case.forecasts = _forecasts(catalog, case, choice)
        for step in choice.decisive[:_KEPT_LOOKS]:
            if backend and (look := step.facts.now) and _is_worth_keeping(step, look):
                keep_look(backend, step.facts.case, look.waited_seconds)
    return render(case, decisions, choice)
