"""Jobs of a real Slurm: journals from the shared folder, and the newest records from their collectors."""

import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from stepwire.daemons.host.mounts import is_on_file_server
from stepwire.daemons.host.processes import is_alive
from stepwire.daemons.slurm.archive import local_collectors
from stepwire.daemons.slurm.archive.reuse import postdates
from stepwire.daemons.slurm.clusters import StateFolder
from stepwire.daemons.slurm.records import HubAddress, merged, read_address, read_job
from stepwire.daemons.slurm.says.listings import SQUEUE_STEPS, Queued, steps_in_queue
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Segment
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import Malformed, NotFound, StepwireError
from stepwire.schemas.ids import BATCH, STDERR, STDOUT, StepKey, step_in_folder
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.limits import SKEW_SECONDS
from stepwire.schemas.steps import Outcome
from stepwire.schemas.stored import StoredJob
from stepwire.srun.backends.slurm.job_state import reconciling
from stepwire.srun.backends.slurm.job_state.kept_facts import Facts, facts_of, kept_facts
from stepwire.srun.backends.slurm.job_state.queue import Listing, run_real, shared_queue
from stepwire.srun.backends.slurm.job_state.served import ServedJob
from stepwire.srun.backends.slurm.job_state.spool import JoinedFiles, SpoolReader, contact_of, is_listening
from stepwire.srun.logfiles.catalog import CatalogWithFiles
from stepwire.srun.logfiles.inputs import LogInput
from stepwire.srun.logfiles.journals import FileJournals
from stepwire.srun.site import may_be_configured

_LATE_FILE_SECONDS = 60.0
_LATE_END_SECONDS = 3.0
_RELIST_SECONDS = 2.0
_CONNECTIONS = 32
_LONGEST_PAUSE_SECONDS = 6.0
_ASK_SECONDS = 0.1
_LOOK_SECONDS, _SERVER_LOOK_SECONDS = 0.2, 10.0
"""How often a job's collector is asked for news, and how often the state folder is meanwhile."""
_ACCOUNTING_QUESTIONS = 8
_NO_TRACE = "it was cancelled before it started, or Slurm has forgotten it"


class SlurmCatalog(CatalogWithFiles):
    patience_seconds = math.inf
    """A collector may stand still for as long as its job does."""

    def __init__(self, state: StateFolder) -> None:
        self._state = state
        self._home = home = state.home()
        self._on_file_server = is_on_file_server(home.root)
        self._served: dict[int, ServedJob] = {}
        self._ahead: dict[int, tuple[float, float]] = {}
        self._disk = LocalDisk(home.jobs)
        self._queue = shared_queue()
        self._spools: OrderedDict[HubAddress, SpoolReader] = OrderedDict()
        self._spooled_steps: dict[HubAddress, tuple[float, set[StepKey]]] = {}
        self._gone_since: dict[StepKey, float] = {}
        self._superseded: set[int] = set()
        self._met: set[int] = set()
        self._facts = kept_facts(home.root)
        self._arrays: dict[int, int] = {}
        self._log_files: dict[int, FileJournals] = {}
        self._journalled: set[int] = set()
        self._accounted: set[int] = set()
        super().__init__(self._disk)

    def known_ids(self, ended: bool = False) -> list[int]:
        """With the jobs that were started without Stepwire, or have not started yet.

        `ended` adds those that only Slurm still remembers.
        """
        listing = self._queue.listing()
        known = {each.id for each in listing.jobs.values() if each.active or (ended and each.is_batch)}
        for head in self._facts.heads():
            known.update(job for job, each in self._facts.get(head, listing).jobs.items() if each.is_batch)
        return sorted({*known, *self.job_ids()})

    def listed_activity(self) -> dict[int, bool]:
        """Whether each job of the shared listing is active."""
        return {job: each.active for job, each in self._queue.listing(needed=False).jobs.items()}

    def listed_steps(self, job: int) -> list[tuple[int, int, int]]:
        """A call of its own: the number, the start in seconds and the count of tasks of each that runs."""
        with suppress(StepwireError):
            return steps_in_queue(run_real("squeue", "-h", "-s", "-j", str(job), "-o", SQUEUE_STEPS))
        return []

    def job_ids(self) -> list[int]:
        running = (each.stored.job.id for each in local_collectors.collectors(self._state))
        return sorted({*super().job_ids(), *running})

    def stored_job(self, job: int) -> StoredJob:
        served = self._serving(job)
        return served.stored if served else self._kept_job(job)

    def _serving(self, job: int) -> ServedJob | None:
        """Once a step of the job has been read from its collector, and for as long as that answers."""
        served = self._served.get(job)
        seconds = min(_RELIST_SECONDS, _ASK_SECONDS * len(self._served))
        if served and not served.answers(partial(self._spool, served.address), seconds):
            if not is_listening(served.address):
                del self._served[job]
            return None
        return served

    def _kept_job(self, job: int) -> StoredJob:
        """A collector on this host knows more than a state folder that cannot be written."""
        accounts = [each.stored for each in local_collectors.collectors(self._state, job)]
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
        found = self._job(job)
        if found.reason == reconciling.FORGOTTEN and job not in self._accounted:
            # Answers are kept, so the next list gets further.
            if len(self._accounted) < _ACCOUNTING_QUESTIONS:
                self._accounted.add(job)
                self._ask_accounting(job)
                return self._job(job)
        return found

    def job_as_of_now(self, job: int) -> Job:
        if may_be_configured():
            self._queue.listing_since(time.time())
        return self.job(job)

    def _job(self, job: int) -> Job:
        first = job not in self._met
        self._met.add(job)
        now = time.time()
        try:
            stored = self.stored_job(job).job
        except NotFound:
            last = self._queue.last_listing()
            if first and not (self._entry(job, last) or self._disk.names(str(job))):
                if job not in (listing := self._queue.listing_since(now)).jobs:
                    self._ask_accounting(job)
                return self._unrecorded(job, listing)
            return self._unrecorded(job, self._queue.listing())
        ahead = self._seconds_ahead(stored)
        if reconciling.is_undecided(stored, now := now + ahead):
            since = reconciling.next_question(stored, self._queue.last_listing().later_by(ahead))
            listing = self._queue.listing(since and since - ahead)
        else:
            listing = self._queue.listing(needed=stored.active and not self.end_is_watched(stored))
        head = stored.array.job if stored.array else self._facts.head_of(job, listing)
        facts, listing = self._facts.get(head, listing), listing.later_by(ahead)
        kept = facts.jobs.get(job)
        if kept and postdates(stored, kept.ended_seconds):
            kept, facts = None, Facts()  # of an earlier job with this id
        if kept and not kept.active and job not in listing.jobs and kept.attempt >= stored.attempt:
            listing = Listing(now, {job: kept})
        if reconciling.is_superseded(stored, listing):
            self._superseded.add(job)
            return self._unrecorded(job, listing)
        self._superseded.discard(job)
        found = reconciling.reconciled(stored, listing, now) or self._without_slurm(stored, listing)
        if reconciling.needs_last_word(found) and not reconciling.current_entry(stored, listing):
            found = reconciling.by_last_word(found, self.last_lines(StepKey(job, BATCH, found.attempt)))
        if kept and kept.attempt >= found.attempt:
            found = reconciling.with_facts(found, kept)
            # A collector that is still here may be waiting for a state folder that hangs.
            if not (found.active or local_collectors.collectors(self._state, job)):
                self._facts.save(head)
        return self._completed(found, facts)

    def _seconds_ahead(self, job: Job) -> float:
        """A record was written before we read it. If it says otherwise, its host's clock is ahead."""
        changed = reconciling.changed_at(job)
        if self._ahead.get(job.id, (0, 0))[0] != changed:
            self._ahead[job.id] = changed, max(0, changed - time.time())
        return self._ahead[job.id][1]

    def end_is_watched(self, job: Job) -> bool:
        """Whether it has a collector that sees its end."""
        return job.kind != "salloc" and any(
            is_alive(each.process) is not False for each in self.collectors(job.id)
        )

    def _entry(self, job: int, listing: Listing) -> Queued | None:
        kept = self._facts.get(self._facts.head_of(job, listing), listing).jobs.get(job)
        return listing.jobs.get(job, kept)

    def _ask_accounting(self, job: int) -> None:
        from stepwire.srun.backends.slurm.job_state.accounting import ask_accounting, with_end

        if may_be_configured() and (entries := ask_accounting(job)):
            head = entries[0].array
            seen = self._facts.get(head, self._queue.last_listing()).jobs
            ends = [with_end(seen[each.id], each) if each.id in seen else each for each in entries]
            self._facts.add(head, facts_of(ends))

    def _unrecorded(self, job: int, listing: Listing) -> Job:
        queued = self._entry(job, listing)
        if not (
            queued and (queued.is_batch or queued.array != job or (queued.active and job in listing.jobs))
        ):
            first = self._state.root
            if os.path.realpath(first) != self._home.root and os.path.isdir(f"{first}/jobs/{job}"):
                raise NotFound(
                    f"job {job} is stored for another cluster: to read it, set STEPWIRE_CLUSTER=''"
                )
            raise NotFound(f"no job {job} is known: `stepwire jobs` lists the jobs")
        found, head = reconciling.unrecorded(queued), self._facts.head_of(job, listing)
        # A controller that does not answer has not forgotten it.
        if found.active and job not in listing.jobs and (listing.asked or not may_be_configured()):
            found = replace(found, state=UNKNOWN, reason=reconciling.FORGOTTEN)
        if queued.is_batch and not (found.active and self._disk.names(str(head))):
            self._facts.save(head)
        return self._completed(found, self._facts.get(head, listing))

    @staticmethod
    def _completed(job: Job, facts: Facts) -> Job:
        if job.time_limit_seconds:  # whole seconds, as Slurm gives them
            job = replace(job, time_limit_seconds=round(job.time_limit_seconds))
        if job.array and len(facts.indexes) > job.array.count:
            return reconciling.as_member(job, job.array.job, job.array.index, facts.indexes)
        return job

    def _without_slurm(self, job: Job, listing: Listing) -> Job:
        """Where a host's clock is behind, a listing from before its job seems to have forgotten that."""
        if self._serving(job.id):
            return job
        addresses = set(self._addresses(job.id))
        if may_be_configured() and not reconciling.is_forgotten(job, listing):
            if addresses or job.state == "PENDING":
                return job
        elif not may_be_configured() or reconciling.changed_at(job) > listing.asked - SKEW_SECONDS:
            if any(map(is_listening, addresses)):
                return job
        if (outcome := self._last_outcome(job)) and outcome.state != "REQUEUED":
            return replace(job, state=outcome.state, exit=outcome.exit, reason=outcome.reason)
        return replace(job, state=UNKNOWN, reason=reconciling.FORGOTTEN)

    def array_jobs(self, array: int, known: Collection[int] = ()) -> list[Job]:
        """Those that have an id: the array's own stands for all that have not started."""
        ids = {array, *self._facts.get(array, self._queue.last_listing()).jobs}
        for job in self.job_ids():
            if job > array and job not in self._arrays:
                with suppress(NotFound, Malformed):
                    member = self.stored_job(job).job.array
                    self._arrays[job] = member.job if member else 0
        ids.update(job for job, head in self._arrays.items() if head == array)
        found = []
        for job in sorted(ids.difference(known)):
            with suppress(NotFound, Malformed):
                found.append(self.job(job))
        return [job for job in found if job.array and job.array.job == array]

    def array_members(self, array: int) -> list[Job]:
        """By index. As in Slurm, those that have not started have the array's id."""
        jobs = self.array_jobs(array)
        members = {job.array.index: job for job in jobs if job.array and not is_unstarted(job)}
        if not (jobs and (shape := max((job.array for job in jobs if job.array), key=lambda a: a.count))):
            return []
        listing = self._queue.last_listing()
        if self._facts.get(array, listing).waiting.difference(members):
            listing = self._queue.listing()
        facts = self._facts.get(array, listing)
        regular = range(shape.lowest, shape.highest + 1, shape.stride or 1)
        indexes = facts.indexes.union(regular if len(regular) == shape.count else ())
        own, entry = jobs[0], facts.jobs.get(array)
        waiting = set(entry.indexes) if entry else indexes
        if not is_unstarted(own):  # the listing may be older than the array's last start
            own = reconciling.unrecorded(entry) if entry and array in listing.jobs else own
            waiting = waiting if is_unstarted(own) else set()
        traceless = Job(
            id=array, name=own.name, user=own.user, kind=own.kind, state=UNKNOWN, reason=_NO_TRACE
        )
        cancelled = replace(traceless, state="CANCELLED", reason="")
        for index in indexes - members.keys():
            member = cancelled if index in facts.cancelled else own if index in waiting else traceless
            members[index] = replace(member, array=replace(shape, index=index))
        self._facts.save(array)
        return [members[index] for index in sorted(members)]

    def array_task(self, array: int, index: int) -> Job:
        for member in self.array_members(array):
            if member.array and member.array.index == index:
                return member
        raise NotFound(f"job {array} has no array task {index}: `stepwire jobs` lists the jobs")

    def expect_journals(self, job: int) -> None:
        """A job that Stepwire did not submit may still run `stepwire srun`."""
        self._journalled.add(job)

    def log_files(self, job: int) -> FileJournals | None:
        """Of a batch job that ran without Stepwire."""
        if job in self._log_files or job in self._journalled:
            return self._log_files.get(job)
        if self._has_record(job):
            return None
        try:
            found = self.job(job)
        except NotFound:
            return None
        if not (found.started_ns and found.stdout):
            return None
        if found.active and found.array and self._has_record(found.array.job):
            return None  # its collector is only starting
        paths = {found.stderr: STDERR, found.stdout: STDOUT}
        inputs = [LogInput(path, paths[path], awaited=True) for path in sorted(paths, key=paths.__getitem__)]
        siblings = found.array.count if found.array else 1
        self._log_files[job] = FileJournals(
            job, found.attempt, [inputs], partial(self._end, job), siblings, found.name
        )
        return self._log_files[job]

    def _has_record(self, job: int) -> bool:
        if job in self._superseded:
            return False
        return bool(
            self._serving(job) or self._disk.names(str(job)) or local_collectors.collectors(self._state, job)
        )

    def _end(self, job: int) -> Outcome | None:
        found = self.job(job)
        if found.active:
            return None
        ended_ns = found.ended_ns or time.time_ns()
        return Outcome(state=found.state, exit=found.exit, ended_ns=ended_ns, reason=found.reason)

    def collectors(self, job: int) -> set[HubAddress]:
        """Those that serve the job as a whole, or run on this host."""
        if (served := self._serving(job)) and (served.leads or served.stored.job.kind == "salloc"):
            return {served.address}
        here = {each.address for each in local_collectors.collectors(self._state, job)}
        address = read_address(self._home, job)
        if address and address.local not in (each.local for each in here):
            return here | {address}
        return here

    def all_collectors(self) -> list[HubAddress]:
        """Each once, in the order of their jobs. It asks Slurm nothing."""
        listing, found = self._queue.last_listing(), {}
        for job in self.job_ids():
            addresses = [each.address for each in local_collectors.collectors(self._state, job)]
            stored = read_job(self._home, job)
            if stored and stored.job.active and not reconciling.is_forgotten(stored.job, listing):
                addresses[:0] = self._addresses(job)
            found.update({each.remote: each for each in addresses})
        return list(found.values())

    def _addresses(self, job: int) -> list[HubAddress]:
        owners: list[StepKey | int] = [job, *super().steps(job)]
        return list(filter(None, (read_address(self._home, each) for each in owners)))

    def steps(self, job: int) -> list[StepKey]:
        if files := self.log_files(job):
            return files.steps()
        if job in self._superseded:
            return []
        if served := self._serving(job):
            seconds = _SERVER_LOOK_SECONDS if self._on_file_server else _LOOK_SECONDS
            keys = served.steps(seconds * len(self._served))
        else:
            keys = {key for address in self.collectors(job) for key in self._steps_at(address, job)}
            keys.update(super().steps(job))
        return sorted(keys, key=lambda key: (key.attempt, key.step))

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
        self.expect_journals(job)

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

    def _open(self, key: StepKey) -> JournalReader:
        if key.job in self._log_files:
            return self._log_files[key.job].reader(key)
        return JournalReader(JoinedFiles(self._disk, partial(self._spool_of, key)), key)

    def _spool_of(self, key: StepKey) -> Callable[[], SpoolReader] | None:
        address = self.address(key)
        return partial(self._spool, address) if address else None

    def _spool(self, address: HubAddress) -> SpoolReader:
        spool = self._spools[address] = self._spools.get(address) or SpoolReader(address)
        self._spools.move_to_end(address)
        if len(self._spools) > _CONNECTIONS:
            self._spools.popitem(last=False)[1].close()
        return spool

    def address(self, key: StepKey) -> HubAddress | None:
        """Of the step's collector, at least until the state folder has all of the step."""
        served = self._serving(key.job)
        if served and key in served.spooled:
            return served.address
        address = self._noted_address(key)
        if address and not (served and (served.leads or served.address == address)):
            with suppress(NotFound, Malformed):
                self._served[key.job] = ServedJob(address, partial(self._look_at, key.job))
        return address

    def _look_at(self, job: int) -> tuple[StoredJob, list[StepKey]]:
        """Any thread may call this."""
        return self._kept_job(job), super().steps(job)

    def _noted_address(self, key: StepKey) -> HubAddress | None:
        names = self._disk.names(key.folder)
        if "address" in names:
            address = read_address(self._home, key)
            # After a restart, a state folder in trouble still names the process that was killed.
            here = (each.address for each in local_collectors.collectors(self._state, key.job))
            return address and next((each for each in here if each.local == address.local), address)
        if Segment(0).name in names:
            return None
        return next((each for each in self.collectors(key.job) if self._spool(each).names(key.folder)), None)

    def contact(self, key: StepKey) -> Contact | None:
        address = None if key.job in self._log_files else self.address(key)
        return contact_of(address) if address else None

    def now_ns(self, key: StepKey) -> int:
        address = None if key.job in self._log_files else self.address(key)
        return (
            super().now_ns(key)
            if address and (self._serving(key.job) or is_listening(address))
            else time.time_ns()
        )

    def may_grow(self, job: int) -> bool:
        return super().may_grow(job) or bool((served := self._serving(job)) and not served.settled)

    def pause_seconds(self, job: int, waited_seconds: float) -> float:
        is_costly = self._on_file_server and job not in self._served and job not in self._log_files
        return min(_LONGEST_PAUSE_SECONDS, waited_seconds / 4) if is_costly else 0

    def may_resume(self, key: StepKey) -> bool:
        """A killed collector comes back, so only the end of the job or of the attempt is final."""
        if key.job in self._log_files:
            return True  # their journals always get an end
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

    def _last_outcome(self, job: Job) -> Outcome | None:
        """Of the step whose end is the job's end."""
        steps = [step for step in self.steps(job.id) if step.step == BATCH or job.kind == "srun"]
        try:
            return self.state(steps[-1]).outcome if steps else None
        except StepwireError:
            return None


def is_unstarted(job: Job) -> bool:
    """Whether it is a member of an array that has no id of its own."""
    return job.array is not None and job.array.job == job.id and not job.started_ns
