"""Jobs of a real Slurm: journals from the shared folder, live output from each step's own hub."""

import os
import time

from msgspec.structs import replace

from stepwire.daemons import processes
from stepwire.daemons.home import Home
from stepwire.daemons.jobs.catalog import Catalog
from stepwire.daemons.slurm.records import read_address
from stepwire.fabric.disk import LocalDisk
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.net.client import Client, RemoteFiles
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import NotFound, StepwireError, Unreachable
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.srun.backends.choice import may_be_configured
from stepwire.srun.backends.slurm.queue import Queue, run_real

_LATE_FILE_SECONDS = 60.0
_LATE_END_SECONDS = 5.0
_HUB_SECONDS = 2.0


class _FreshFiles:
    """A running step's journal from its hub, since a shared file system lags; afterwards from the disk."""

    def __init__(self, contact: Contact, disk: LocalDisk) -> None:
        self._client = Client(contact)
        self._remote: RemoteFiles | None = RemoteFiles(self._client, _HUB_SECONDS)
        self._disk = disk

    def __del__(self) -> None:
        self._client.close()

    def names(self, folder: str) -> list[str]:
        try:
            return (self._remote or self._disk).names(folder)
        except Unreachable:
            self._remote = None
            return self._disk.names(folder)

    def read(self, path: str, offset: int, size: int) -> bytes:
        try:
            return (self._remote or self._disk).read(path, offset, size)
        except Unreachable:
            self._remote = None
            return self._disk.read(path, offset, size)


class SlurmCatalog(Catalog):
    patience_seconds = 600.0

    def __init__(self, home: Home) -> None:
        self._home = home
        self._disk = LocalDisk(home.jobs)
        self._queue = Queue()
        self._gone_since: dict[StepKey, float] = {}
        super().__init__(self._disk)

    def job(self, job: int) -> Job:
        """Slurm has the last word while it remembers the job; after that, the journals do."""
        try:
            stored = super().job(job)
        except NotFound:
            self._disk.names("")  # which makes an NFS client look again
            queued = self._queue.find(job)
            if queued is None or not queued.active:
                return super().job(job)
            stored = Job(id=job, name=queued.name, user=os.environ.get("USER", ""), kind="salloc")
        recent = time.time_ns() - stored.ended_ns < _LATE_FILE_SECONDS * 1e9  # it may have been requeued
        if not (stored.active or (recent and stored.kind == "sbatch")):
            return stored
        if queued := self._queue.find(job):
            if queued.state == "PENDING" and stored.started_ns:
                return replace(stored, state="PENDING", attempt=stored.attempt + 1, exit=Exit(), ended_ns=0)
            exit = stored.exit if not stored.active or queued.active else self._last_exit(job)
            return replace(
                stored, state=queued.state, exit=exit, reason="" if queued.reason == "None" else queued.reason
            )
        unanswered = self._queue.jobs() is None and may_be_configured()
        if (
            not stored.active
            or (unanswered and stored.state == "PENDING")
            or any(self._hub_may_run(step) for step in self.steps(job))
        ):
            return stored
        exit = self._last_exit(job)
        return replace(stored, state="FAILED" if exit.failed else "COMPLETED", exit=exit)

    def array_task(self, array: int, index: int) -> Job:
        for queued in self._queue.jobs() or ():
            if (queued.array, queued.index) == (array, index):
                return self.job(queued.id)
        for job in self.job_ids():
            if (
                job >= array
                and (member := self.stored_job(job).job.array)
                and (member.job, member.index) == (array, index)
            ):
                return self.job(job)
        raise NotFound(f"task {index} of array {array} has not started, or is not known")

    def await_step(self, job: int, step: int) -> None:
        """A step that Slurm runs may not be visible here yet."""
        name, deadline = f"{job}.{StepKey(job, step).step_name}", time.monotonic() + _LATE_FILE_SECONDS
        pause = 0.2
        while not any(key.step == step for key in self.steps(job)) and time.monotonic() < deadline:
            try:
                if name not in run_real("squeue", "-h", "-s", "-j", str(job), "-o", "%i").split():
                    return
            except StepwireError:
                return
            time.sleep(pause)
            pause = min(2 * pause, _LATE_END_SECONDS)

    def reader(self, key: StepKey) -> JournalReader:
        contact = self.contact(key)
        return JournalReader(
            _FreshFiles(contact, self._disk) if contact and contact.remote else self._disk, key
        )

    def contact(self, key: StepKey) -> Contact | None:
        address = read_address(self._home, key)
        if address is None:
            return None
        alive = processes.is_alive(address.process)
        return address.remote if alive is None else address.local if alive else None

    def may_resume(self, key: StepKey) -> bool:
        if self._hub_may_run(key):
            self._gone_since.pop(key, None)
            return True
        # Its last records may still be on their way to this host.
        return time.monotonic() - self._gone_since.setdefault(key, time.monotonic()) < _LATE_END_SECONDS

    def _hub_may_run(self, key: StepKey) -> bool:
        from stepwire.daemons.reaching import knock

        contact = self.contact(key)
        if contact is None or not contact.remote:
            return contact is not None
        error = knock(contact)
        if error is None or isinstance(error, ConnectionRefusedError):
            return error is None
        queued = self._queue.find(key.job)  # a firewall may stand between: then the disk is all we have
        return bool(queued and queued.active)

    def _last_exit(self, job: int) -> Exit:
        steps = self.steps(job)
        scripts = [step for step in steps if step.step == BATCH]
        try:
            outcome = self.state((scripts or steps)[-1]).outcome if steps else None
        except StepwireError:
            outcome = None
        return outcome.exit if outcome else Exit(code=1)
