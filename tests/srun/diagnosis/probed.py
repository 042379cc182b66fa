"""The verdict on a step that has been silent for a minute, from its probes alone."""

from stepwire.fabric.journal.ledger import first_state
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.srun.diagnosis.case import Case
from stepwire.srun.diagnosis.decide import decide
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.render.sentence import verdict_on


def case_of(probes, nodes=(), seconds=60):
    tasks = tuple(range(len(probes)))
    places = [Placement(node, (task,)) for task, node in enumerate(nodes)] or [Placement("n1", tasks)]
    state = first_state(StepInfo(key=StepKey(1, 0), name="fit", task_count=len(tasks), started_ns=1), places)
    for source in state.sources:
        source.joined_ns = 1
    job = Job(id=1, name="fit", user="u", kind="sbatch", state="RUNNING")
    return Case(job=job, state=state, now_ns=seconds * 10**9, probes=probes)


def verdict_on_case(case):
    decision = decide(Facts(case))
    return verdict_on(decision, decision.finding)


def verdict_on_probes(probes, nodes=()):
    return verdict_on_case(case_of(probes, nodes))
