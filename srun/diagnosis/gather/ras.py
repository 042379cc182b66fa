"""A second look at a step that has stalled, in which one of its nodes asks NCCL's RAS."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stepwire.schemas.ras import RAS
from stepwire.schemas.status import TaskProbe
from stepwire.srun.diagnosis.case import Case
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.ras import task_to_ask


def add_ras(case: Case, ask_through: Callable[[int], Sequence[TaskProbe]]) -> None:
    """`ask_through` gets the task whose RAS is to be asked."""
    if not any(RAS.of(each) for task in case.probes for each in task.workers or [task]):
        return
    facts = Facts(case)
    if facts.now and (asker := task_to_ask(facts.ranks, facts.now)) is not None:
        later = {
            (each.task, each.rank): each for task in ask_through(asker) for each in [task, *task.workers]
        }

        def joined(probe: TaskProbe) -> TaskProbe:
            found = RAS.of(later.get((probe.task, probe.rank), probe))
            probe = replace(probe, workers=[*map(joined, probe.workers)])
            return RAS.added_to(probe, found) if found else probe

        case.probes = [*map(joined, case.probes)]
