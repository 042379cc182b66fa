"""The task of a short step in a job that runs without Stepwire. It probes its node's tasks."""

import os
import sys
from collections import defaultdict

from msgspec import Struct, json

from stepwire.daemons.host import processes
from stepwire.daemons.host.stand_in import first_environment
from stepwire.daemons.node.probe import Prober
from stepwire.schemas.ids import BATCH
from stepwire.schemas.status import TaskProbe


class NodeProbes(Struct, frozen=True):
    node: str
    steps: dict[int, list[TaskProbe]]


def _tasks_by_step() -> dict[int, dict[int, int]]:
    """The oldest process of each task, in the job's script and all of its steps but ours."""
    here = {name: os.environb.get(name) for name in (b"SLURM_JOB_ID", b"SLURMD_NODENAME")}
    steps: dict[int, dict[int, int]] = defaultdict(dict)
    for pid in sorted(processes.all_pids(), key=lambda pid: processes.start_time(pid) or sys.maxsize):
        variables = first_environment(pid)
        step, task = variables.get(b"SLURM_STEP_ID", b"%d" % BATCH), variables.get(b"SLURM_PROCID", b"")
        if here.items() <= variables.items() and step.removeprefix(b"-").isdigit() and task.isdigit():
            if step != os.environb[b"SLURM_STEP_ID"]:
                steps[int(step)].setdefault(int(task), pid)
    return steps


def main() -> None:
    """A step and a task as arguments have that task's RAS asked."""
    ras_step, ras_task = map(int, sys.argv[1:]) if sys.argv[1:] else (None, None)
    steps = {
        step: Prober().probe(own, stacks=True, may_pause=True, ras_task=ras_task)
        for step, own in _tasks_by_step().items()
        if ras_step in (None, step)
    }
    sys.stdout.buffer.write(json.encode(NodeProbes(os.environ["SLURMD_NODENAME"], steps)) + b"\n")
