"""What Slurm knows of a journalled step's end and its tasks could not: a lost node, or the memory limit."""

import os

from msgspec.structs import replace

from stepwire.daemons.slurm.says.listings import OUT_OF_MEMORY_REASON
from stepwire.daemons.slurm.says.messages import Event, Message, messages_in
from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.steps import Outcome, StepState
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.slurms_lines import (
    last_messages,
    node_failure,
    out_of_memory,
    with_outside_cause,
)

_TAIL_BYTES = 16 << 10
_COLLECTOR_LOST = "the journal breaks off, as its collector went down with the job"


def ended_with_its_job(job: Job, state: StepState) -> StepState:
    """A collector records no end if its node crashes, or if it is killed with the job."""
    if state.outcome or job.active or job.kind not in ("sbatch", "salloc"):
        return state
    ending = UNKNOWN if job.state == "COMPLETED" else job.state
    ending = "REQUEUED" if state.info.key.attempt < job.attempt else ending
    ended_ns = job.ended_ns or state.info.started_ns
    outcome = Outcome(state=ending, exit=job.exit, ended_ns=ended_ns, reason=_COLLECTOR_LOST)
    return replace(state, outcome=outcome)


def _in_own_file(job: Job, catalog: Catalog) -> list[Message]:
    """slurmstepd writes its last lines when no process of the job is left to journal them."""
    try:
        with open(os.open(job.stderr or job.stdout, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            messages = messages_in(catalog.screen.text(file.read(_TAIL_BYTES)))
    except OSError:
        return []
    # Other jobs may have written to the same file, and earlier attempts of this one.
    own = [each for each in messages if each.subject in (str(job.id), f"{job.id}.batch")]
    if job.state == "NODE_FAIL" and own:
        return [own[-1], *(each for each in messages if each.event is Event.NODE_FAILED)]
    return [each for each in own[-1:] if each.event is Event.MEMORY]


def with_slurms_cause(job: Job, catalog: Catalog, state: StepState, ranks: list[Rank], blame: Blame) -> Blame:
    if state.outcome is None:
        return blame
    is_script, cut_off = state.info.key.step == BATCH, state.outcome.reason == _COLLECTOR_LOST
    ends_job = (is_script or cut_off) and not job.active and state.info.key.attempt == job.attempt
    if (job.state if ends_job else state.outcome.state) == "COMPLETED":
        return blame
    told = (notice.text for notice in state.notices if notice.kind in ("slurm", "cancel"))
    messages = [message for text in told for message in messages_in(text)] + last_messages(ranks)
    messages += _in_own_file(job, catalog) if ends_job else []
    named = any(each.event in (Event.NODE_FAILED, Event.CANCELLED_FOR_NODE) for each in messages)
    if cut_off and state.outcome.state == "NODE_FAIL" and not named:
        return node_failure(job.nodes[:1], blame)  # the script's, or its slurmstepd would have spoken
    found = with_outside_cause(messages, blame)
    if found is blame and ends_job and job.reason == OUT_OF_MEMORY_REASON:
        return out_of_memory("OUT_OF_MEMORY", blame)
    return found
