"""Jobs of a real Slurm: journals from the shared folder, and the newest records from their collectors."""

import math
import time
from collections import OrderedDict
from functools import partial

from msgspec.structs import replace

from stepwire.daemons.host.home import Home
from stepwire.daemons.host.processes import is_alive
from stepwire.daemons.slurm import nearby
from stepwire.daemons.slurm.records import HubAddress, merged, read_address, read_job
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Segment
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import NotFound, StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import BATCH, StepKey, step_in_folder
from stepwire.schemas.jobs import Job
from stepwire.schemas.stored import StoredJob
from stepwire.srun.backends.slurm import standing
from stepwire.srun.backends.slurm.queue import Listing, run_real, shared_queue
from stepwire.srun.backends.slurm.spool import JoinedFiles, SpoolReader, contact_of, is_listening
from stepwire.srun.site import may_be_configured

_LATE_FILE_SECONDS = 60.0
_LATE_END_SECONDS = 3.0
_RELIST_SECONDS = 2.0
_CONNECTIONS = 32


class SlurmCatalog(Catalog):
    patience_seconds = math.inf
    """A collector may stand still for as long as its job does."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._disk = LocalDisk(home.jobs)
        self._queue = shared_queue()
        self._spools: OrderedDict[HubAddress, SpoolReader] = OrderedDict()
        self._spooled_steps: dict[HubAddress, tuple[float, set[StepKey]]] = {}
        self._gone_since: dict[StepKey, float] = {}
        self._superseded: set[int] = set()
        self._met: set[int] = set()
        super().__init__(self._disk)

    def job_ids(self) -> list[int]:
        running = (each.stored.job.id for each in nearby.collectors(self._home.root))
        return sorted({*super().job_ids(), *running})

    def stored_job(self, job: int) -> StoredJob:
        """A collector on this host knows more than a state folder that cannot be written."""
        accounts = [each.stored for each in nearby.collectors(self._home.root, job)]
        self._disk.names(str(job))  # which makes an NFS client look again
        try:
            stored = super().stored_job(job)
        except NotFound:
            if not accounts:
                raise
            stored = accounts[0]
        for account in accounts:
            stored = merged(stored, account)
        return stored

    def steps_begun(self, job: int) -> tuple[int, int]:
        return (0, 0) if job in self._superseded else super().steps_begun(job)

    def job(self, job: int) -> Job:
        """The fabric tells of starts and ends. Slurm is asked about what no collector has seen."""
        first = job not in self._met
        self._met.add(job)
        now = time.time()
        try:
            stored = self.stored_job(job).job
        except NotFound:
            if first and job not in self._queue.last_listing().jobs and not self._disk.names(str(job)):
                return self._unrecorded(job, self._queue.listing_since(now - 1))
            return self._unrecorded(job, self._queue.listing())
        if standing.is_undecided(stored, now):
            listing = self._queue.listing(standing.next_question(stored, self._queue.last_listing()))
        else:
            listing = self._queue.listing(needed=stored.active and not self.end_is_watched(stored))
        if standing.is_superseded(stored, listing):
            self._superseded.add(job)
            return self._unrecorded(job, listing)
        self._superseded.discard(job)
        return standing.standing(stored, listing, now) or self._without_slurm(stored, listing)

    def end_is_watched(self, job: Job) -> bool:
        """Whether it has a collector that sees its end."""
        return job.kind != "salloc" and any(
            is_alive(each.process) is not False for each in self.collectors(job.id)
        )

    def _unrecorded(self, job: int, listing: Listing) -> Job:
        if (queued := listing.jobs.get(job)) and queued.active:
            return standing.unrecorded(queued)
        raise NotFound(f"no job {job} is known: `stepwire sacct` lists those that are kept")

    def _without_slurm(self, job: Job, listing: Listing) -> Job:
        if not standing.is_forgotten(job, listing):
            addresses = set(self._addresses(job.id))
            if (
                (addresses or job.state == "PENDING")
                if may_be_configured()
                else any(map(is_listening, addresses))
            ):
                return job
        exit = self._last_exit(job.id)
        return replace(job, state="FAILED" if exit.failed else "COMPLETED", exit=exit)

    def array_task(self, array: int, index: int) -> Job:
        for job in self.job_ids():
            try:
                member = self.stored_job(job).job.array if job >= array else None
                if member and (member.job, member.index) == (array, index) and (found := self.job(job)).array:
                    return found
            except NotFound:
                continue
        for queued in self._queue.listing_since(time.time() - 1).jobs.values():
            if (queued.array, queued.index) == (array, index):
                return self.job(queued.id)
        raise NotFound(f"task {index} of array {array} has not started, or is not known")

    def collectors(self, job: int) -> set[HubAddress]:
        """Those that serve the job as a whole, or run on this host."""
        here = {each.address for each in nearby.collectors(self._home.root, job)}
        address = read_address(self._home, job)
        if address and address.local not in (each.local for each in here):
            return here | {address}
        return here

    def all_collectors(self) -> list[HubAddress]:
        """Each once, in the order of their jobs. It asks Slurm nothing."""
        listing, found = self._queue.last_listing(), {}
        for job in self.job_ids():
            addresses = [each.address for each in nearby.collectors(self._home.root, job)]
            stored = read_job(self._home, job)
            if stored and stored.job.active and not standing.is_forgotten(stored.job, listing):
                addresses[:0] = self._addresses(job)
            found.update({each.remote: each for each in addresses})
        return list(found.values())

    def _addresses(self, job: int) -> list[HubAddress]:
        owners: list[StepKey | int] = [job, *super().steps(job)]
        return list(filter(None, (read_address(self._home, each) for each in owners)))

    def steps(self, job: int) -> list[StepKey]:
        if job in self._superseded:
            return []
        spooled = [key for address in self.collectors(job) for key in self._steps_at(address, job)]
        return sorted({*spooled, *super().steps(job)}, key=lambda key: (key.attempt, key.step))

    def _steps_at(self, address: HubAddress, job: int) -> set[StepKey]:
        listed, keys = self._spooled_steps.get(address, (-math.inf, set()))
        if time.monotonic() - listed > _RELIST_SECONDS:
            keys = set(
                filter(None, (step_in_folder(job, name) for name in self._spool(address).names(str(job))))
            )
            self._spooled_steps[address] = time.monotonic(), keys
        return keys

    def await_step(self, job: int, step: int) -> None:
        """A step that Slurm runs may not be visible here yet, if no collector can be asked for it."""

        def visible() -> bool:
            return any(key.step == step for key in self.steps(job))

        if visible() or read_address(self._home, job) or self.job(job).state != "RUNNING":
            return
        try:
            listed = run_real("squeue", "-h", "-s", "-j", str(job), "-o", "%i").split()
        except StepwireError:
            return
        deadline = time.monotonic() + _LATE_FILE_SECONDS
        while str(StepKey(job, step)) in listed and time.monotonic() < deadline:
            if visible() or not self.job(job).active:
                return
            time.sleep(0.2)

    def reader(self, key: StepKey) -> JournalReader:
        return JournalReader(JoinedFiles(self._disk, partial(self._spool_of, key)), key)

    def _spool_of(self, key: StepKey) -> SpoolReader | None:
        address = self.address(key)
        return self._spool(address) if address else None

    def _spool(self, address: HubAddress) -> SpoolReader:
        spool = self._spools[address] = self._spools.get(address) or SpoolReader(address)
        self._spools.move_to_end(address)
        if len(self._spools) > _CONNECTIONS:
            self._spools.popitem(last=False)[1].close()
        return spool

    def address(self, key: StepKey) -> HubAddress | None:
        """Of the step's collector, until the state folder has all of the step."""
        names = self._disk.names(key.folder)
        if "address" in names:
            address = read_address(self._home, key)
            # After a restart, a state folder in trouble still names the process that was killed.
            here = (each.address for each in nearby.collectors(self._home.root, key.job))
            return address and next((each for each in here if each.local == address.local), address)
        if Segment(0).name in names:
            return None
        return next((each for each in self.collectors(key.job) if self._spool(each).names(key.folder)), None)

    def contact(self, key: StepKey) -> Contact | None:
        address = self.address(key)
        return contact_of(address) if address else None

    def may_resume(self, key: StepKey) -> bool:
        """A killed collector comes back, so only the end of the job or of the attempt is final."""
        try:
            job = self.job(key.job)
            runs = job.active and job.attempt <= key.attempt and key.job not in self._superseded
        except NotFound:
            runs = False
        if runs and (self.address(key) or Segment(0).name not in self._disk.names(key.folder)):
            self._gone_since.pop(key, None)
            return True
        # Its last records may still be on their way to this host.
        return time.monotonic() - self._gone_since.setdefault(key, time.monotonic()) < _LATE_END_SECONDS

    def _last_exit(self, job: int) -> Exit:
        steps = self.steps(job)
        scripts = [step for step in steps if step.step == BATCH]
        try:
            outcome = self.state((scripts or steps)[-1]).outcome if steps else None
        except StepwireError:
            outcome = None
        return outcome.exit if outcome else Exit(code=1)
