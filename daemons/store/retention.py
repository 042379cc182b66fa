"""Keeping the folder of all jobs within its quota, by removing the oldest of what has finished."""

import os
from contextlib import suppress

from stepwire.daemons.store.catalog import FINGERPRINTS_FILE, Catalog
from stepwire.daemons.store.trash import Trash
from stepwire.fabric.journal.disk import LocalDisk, list_folder, replace_file
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import StepKey, step_in_folder
from stepwire.schemas.privacy import Privacy
from stepwire.schemas.stored import FINGERPRINTS_FORMAT, Settings

REMOVAL_MARK = "removed."
"""With an attempt's number, an empty file in a job's folder: steps of that attempt were removed."""
_KEPT_FINGERPRINT_SETS = 128


def measure(folder: str) -> tuple[float, int]:
    """When a file in a folder was last written, and the size of all."""
    files = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a running step's files come and go
                files.append(os.stat(f"{parent}/{name}"))
    return max((each.st_mtime for each in files), default=0), sum(each.st_size for each in files)


def fair_share(sizes: list[int], total: int) -> int:
    """The most that one running step may keep, if smaller ones keep all they have."""
    share = total
    for index, size in enumerate(sorted(sizes)):
        share = total // (len(sizes) - index)
        if size > share:
            break
        total -= size
    return share


class Retention:
    """Knows only steps and jobs that nothing needs any more."""

    def __init__(self, root: str, settings: Settings, trash: Trash) -> None:
        self._root = root
        self._trash = trash
        self.settings = settings
        self._steps: dict[StepKey, int] = {}
        self._jobs: dict[int, None] = {}
        self.size_bytes = 0

    @property
    def step_count(self) -> int:
        return len(self._steps)

    def newest_steps(self, count: int) -> list[StepKey]:
        return list(self._steps)[-count:]

    @property
    def newest_bytes(self) -> int:
        return next(reversed(self._steps.values()), 0)

    def survey(self, job_ids: list[int], busy_jobs: set[int], busy_steps: set[StepKey]) -> None:
        found = []
        for job in job_ids:
            if job not in busy_jobs:
                self.add_job(job)
            for name in list_folder(f"{self._root}/{job}"):
                if (key := step_in_folder(job, name)) and key not in busy_steps:
                    found.append((*measure(f"{self._root}/{key.folder}"), key))
        for _, size, key in sorted(found):
            self.add_step(key, size)

    def add_step(self, key: StepKey, size_bytes: int) -> None:
        self.size_bytes += size_bytes - self._steps.pop(key, 0)
        self._steps[key] = size_bytes

    def resize_step(self, key: StepKey, size_bytes: int) -> None:
        """It keeps its place in the order of removal."""
        if key in self._steps:
            self.size_bytes += size_bytes - self._steps[key]
            self._steps[key] = size_bytes

    def add_job(self, job: int) -> None:
        self._jobs[job] = None

    def enforce(self, active_bytes: int, newest_job: int) -> None:
        """The newest job stays: it carries the id count."""
        room = self.settings.total_quota_bytes - active_bytes
        while self._steps and (self.size_bytes > room or len(self._steps) > self.settings.kept_steps):
            key = next(iter(self._steps))
            fingerprints = self._fingerprints_with(key)
            marked = self._mark(key, fingerprints)
            self._trash.take(key.folder, self._forget(key))
            if not marked:  # a full disk has room for that only now
                self._mark(key, fingerprints)
        while len(self._jobs) > self.settings.kept_steps:
            job = next(job for job in self._jobs if job != newest_job)
            del self._jobs[job]
            steps = (step_in_folder(job, name) for name in list_folder(f"{self._root}/{job}"))
            self._trash.take(str(job), sum(self._forget(step) for step in steps if step))

    def _fingerprints_with(self, key: StepKey) -> list[Privacy]:
        """A report must still mask the job's own file. Empty if the step adds nothing."""
        catalog = Catalog(LocalDisk(self._root))
        with suppress(StepwireError, OSError):
            privacy = catalog.reader(key).state_at(0)[0].info.privacy
            own = Privacy(salt=privacy.salt, secrets=privacy.secrets)
            if own.secrets and own not in (kept := catalog.removed_fingerprints(key.job)):
                return [*kept, own][-_KEPT_FINGERPRINT_SETS:]
        return []

    def _mark(self, key: StepKey, fingerprints: list[Privacy]) -> bool:
        try:
            os.close(os.open(f"{self._root}/{key.job}/{REMOVAL_MARK}{key.attempt}", os.O_CREAT, 0o600))
            if fingerprints:
                path = f"{self._root}/{key.job}/{FINGERPRINTS_FILE}"
                replace_file(path, FINGERPRINTS_FORMAT.dumps(fingerprints))
        except OSError:
            return False
        return True

    def _forget(self, key: StepKey) -> int:
        size_bytes = self._steps.pop(key, 0)
        self.size_bytes -= size_bytes
        return size_bytes
