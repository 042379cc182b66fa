"""A step whose journal has no end, since its collector went down with the job."""

import pytest

from stepwire.daemons.slurm.says.listings import OUT_OF_MEMORY_REASON
from stepwire.fabric.journal.ledger import first_state
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.srun.diagnosis.judging import judge_step
from stepwire.srun.diagnosis.outside_causes import ended_with_its_job, with_slurms_cause
from stepwire.srun.diagnosis.ranks import ranks_of


def step_of(**job):
    info = StepInfo(key=StepKey(1, 0), name="train", task_count=2, started_ns=10**9)
    job = Job(id=1, name="train", user="u", kind="salloc", ended_ns=9 * 10**9, **job)
    return job, ended_with_its_job(job, first_state(info, [Placement("n1", (0, 1))]))


@pytest.mark.parametrize(
    ("job", "ending", "words"),
    [
        ({"state": "CANCELLED"}, "CANCELLED", "cancelled"),
        ({"state": "TIMEOUT"}, "TIMEOUT", "time limit"),
        ({"state": "FAILED", "reason": OUT_OF_MEMORY_REASON}, "FAILED", "memory"),
        ({"state": "COMPLETED"}, "UNKNOWN", "does not say"),
        ({"state": "COMPLETED", "attempt": 1}, "REQUEUED", "requeued"),
    ],
)
def test_it_has_ended_as_its_job_has(job, ending, words):
    job, state = step_of(**job)
    ranks = ranks_of(state, {}, [])
    blame = with_slurms_cause(job, None, state, ranks, judge_step(job, state, ranks, job.ended_ns))
    assert state.outcome.state == ending and words in blame.words


def test_it_runs_while_its_job_does():
    assert step_of(state="COMPLETING")[1].outcome is None
