"""Looking at the processes of a running job that Stepwire did not start."""

import os
from collections import defaultdict
from contextlib import suppress

import msgspec

from stepwire.daemons.host import processes
from stepwire.daemons.slurm.helper_step.prober import NodeProbes
from stepwire.daemons.slurm.link import bootstrap, node_python
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import Job
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.text import printable
from stepwire.srun.backends.slurm.container.helper_step import TAKES_NOTHING, without_step_settings
from stepwire.srun.site import is_spur, require_real, without_own_job

_START_SECONDS = 10
_ANSWER_SECONDS = 45


def probe_job(job: Job, ras: tuple[int, int] | None) -> tuple[int, list[tuple[str, TaskProbe]]]:
    """The job's largest step, or else its script, and each task with its node. This takes a step number."""
    if is_spur():
        raise StepwireError("Spur cannot start a step in a job from outside it")
    count = len(job.nodes)
    place = [f"--jobid={job.id}", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"]
    manner = ["--job-name=stepwire", "--chdir=/", "--time=1", f"--immediate={_START_SECONDS}"]
    program = [node_python(), "-E", "-c", bootstrap("stepwire.daemons.slurm.helper_step.prober")]
    program += map(str, ras or ())
    command = [require_real("srun"), *place, *TAKES_NOTHING, *manner, "--kill-on-bad-exit=0", *program]
    try:
        done = processes.ask(command, _ANSWER_SECONDS, without_step_settings(without_own_job(os.environ)))
    except TimeoutError:
        raise StepwireError(f"the job's nodes have not answered within {_ANSWER_SECONDS} s") from None
    steps: dict[int, list[tuple[str, TaskProbe]]] = defaultdict(list)
    for line in done.stdout.splitlines():
        with suppress(msgspec.MsgspecError):  # a task prolog may print too
            found = msgspec.json.decode(line, type=NodeProbes)
            for step, probes in found.steps.items():
                steps[step] += [(found.node, probe) for probe in probes]
    if not steps:
        said = printable(done.stderr.strip().rpartition(b"\n")[2]) if done.returncode else ""
        raise StepwireError(said or "none of them was found")
    largest = max(steps, key=lambda step: (step != BATCH, len(steps[step]), step))
    return largest, steps[largest]
