"""A running job as its collector on this host has it, without calls to a file server."""

import time
from functools import cached_property

from stepwire.daemons.slurm.archive import local_collectors
from stepwire.daemons.slurm.clusters import StateFolder
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.journal.reader import JournalReader
from stepwire.schemas.errors import Unreachable
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.srun.backends.slurm.job_state.queue import shared_queue
from stepwire.srun.backends.slurm.job_state.reconciling import with_facts
from stepwire.srun.backends.slurm.job_state.spool import JoinedFiles, SpoolReader
from stepwire.srun.site import may_be_configured


class _StoredFiles:
    """Leaves the state folder alone until something is read."""

    def __init__(self, state: StateFolder) -> None:
        self._state = state

    @cached_property
    def _disk(self) -> LocalDisk:
        return LocalDisk(self._state.home().jobs)

    def names(self, folder: str) -> list[str]:
        return self._disk.names(folder)

    def read(self, path: str, offset: int, size: int) -> bytes:
        return self._disk.read(path, offset, size)


class CollectorCatalog(Catalog):
    """Only what the spool has dropped comes from the state folder."""

    def __init__(self, state: StateFolder, step: StepKey) -> None:
        spools = (SpoolReader(each.address) for each in local_collectors.collectors(state, step.job))
        if not (spool := next((each for each in spools if each.names(step.folder)), None)):
            raise Unreachable(f"step {step} has no collector on this host")
        super().__init__(spool)
        self._spool, self._stored = spool, _StoredFiles(state)

    def _open(self, key: StepKey) -> JournalReader:
        return JournalReader(JoinedFiles(self._stored, lambda: lambda: self._spool), key)

    def job_as_of_now(self, job: int) -> Job:
        queued = shared_queue().listing_since(time.time()).jobs.get(job) if may_be_configured() else None
        own = self.job(job)
        return with_facts(own, queued) if queued and queued.attempt == own.attempt else own
