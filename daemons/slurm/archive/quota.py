"""The total quota of a state folder that many collectors share, with no daemon to watch over it.

A survey of all journals is slow on NFS. So each survey leaves some room and notes how much, collectors
add what they write to a tally, and whoever finds the room used up makes the next survey.
"""

import math
import os
import threading
import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.host.home import Home
from stepwire.daemons.slurm import records
from stepwire.daemons.store.catalog import Catalog
from stepwire.daemons.store.retention import Retention, fair_share, measure
from stepwire.daemons.store.room import Refusal, Room, RoomGauge, within
from stepwire.daemons.store.trash import Trash
from stepwire.fabric.journal.disk import (
    LocalDisk,
    list_folder,
    open_private,
    read_file,
    read_stored,
    replace_file,
)
from stepwire.schemas import limits
from stepwire.schemas.errors import Malformed, StepwireError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.stored import Settings
from stepwire.schemas.wire import FileFormat

_ROOM_DIVISOR = 10
_TALLY_BYTES = 256 * limits.KIB
_SURVEY_SECONDS = 60.0
_URGENT_SURVEY_SECONDS = 2.0
_SHARE_SECONDS = 600.0
_VALID_SECONDS = 86400.0
_ABANDONED_SECONDS = 3600.0
_QUEUED_SECONDS = 30 * 86400.0


class Survey(Struct, frozen=True, kw_only=True):
    valid_until: float = 0
    used_bytes: int = 0
    finished_steps: int = 0
    share_bytes: int | None = None
    """The most that a running step may keep, if together they would pass the quota."""
    refusal: Refusal | None = None


_SURVEY: FileFormat[Survey] = FileFormat("survey", 1, Survey)
_TALLY: FileFormat[tuple[int, int]] = FileFormat("tally", 1, tuple[int, int])
"""The tally is a row of these: bytes written, and steps finished."""


class SharedQuota:
    """One collector's part. Its calls may block, but a survey has a thread of its own."""

    def __init__(self, home: Home, settings: Settings) -> None:
        self._home = home
        self._settings = settings
        self._survey_path, self._tally_path = f"{home.root}/survey", f"{home.root}/tally"
        self._survey = Survey()
        self._surveyor: threading.Thread | None = None
        self._bytes = self._steps = 0
        self._gauge = RoomGauge(home.root)
        self._refusal: Refusal | None = None
        self._used_bytes = 0
        self._surveyed = -math.inf
        self.room_bytes = 0
        """What all journals may take of the disk. Known after the first report."""

    @property
    def step_bytes(self) -> int:
        """What a running step may keep."""
        settings, share = self._settings, self._survey.share_bytes
        total_bytes = min(settings.total_quota_bytes, self.room_bytes)
        return min(settings.step_quota_bytes, total_bytes, total_bytes if share is None else share)

    @property
    def step_room_bytes(self) -> int:
        """The same, if it is the disk that is short and no setting."""
        is_short = self.room_bytes < self._settings.total_quota_bytes
        share = self._survey.share_bytes if is_short else None
        return min(self.room_bytes, self.room_bytes if share is None else share)

    @property
    def report_due(self) -> bool:
        total_bytes = min(self._settings.total_quota_bytes, self.room_bytes)
        lacks_survey = self._surveyor is None and time.time() > self._survey.valid_until
        due_bytes = 1 if lacks_survey else min(4 * limits.MIB, total_bytes // 64)
        return self._steps > 0 or self._bytes >= due_bytes

    def count(self, size_bytes: int = 0, finished_steps: int = 0) -> None:
        self._bytes += size_bytes
        self._steps += finished_steps

    def note_refusal(self) -> None:
        """A write has run into the user's quota."""
        self._refusal = self._gauge.refusal(min(self._used_bytes + self._bytes, self.room_bytes))

    def report(self) -> None:
        """Adds to the tally, learns the share, and starts a survey if one is due."""
        if self._bytes or self._steps:
            with suppress(OSError):  # on a full disk, a survey may be what makes room
                with open(self._tally_path, "ab", buffering=0, opener=open_private) as file:
                    file.write(_TALLY.dumps((self._bytes, self._steps)))
                self._bytes = self._steps = 0
        surveying = self._surveyor and self._surveyor.is_alive()
        if not surveying:
            self._survey = read_stored(_SURVEY, self._survey_path) or Survey()
        tally = read_file(self._tally_path) or b""
        size_bytes, steps = self._added(tally)
        self._used_bytes = self._survey.used_bytes + size_bytes
        refusals = filter(None, (self._refusal, self._survey.refusal))
        room = self._gauge.measure(self._used_bytes, max(refusals, key=lambda each: each.time, default=None))
        self.room_bytes = room.share(self._settings, self._used_bytes, time.time())
        settings, survey = within(self._settings, self.room_bytes), self._survey
        squeezed = survey.used_bytes > self.room_bytes + self.room_bytes // _ROOM_DIVISOR
        squeezed |= room.refusal != survey.refusal
        squeezed &= time.monotonic() - self._surveyed > _URGENT_SURVEY_SECONDS
        if not surveying and (
            squeezed
            or time.time() > survey.valid_until
            or len(tally) > _TALLY_BYTES
            or _exceeds(size_bytes, survey.used_bytes, settings.total_quota_bytes)
            or _exceeds(steps, survey.finished_steps, settings.kept_steps)
        ):
            try:
                os.unlink(self._tally_path)
            except FileNotFoundError:
                if not squeezed:
                    return  # another collector was faster, or nothing was written
            self._bytes = self._steps = 0
            self._surveyed = time.monotonic()
            self._surveyor = threading.Thread(target=self._sweep, args=[room], name="surveyor", daemon=True)
            self._surveyor.start()

    def close(self) -> None:
        for _ in range(2):  # a survey that is under way has not seen the last bytes
            self.report()
            if self._surveyor:
                self._surveyor.join()

    def _added(self, tally: bytes) -> tuple[int, int]:
        """Bytes and steps, since the last survey."""
        size_bytes, steps = self._bytes, self._steps
        for entry in tally.split(_TALLY.header)[1:]:
            with suppress(Malformed):  # NFS does not keep appends apart
                more_bytes, more_steps = _TALLY.loads(_TALLY.header + entry, self._tally_path)
                size_bytes, steps = size_bytes + more_bytes, steps + more_steps
        return size_bytes, steps

    def _sweep(self, room: Room) -> None:
        with suppress(OSError):  # if we are killed on the way, this runs out soon
            self._publish(replace(self._survey, valid_until=time.time() + _SURVEY_SECONDS))
        with suppress(OSError, StepwireError):
            trash = Trash(self._home.jobs)
            try:
                self._publish(sweep(self._home, self._settings, trash, room))
            finally:
                trash.close()

    def _publish(self, survey: Survey) -> None:
        self._survey = survey
        replace_file(self._survey_path, _SURVEY.dumps(survey))


def _exceeds(added: int, used: int, limit: int) -> bool:
    return added > max(limit - used, limit // _ROOM_DIVISOR)


def _modified(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0


def sweep(home: Home, settings: Settings, trash: Trash, room: Room) -> Survey:
    """Removes the oldest of what has finished, until a tenth of each limit is free."""
    catalog, now = Catalog(LocalDisk(home.jobs)), time.time()
    # Not by id: Slurm's ids come round.
    jobs = sorted(catalog.job_ids(), key=lambda job: _modified(f"{home.jobs}/{job}"))

    def is_served(owner: StepKey | int) -> bool:
        return now - _modified(records.address_path(home, owner)) < _ABANDONED_SECONDS

    def is_queued(job: int) -> bool:
        stored = records.read_job(home, job)
        may_start = stored and stored.job.state == "PENDING"
        return bool(may_start) and now - _modified(f"{home.jobs}/{job}") < _QUEUED_SECONDS

    steps = {job: catalog.steps(job) for job in jobs}
    running = {
        step: measure(f"{home.jobs}/{step.folder}")[1]
        for job in jobs
        for step in steps[job]
        if is_served(step)
    }
    busy_jobs = {step.job for step in running}
    fewest = within(settings, room.share(settings, 0, now)).kept_steps
    if len(jobs) > fewest - fewest // _ROOM_DIVISOR:  # only then are whole jobs removed
        busy_jobs |= {job for job in jobs if is_served(job) or is_queued(job)}
    retention = Retention(home.jobs, settings, trash)
    retention.survey(jobs, busy_jobs, set(running))

    running_bytes = sum(running.values())
    earlier = sorted((*measure(f"{home.earlier}/{name}"), name) for name in list_folder(home.earlier))
    earlier_bytes = sum(size for _, size, _ in earlier)
    used_bytes = running_bytes + retention.size_bytes + earlier_bytes
    settings = within(settings, room.share(settings, used_bytes, now))
    total_bytes = settings.total_quota_bytes - settings.total_quota_bytes // _ROOM_DIVISOR
    kept_steps = settings.kept_steps - settings.kept_steps // _ROOM_DIVISOR
    # A step that has just ended may have filled its share. The free tenth is not worth all of it.
    newest_bytes = running_bytes + retention.newest_bytes
    fits = newest_bytes <= settings.total_quota_bytes + settings.total_quota_bytes // _ROOM_DIVISOR
    kept_bytes = max(total_bytes, newest_bytes) if fits else total_bytes
    retention.settings = replace(settings, total_quota_bytes=kept_bytes, kept_steps=kept_steps)
    while earlier and (
        running_bytes + retention.size_bytes + earlier_bytes > total_bytes
        or retention.step_count + len(earlier) > kept_steps
    ):
        _, size, name = earlier.pop(0)
        trash.take(os.path.relpath(f"{home.earlier}/{name}", home.jobs), size)
        earlier_bytes -= size
    retention.enforce(running_bytes, jobs[-1] if jobs else 0)

    crowded = running_bytes > total_bytes - total_bytes // _ROOM_DIVISOR
    return Survey(
        valid_until=time.time() + (_SHARE_SECONDS if crowded else _VALID_SECONDS),
        used_bytes=min(running_bytes, total_bytes) + retention.size_bytes + earlier_bytes,
        finished_steps=retention.step_count + len(earlier),
        share_bytes=fair_share(list(running.values()), total_bytes) if crowded else None,
        refusal=room.refusal,
    )
