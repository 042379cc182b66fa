"""dask-jobqueue on the fabric, with each worker's whole output. Needs `pip install stepwire[dask]`."""
# mypy: allow-untyped-calls

import shlex
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from stepwire.schemas.errors import StepwireError
from stepwire.srun.api.threads import in_thread
from stepwire.srun.reading.events import Gap
from stepwire.srun.reading.output import logs

try:
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob
    from distributed.utils import Log, Logs
except ImportError as missing:
    raise ImportError("stepwire.dask needs dask-jobqueue: pip install 'stepwire[dask]'") from missing

__all__ = ["StepwireCluster", "StepwireJob"]

_STEPWIRE = f"{shlex.quote(sys.executable)} -m stepwire"


class StepwireJob(SLURMJob):
    """Calls Stepwire's sbatch and scancel, whatever is on PATH."""

    submit_command = f"{_STEPWIRE} sbatch"
    cancel_command = f"{_STEPWIRE} scancel"

    def __init__(self, *args: Any, job_ids: dict[str, int] | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._job_ids = {} if job_ids is None else job_ids

    async def start(self) -> None:
        await super().start()
        self._job_ids[str(self.name)] = int(str(self.job_id))


def _output(job: int, tail: int | None) -> str:
    try:
        return "\n".join(
            f"[stepwire: {each.text}]" if isinstance(each, Gap) else each.text
            for each in logs(job, tail=tail)
        )
    except StepwireError as error:  # one lost journal must not hide the others
        return f"[stepwire: {error}]"


class StepwireCluster(SLURMCluster):
    """A SLURMCluster whose `get_logs()` has all that each worker's job has written, by worker name.

    That includes prints and crashes, and workers that have ended or never reached the scheduler.
    `log_tail` keeps only so many of each one's last lines.
    """

    job_cls = StepwireJob

    def __init__(self, *args: Any, log_tail: int | None = None, **options: Any) -> None:
        self.log_tail = log_tail
        self.job_ids: dict[str, int] = {}
        """The job of every worker that was ever started."""
        super().__init__(*args, job_ids=self.job_ids, **options)

    async def _get_logs(
        self, cluster: bool = True, scheduler: bool = True, workers: bool | Iterable[str] = True
    ) -> Logs:
        found: Logs = await super()._get_logs(cluster=cluster, scheduler=scheduler, workers=False)
        asked = list(self.job_ids) if workers is True else workers or ()
        for worker in asked:
            if (job := self._job_of(worker)) is not None:
                found[worker] = Log(await in_thread(partial(_output, job, self.log_tail)))
        return found

    def _job_of(self, worker: str) -> int | None:
        """By name or address. The processes of one job have its name and a number."""
        name = str(self.scheduler_info["workers"].get(worker, {}).get("name", worker))
        return self.job_ids.get(name, self.job_ids.get(name.rpartition("-")[0]))
