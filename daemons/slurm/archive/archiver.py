"""Copies a job's spool into the state folder, on a thread of its own: that folder may fail or hang."""

import copy
import errno
import os
import threading
import time
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from stepwire.daemons.host.home import Home
from stepwire.daemons.host.mounts import is_on_file_server
from stepwire.daemons.slurm import records
from stepwire.daemons.slurm.archive import local_collectors
from stepwire.daemons.slurm.archive.quota import SharedQuota
from stepwire.daemons.slurm.archive.reserve import give_up_reserve, keep_reserve
from stepwire.daemons.slurm.archive.reuse import ask_submission_time, claim_folder
from stepwire.daemons.slurm.archive.step_copy import StepCopy
from stepwire.daemons.slurm.clusters import StateFolder
from stepwire.daemons.slurm.records import HubAddress
from stepwire.fabric.journal.disk import make_private_folder, remove_file, replace_file
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.stored import Settings, StoredJob

_HANG_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_LONGEST_CHECK_SECONDS = 45.0
_MOST_CROWD_SECONDS = 120.0
_TOO_SLOW = "the state folder did not take the journal in time"
_DELETED = "the state folder was deleted"


class _Pace(NamedTuple):
    gather_seconds: float
    gather_bytes: int
    """A step's records are copied once they have waited so long, or are so many."""
    check_seconds: float
    retry_seconds: float
    seconds_per_step: float
    """What each further running step adds to the first two pauses."""


_ON_OWN_DISK = _Pace(0.2, 256 * 1024, 1.0, _RETRY_SECONDS, 0)
_ON_FILE_SERVER = _Pace(5.0, 2048 * 1024, _LONGEST_CHECK_SECONDS, 5.0, 4.0)
"""Under two calls a second. Viewers get the newest records from the collector."""


class _Step:
    """The caller sets `offered`, and the thread all else."""

    def __init__(self, key: StepKey) -> None:
        self.key = key
        self.offered: tuple[int, int | None] = (0, None)
        self.done: tuple[int, int | None] = (0, None)
        """The last offer that was served."""
        self.copied = 0
        self.complete = False
        self.copy: StepCopy | None = None
        self.address: HubAddress | None = None
        """What its address file holds."""
        self.counted_bytes = 0
        """Its size as the total quota knows it."""
        self.outage = ""
        """What has kept it behind."""


class Archiver:
    """No method blocks or touches the state folder, but for the bounded wait of `close`."""

    def __init__(self, spool: str, state: StateFolder, settings: Settings) -> None:
        self._spool = spool
        self._state = state
        self._settings = settings
        self.fd, self._news_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        """Readable once more has been copied."""
        self._steps: dict[StepKey, _Step] = {}
        self._given_up: set[StepKey] = set()
        """Steps whose addresses must go, or their followers would wait for the end of the job."""
        self._described: tuple[StoredJob, HubAddress] | None = None
        self._recorded: tuple[StoredJob, HubAddress] | None = None
        self._files: dict[str, bytes] = {}
        self._claimed = False
        self._pace = _ON_OWN_DISK
        self.step_room_bytes = 2**62
        """What the state folder's disk has for one step."""
        self._began = self._checked = time.monotonic()
        self._error = ""
        self._busy_since: float | None = None
        self._closing_until: float | None = None
        self._work, self._urgent, self._ending = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="archiver", daemon=True)
        self._thread.start()

    def collect(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.fd, 65536)

    def describe(self, job: StoredJob, address: HubAddress) -> None:
        self._described = copy.deepcopy(job), address
        local_collectors.announce(self._state, local_collectors.LocalCollector(job, address))
        self._wake_at_once()

    def keep_file(self, name: str, data: bytes) -> None:
        """For the job's folder. It goes with the next records, in its newest version."""
        self._files[name] = data
        self._work.set()

    def offer(self, step: StepKey, end: int, sealed_at: int | None = None) -> None:
        """The spool has records up to `end`. `sealed_at` is where the end record begins."""
        known = self._steps.get(step) or self._steps.setdefault(step, _Step(step))
        if known.offered == (end, sealed_at):
            return
        known.offered = end, sealed_at
        if sealed_at is not None:
            self._ending.set()
        if sealed_at is not None or not known.copied or end - known.copied >= self._pace.gather_bytes:
            self._wake_at_once()
        elif not self._work.is_set():
            self._work.set()

    def copied(self, step: StepKey) -> int:
        """The position before which the spool is no longer needed."""
        return known.copied if (known := self._steps.get(step)) else 0

    def complete(self, step: StepKey) -> bool:
        return known.complete if (known := self._steps.get(step)) else False

    def forget(self, step: StepKey) -> None:
        if (known := self._steps.pop(step, None)) and known.copied and not known.complete:
            self._given_up.add(step)
            self._wake_at_once()

    @property
    def trouble(self) -> str:
        since = self._busy_since
        if since is not None and (seconds := time.monotonic() - since) > _HANG_SECONDS:
            return f"the state folder has not answered for {seconds:.0f} s"
        return self._error

    def close(self, seconds: float) -> None:
        """Writes what is pending, and removes the addresses."""
        if self._closing_until is None:
            self._closing_until = time.monotonic() + seconds
            self._ending.set()
            self._wake_at_once()
            self._thread.join(seconds)
            if self._described:
                local_collectors.withdraw(self._state, local_collectors.LocalCollector(*self._described))
            if not self._thread.is_alive():
                os.close(self.fd)
                os.close(self._news_fd)

    def _wake_at_once(self) -> None:
        for event in (self._urgent, self._work):
            if not event.is_set():
                event.set()

    # All that follows runs on the thread.

    @cached_property
    def _home(self) -> Home:
        return self._state.home(create=True)

    @cached_property
    def _quota(self) -> SharedQuota:
        return SharedQuota(self._home, self._settings)

    @property
    def _check_seconds(self) -> float:
        """Thousands of long jobs may share the file system."""
        seconds = self._pace.check_seconds + (time.monotonic() - self._began) / 20
        return min(_LONGEST_CHECK_SECONDS, seconds) + self._crowd_seconds

    @property
    def _crowd_seconds(self) -> float:
        """The script's own journal seldom grows beside those of its steps."""
        running = sum(not step.complete and step.key.step != BATCH for step in list(self._steps.values()))
        return min(_MOST_CROWD_SECONDS, max(0, running - 1) * self._pace.seconds_per_step)

    def _run(self) -> None:
        behind = False
        while True:
            if self._error:
                time.sleep(_RETRY_SECONDS)
                self._ending.wait(self._pace.retry_seconds - _RETRY_SECONDS)
            elif not behind and self._work.wait(self._check_seconds):
                self._urgent.wait(self._pace.gather_seconds + self._crowd_seconds)
            self._work.clear()
            self._urgent.clear()
            self._ending.clear()
            if (closing_until := self._closing_until) is not None:
                self._ending.set()
            self._busy_since = time.monotonic()
            try:
                behind = self._serve()
                if closing_until is not None and not behind:
                    self._remove_addresses()
                    self._quota.close()
                    return
                self._error = ""
            except (OSError, StepwireError) as error:
                self._fail(error)
                with suppress(OSError, StepwireError):
                    if (number := getattr(error, "errno", 0)) in (errno.ENOSPC, errno.EDQUOT):
                        self._give_way(refused=number == errno.EDQUOT)
                if closing_until is not None and time.monotonic() + 2 * _RETRY_SECONDS > closing_until:
                    with suppress(OSError):
                        self._remove_addresses()
                    return
            finally:
                self._busy_since = None
                with suppress(OSError):
                    os.write(self._news_fd, b".")

    def _give_way(self, *, refused: bool) -> None:
        """The job's own next write would fail too."""
        steps = list(self._steps.values())
        # Only after a step's end, or its tasks would take that room at once.
        if any(step.offered[1] is not None and not step.complete for step in steps):
            if give_up_reserve(self._home):
                self._ending.set()
        if refused:
            self._quota.note_refusal()
        self._quota.report()
        for step in steps:
            if step.copied and not step.complete:
                self._trim(StepCopy(self._spool, self._home, step.key, self._answered))

    def _trim(self, copy: StepCopy) -> None:
        copy.room_bytes = self.step_room_bytes = self._quota.step_room_bytes
        copy.trim(self._quota.step_bytes)

    def _fail(self, error: OSError | StepwireError) -> None:
        vanished = isinstance(error, FileNotFoundError) or getattr(error, "errno", 0) == errno.ESTALE
        why = (isinstance(error, OSError) and error.strerror) or str(error)
        self._error = _DELETED if vanished else f"the journal could not be written: {why}"
        self._start_over(self._error)

    def _start_over(self, outage: str) -> None:
        """Nothing that was known of the state folder is trusted any more."""
        self._recorded = None
        if outage == _DELETED:
            with suppress(OSError):  # so that the folder is this cluster's again
                make_private_folder(self._home.root)
                self._state.home(create=True)
        for step in list(self._steps.values()):
            step.outage = _DELETED if _DELETED in (outage, step.outage) else outage
            step.copy, step.address, step.done = None, None, (0, None)

    def _answered(self, size_bytes: int = 0) -> None:
        now = time.monotonic()
        if self._busy_since is not None and (seconds := now - self._busy_since) > _HANG_SECONDS:
            for step in list(self._steps.values()):
                step.outage = step.outage or f"the state folder did not answer for {seconds:.0f} s"
        self._busy_since = now

    def _serve(self) -> bool:
        """One turn for each step. Returns whether more is waiting."""
        described = self._described
        if described is None:
            return False
        stored, address = described
        if not self._claimed:
            self._pace = _ON_FILE_SERVER if is_on_file_server(self._home.root) else _ON_OWN_DISK
            claim_folder(self._home, stored, self._ask_slurm)
            self._claimed = True
        if not self._quota.room_bytes:
            self._quota.report()
            if self._pace is _ON_FILE_SERVER:
                keep_reserve(self._home, self._quota.room_bytes)
        self._answered()
        self._check(stored)
        if self._recorded is None or stored.job.active:
            self._record(stored, address)
        for key in list(self._given_up):
            remove_file(records.address_path(self._home, key))
            self._given_up.remove(key)
        waiting = [step for step in list(self._steps.values()) if step.offered != step.done]
        behind = sum(self._serve_step(step, address) for step in waiting) > 0
        for name in list(self._files):
            with suppress(OSError):  # the journal needs the room more
                replace_file(f"{self._home.jobs}/{stored.job.id}/{name}", self._files.pop(name))
            self._answered()
        if not behind:
            self._record(stored, address)  # a job's end is recorded after its output
        if self._quota.report_due:
            self._quota.report()
        return behind

    def _ask_slurm(self, job: int) -> int | None:
        self._busy_since = None  # a slow controller says nothing about the state folder
        submitted = ask_submission_time(job)
        self._answered()
        return submitted

    def _check(self, stored: StoredJob) -> None:
        """Notices a deletion while nothing is written, and a change that another collector has undone."""
        if self._recorded and (
            self._closing_until or time.monotonic() - self._checked >= self._check_seconds
        ):
            self._checked = time.monotonic()
            running = [step for step in list(self._steps.values()) if step.address]
            try:
                os.stat(f"{self._home.jobs}/{stored.job.id}/job")
                # A survey takes an address that nobody has touched for long as a dead collector's.
                if stored.job.kind != "salloc":
                    os.utime(records.address_path(self._home, stored.job.id))
                for step in running:
                    os.utime(records.address_path(self._home, step.key))
            except FileNotFoundError:
                self._start_over(_DELETED)
                return
            records.update_job(self._home, self._recorded[0])
            self._quota.report()
            for step in running:
                self._apply_quota(step)

    def _apply_quota(self, step: _Step) -> None:
        """Only growth counts: a step that stays at its quota causes no survey."""
        if step.copy:
            quota_bytes = self._quota.step_bytes
            self._trim(step.copy)
            size = step.copy.size_bytes
            self._quota.count(max(0, size - step.counted_bytes))
            step.counted_bytes = max(size, min(step.counted_bytes, quota_bytes))

    def _record(self, stored: StoredJob, address: HubAddress) -> None:
        if (stored, address) != self._recorded:
            if self._recorded and not os.path.isdir(f"{self._home.jobs}/{stored.job.id}"):
                self._start_over(_DELETED)
                self._work.set()
            records.update_job(self._home, stored)
            if stored.job.kind != "salloc" and not (self._recorded and self._recorded[1] == address):
                records.write_address(self._home, stored.job.id, address)
            self._recorded = stored, address
            self._answered()

    def _serve_step(self, step: _Step, address: HubAddress) -> bool:
        end, sealed_at = offered = step.offered
        if step.copy is None:
            step.copy = StepCopy(self._spool, self._home, step.key, self._answered)
        copy = step.copy
        copy.room_bytes = self.step_room_bytes = self._quota.step_room_bytes
        if step.address != address:
            records.write_address(self._home, step.key, address)
            step.address = address
        stop, outage = end if sealed_at is None else sealed_at, step.outage or _TOO_SLOW
        if reached := copy.copy_next(stop, outage):
            copy.compress(ended=False)
            self._apply_quota(step)
            step.copied = reached
            if reached < stop:
                return True
        if sealed_at is not None:
            copy.sync()
            while copy.copy_next(end, outage, ended=True):
                pass
            copy.copy_end(sealed_at, end)
            copy.compress(ended=True)
            remove_file(records.address_path(self._home, step.key))
            self._quota.count(finished_steps=1)
            step.address, step.complete = None, True
        step.done, step.copied, step.outage = offered, end, ""
        self._answered()
        return False

    def _remove_addresses(self) -> None:
        if self._described:
            stored, address = self._described
            steps = [step.key for step in list(self._steps.values()) if not step.complete]
            owners: list[StepKey | int] = [*steps, stored.job.id]
            for owner in owners:
                if records.read_address(self._home, owner) == address:  # a later attempt's stays
                    remove_file(records.address_path(self._home, owner))
