"""A job that was started without Stepwire, as far as the growth of its output files tells of it."""

import os
import stat
import time
from contextlib import suppress

from stepwire.daemons.slurm.says.messages import Event, messages_in
from stepwire.schemas import limits
from stepwire.schemas.jobs import Job
from stepwire.schemas.progress import Progress

_READ_BYTES = 64 * limits.KIB


class PlainOutput:
    def __init__(self, job: Job) -> None:
        self.failed_tasks: set[int] = set()
        """Of which `srun` has spoken. Whoever deals with them clears this."""
        self.failed_after = self.failed_before = 0.0
        """The first of them failed between these times."""
        self._paths = [path for path in dict.fromkeys((job.stdout, job.stderr)) if path]
        self._sizes: dict[bytes, int] = {}
        self._progress = Progress()
        self._read_at = 0.0
        self._started = job.started_ns / 1e9
        self._progressed = time.monotonic()

    @property
    def written(self) -> int:
        return sum(self._sizes.values())

    @property
    def idle_seconds(self) -> float:
        """0 if there is no file to go by."""
        return time.monotonic() - self._progressed if self._sizes else 0

    def restart(self) -> None:
        self._progressed = time.monotonic()

    def read(self) -> None:
        began, changes = time.time(), []
        for path in self._paths:
            with suppress(OSError):
                changes.append(self._read(path))
        if changes and not self._read_at:  # by the file server's clock, which may be behind ours
            self._progressed -= max(0, began - max(self._started, *changes) - limits.SKEW_SECONDS)
        self._read_at = began

    def _read(self, path: bytes) -> float:
        """Returns the time of its last change. NFS looks anew at each opening."""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return 0
            known = self._sizes.get(path, 0)
            start = max(known if known <= status.st_size else 0, status.st_size - _READ_BYTES)
            gain = os.pread(file.fileno(), status.st_size - start, start)
        self._sizes[path] = start + len(gain)
        lines = gain.decode(errors="replace").splitlines()
        if self._progress.advances_file("", lines, is_output=True) or start != known:
            self.restart()
        for message in messages_in(gain, Event.TASKS_ENDED):
            if not self.failed_tasks:
                self.failed_after, self.failed_before = self._read_at, time.time()
            self.failed_tasks.update(message.tasks)
        return status.st_mtime
