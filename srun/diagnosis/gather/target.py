"""The case of whatever a user has named: a job, a step, an array or log files."""

from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH
from stepwire.schemas.status import TaskProbe
from stepwire.srun.diagnosis.case import EarlyError, JobCase
from stepwire.srun.diagnosis.gather.ras import add_ras
from stepwire.srun.diagnosis.gather.steps import Probes, gather_steps
from stepwire.srun.diagnosis.read.errors import find_errors
from stepwire.srun.diagnosis.read.prefixes import by_prefix
from stepwire.srun.diagnosis.transcript import Transcript
from stepwire.srun.logfiles.catalog import files_of, unnamed_stderr
from stepwire.srun.logfiles.journals import FileJournals
from stepwire.srun.reading.missing import missing_notes, own_files
from stepwire.srun.reading.targets import Target


def gather_target(target: Target, *, stacks: bool | None, asked: bool) -> tuple[Catalog, JobCase]:
    """With the catalog that has its steps."""
    plain = {job.id: (job, files) for job in target.jobs() if (files := files_of(target.catalog, job.id))}
    files = next((files for _, files in plain.values()), None)
    known, visit_error, visited = None, None, BATCH
    if files and asked and stacks is not False and any(job.state == "RUNNING" for job, _ in plain.values()):
        known, visit_error, visited = (None, "", BATCH) if target.whole_array else _visit(target, files)
    keys = target.steps()
    for other in target.jobs(known=[target.job.id]):
        keys += target.of_member(other).steps()
    backend = None if files else target.backend
    case = gather_steps(target.catalog, keys, backend, stacks=stacks, asked=asked, known=known)
    for step in case.steps if known else ():
        add_ras(step, partial(_visit_ras, target, visited))
    case.visit_error, case.early_error = visit_error, _first_error(target)
    if files:
        case.file_troubles = [*files.troubles, *unnamed_stderr(files.inputs)]
        case.empty_file = files.inputs[0].name if len(plain) == 1 and files.is_empty else ""
    case.missing, case.is_over = missing_notes(target), not target.job.active
    # What went wrong may have been in a step without a journal, and the job's own file may still tell.
    if case.missing and (own := own_files(target)):
        if not case.steps:
            return own.catalog, replace(gather_target(own, stacks=None, asked=False)[1], missing=case.missing)
        case.early_error = _first_error(own)
    case.members = target.members() if target.whole_array else ()
    return target.catalog, case


def _visit(target: Target, files: FileJournals) -> tuple[Probes | None, str | None, int]:
    """The probes or why there are none, and the number that Slurm has for their step."""
    try:
        step, probes = target.backend.probe_plain_job(target.job)
    except StepwireError as error:
        return None, str(error), BATCH
    key = files.add_tasks({probe.task: node for node, probe in probes}, of_script=step == BATCH)
    return {key: [probe for _, probe in probes]}, None, step


def _visit_ras(target: Target, step: int, task: int) -> list[TaskProbe]:
    try:
        return [probe for _, probe in target.backend.probe_plain_job(target.job, (step, task))[1]]
    except StepwireError:
        return []


def _first_error(target: Target) -> EarlyError | None:
    files = None if target.whole_array else files_of(target.catalog, target.job.id)
    for source, runs in files.around_first_errors() if files else ():
        transcripts: dict[int | None, Transcript] = defaultdict(Transcript)
        for order, (author, data) in enumerate(runs):
            text = target.catalog.screen.text(data).decode(errors="surrogateescape")
            transcripts[author.task if author else None].add(text, order)
        errors = [
            (error, task if rank is None else rank)
            for task, transcript in transcripts.items()
            for rank, part in by_prefix(transcript).items()
            for error in find_errors(part)
            if error.certain
        ]
        if errors:
            error, rank = min(errors, key=lambda each: each[0].time_ns)
            return EarlyError(source.name, rank, error.text)
    return None
