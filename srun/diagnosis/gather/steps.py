"""A case for each step, from its journal or log file and from its processes."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from stepwire.daemons.slurm.says.messages import Event, Message, messages_in
from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas import limits
from stepwire.schemas.evidence import saved_evidence
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import Outcome, StepState
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.case import Case, JobCase
from stepwire.srun.diagnosis.gather.dumps import add_dumps
from stepwire.srun.diagnosis.gather.history import has_lasted, start_of_divergence
from stepwire.srun.diagnosis.gather.probes import probe_ras, probe_steps
from stepwire.srun.diagnosis.gather.ras import add_ras
from stepwire.srun.diagnosis.gather.tails import read_last_words, read_transcripts
from stepwire.srun.diagnosis.gather.usage import add_usage
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.logfiles.labels import LabelReader

_COMPLETED_STEPS = 16
_STEPS = 512
_ASKED_STEPS = 3
"""The largest. NCCL's RAS takes seconds for each."""
_CLOSING_BYTES = 16 * limits.KIB

Probes = Mapping[StepKey, Sequence[TaskProbe]]


def gather_steps(
    catalog: Catalog,
    keys: Sequence[StepKey],
    backend: Backend | None = None,
    *,
    stacks: bool | None = None,
    asked: bool = False,
    known: Probes | None = None,
) -> JobCase:
    """Without a back end to ask, it has the journals, and the probes that are `known` already."""
    states = _worth_examining([catalog.state(key) for key in keys])
    jobs = {job: catalog.job(job) for job in {state.info.key.job for state in states}}
    running = [each.info.key for each in states if not _outcome(jobs[each.info.key.job], each)]
    answers = probe_steps(backend, running, stacks=stacks, asked=asked) if backend else {}
    steps = []
    for key in (state.info.key for state in states):
        steps.append(case := _gather_step(jobs[key.job], catalog, key))
        answer = answers.get(key)
        case.probes = answer if isinstance(answer, list) else (known or {}).get(key, ())
        case.probe_error = "" if isinstance(answer, list) else answer
    add_usage(catalog, steps)
    add_dumps(steps, catalog)
    if backend and asked and stacks is not False:
        for case in sorted(steps, key=lambda each: -len(each.probes))[:_ASKED_STEPS]:
            add_ras(case, partial(probe_ras, backend, case.state.info.key))
    return JobCase(steps=steps, left_out=len(keys) - len(states), wants_stacks=bool(stacks and backend))


def _worth_examining(states: list[StepState]) -> list[StepState]:
    """All that run, the newest that went wrong, and a few of the newest that completed."""
    left_out: set[StepKey] = set()
    # A member of an array may have completed with a loss that is no number.
    completed = _STEPS if len({state.info.key.job for state in states}) > 1 else _COMPLETED_STEPS
    for scripts in (False, True):
        ended = {
            state.info.key: state.outcome.state
            for state in states
            if state.outcome and (state.info.key.step == BATCH) == scripts
        }
        left_out.update([key for key in ended if ended[key] == "COMPLETED"][:-completed])
        left_out.update([key for key in ended if ended[key] != "COMPLETED"][:-_STEPS])
    return [state for state in states if state.info.key not in left_out]


def _outcome(job: Job, state: StepState) -> Outcome | None:
    """A collector records no end if its node crashes, or if it is killed with the job."""
    if state.outcome or job.active or job.kind not in ("sbatch", "salloc"):
        return state.outcome
    ending = UNKNOWN if job.state == "COMPLETED" else job.state
    ending = "REQUEUED" if state.info.key.attempt < job.attempt else ending
    ended_ns = job.ended_ns or state.info.started_ns
    return Outcome(state=ending, exit=job.exit, ended_ns=ended_ns)


def _gather_step(job: Job, catalog: Catalog, key: StepKey) -> Case:
    reader = catalog.reader(key)
    lines = read_last_words(reader)[1]
    state, end = reader.state_at()
    outcome = _outcome(job, state)
    case = Case(
        job=job,
        state=replace(state, outcome=outcome),
        now_ns=outcome.ended_ns if outcome else catalog.now_ns(key),
        transcripts=read_transcripts(reader, state, end),
        end=end,
        last_lines=lines,
        cut_off=outcome is not state.outcome,
        holds_steps=key.step == BATCH
        and [each for each in catalog.steps(key.job) if each.attempt == key.attempt] == [key],
    )
    case.earlier_output = start_of_divergence(reader, end, case)
    if files := files_of(catalog, key.job):
        _add_labels(case, catalog, files.labels_of(key))
    elif case.ends_job and job.state != "COMPLETED":
        case.closing = _closing_words(job, catalog)
    if (saved := saved_evidence(state.notices)) and not outcome:
        case.saved = saved
    elif saved and has_lasted(saved, reader, case):
        then, position = reader.state_at(saved.position)
        written = read_transcripts(reader, then, position)
        case.saved = saved
        case.then = Case(job=job, state=then, now_ns=saved.time_ns, transcripts=written, probes=saved.probes)
    return case


def _add_labels(case: Case, catalog: Catalog, labels: LabelReader) -> None:
    """In a log file, what launchers say of the ranks is in the batch step, and the ranks' lines are not."""
    key = case.state.info.key
    case.has_all_ranks, case.has_true_numbers = False, not labels.numbers_are_made_up
    case.local_ranks = labels.local_ranks
    keys, script = catalog.steps(key.job), replace(key, step=BATCH)
    case.gave_remarks = key == script and len(keys) > 1
    if key != script and script in keys:
        reader = catalog.reader(script)
        case.remarks = list(read_transcripts(reader, *reader.state_at()).values())


def _closing_words(job: Job, catalog: Catalog) -> list[Message]:
    try:
        with open(os.open(job.stderr or job.stdout, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _CLOSING_BYTES))
            messages = messages_in(catalog.screen.text(file.read(_CLOSING_BYTES)))
    except OSError:
        return []
    # Other jobs may have written to the same file, and earlier attempts of this one.
    own = [each for each in messages if each.subject in (str(job.id), f"{job.id}.batch")]
    if job.state == "NODE_FAIL" and own:
        return [own[-1], *(each for each in messages if each.event is Event.NODE_FAILED)]
    return [each for each in own[-1:] if each.event is Event.MEMORY]
