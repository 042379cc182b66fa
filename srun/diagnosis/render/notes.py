"""What could not be found out, and where else to look."""

from collections.abc import Iterator

from stepwire.schemas.hostlist import compress, natural_key
from stepwire.schemas.ras import RAS
from stepwire.schemas.text import printable
from stepwire.srun.diagnosis.case import Case, JobCase
from stepwire.srun.diagnosis.read.forms import form_of
from stepwire.srun.diagnosis.verdict import Verdict

_NOT_EXAMINED = "the tasks' processes were not examined: "


def notes_on(case: JobCase, verdict: Verdict) -> Iterator[str]:
    yield from case.missing
    if (error := case.early_error) and not any(
        form_of(error.text) in form_of(line) for line in verdict.lines
    ):
        writer = "" if error.rank is None else f", from rank {error.rank}"
        yield f"the first error in {error.file}{writer}: {error.text}"
    jobs = {step.job.id: step.job for step in case.steps}.values()
    if verdict.kind in ("error", "killed") and [job.state for job in jobs] == ["COMPLETED"]:
        yield "the job reads as completed, since its script went on: write `srun ... || exit`, or `set -e`"
    yield from _on_files(case)
    probes = [probe for step in case.steps for probe in step.seen_probes]
    yield from (printable(probe.stack_error) for probe in probes if probe.stack_error)
    readings = (RAS.of(each) for probe in probes for each in probe.workers or [probe])
    if (
        verdict.kind in ("hang", "unknown")
        and not verdict.ranks
        and any(r and r.is_fragile for r in readings)
    ):
        yield "NCCL's RAS was not asked, as that can crash a release before 2.29: see STEPWIRE_ASK_RAS"
    if case.left_out:
        yield f"{case.left_out} earlier steps are left out: name one as JOB.STEP"
    for step in case.steps:
        yield from _on_step(step)
    if case.wants_stacks and not any(probe.stacks or probe.stack_error for probe in probes):
        yield "no stacks: no task is running a Python process or a program of its own"
    if attempts := case.history.hung_attempts:
        listed, job = ", ".join(map(str, attempts)), case.history.job
        yield f"it hung before, in attempt {listed}: see `stepwire why {job} --attempt {attempts[-1]}`"


def _on_files(case: JobCase) -> Iterator[str]:
    if case.visit_error:
        yield _NOT_EXAMINED + case.visit_error
    if case.file_troubles is not None:
        yield from case.file_troubles
        note = "read from files, which do not tell when a line was written or whether any is missing"
        note = f"{case.empty_file} is empty" if case.empty_file else note
        yield note + "; if `srun -o` wrote others, name them" * any(
            each.job.kind != "file" for each in case.steps
        )
    if case.visit_error == "":
        yield "to look at the processes, name one task of the array"


def _on_step(case: Case) -> Iterator[str]:
    state = case.state
    yield from (printable(each.text) for each in state.notices if each.kind in ("mixed", "unheard", "hidden"))
    if state.outcome and state.outcome.state == "CANCELLED":
        yield from (f"before that: {printable(each.text)}" for each in state.notices if each.kind == "limit")
    if case.cut_off:
        yield "the journal breaks off, as its collector went down with the job"
    if case.probe_error is None or state.outcome:
        return
    answered = {probe.task for probe in case.probes}
    mute = {
        source.node
        for task, known in state.tasks.items()
        if task not in answered and not known.exit
        if (source := state.sources[known.source]).open and source.joined_ns
    }
    if case.probe_error:
        yield _NOT_EXAMINED + printable(case.probe_error)
    elif mute and not any(each.kind == "hidden" for each in state.notices):
        yield f"no answer from {printable(compress(sorted(mute, key=natural_key)))}: it may be down"
