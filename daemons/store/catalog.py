"""Stored jobs and steps, and the way to watch them. Needs no daemon for what has ended."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import suppress

from stepwire.fabric.journal.disk import Files
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.tail import find_tail
from stepwire.fabric.net.client import Client
from stepwire.fabric.net.watch import Watch
from stepwire.fabric.subscriber import Subscriber
from stepwire.schemas import limits
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import Malformed, NotFound, StepwireError
from stepwire.schemas.frames import Output
from stepwire.schemas.ids import StepKey, step_in_folder
from stepwire.schemas.jobs import Job
from stepwire.schemas.privacy import Privacy
from stepwire.schemas.steps import StepState
from stepwire.schemas.stored import FINGERPRINTS_FORMAT, JOB_FORMAT, StoredJob

Start = Callable[[JournalReader], Subscriber]
_JOB_READ_BYTES = 64 * limits.KIB
_LAST_LINES = 200
_CLOCK_SECONDS = 60.0
_CLOCK_PATIENCE_SECONDS = 1.5
FINGERPRINTS_FILE = "fingerprints"


class Screen:
    """What stands between a catalog's journals and their readers. This one changes nothing."""

    def reader(self, reader: JournalReader) -> JournalReader:
        return reader

    def text(self, data: bytes) -> bytes:
        """For output that is read in another way."""
        return data


class Catalog:
    """For one thread at a time."""

    patience_seconds = limits.LINK_PATIENCE_SECONDS
    screen = Screen()

    def __init__(
        self, files: Files, contact: Contact | None = None, revive: Callable[[], bool] = lambda: True
    ) -> None:
        """`revive` is asked while the hub is silent, and returns whether it may come back."""
        self.files = files
        self._contact = contact
        self._revive = revive
        self._offsets: dict[Contact, tuple[float, int]] = {}

    def job_ids(self) -> list[int]:
        return sorted(int(name) for name in self.files.names("") if name.isascii() and name.isdigit())

    def stored_job(self, job: int) -> StoredJob:
        path = f"{job}/job"
        data = self.files.read(path, 0, _JOB_READ_BYTES)
        if len(data) == _JOB_READ_BYTES:
            data = self.files.read(path, 0, limits.REQUEST_BYTES)
        if not data:
            raise NotFound(f"no job {job} is known: `stepwire jobs` lists those that are kept")
        return JOB_FORMAT.loads(data, path)

    def job(self, job: int) -> Job:
        return self.stored_job(job).job

    def job_as_of_now(self, job: int) -> Job:
        """With what its scheduler has only just changed. That may take a wait."""
        return self.job(job)

    def array_task(self, array: int, index: int) -> Job:
        first = self.job(array).array
        ids = range(array, array + first.count) if first and first.job == array else range(0)
        guess = array + (index - first.lowest) // first.stride if first else 0
        for job in (guess, *ids):
            if job in ids and (found := self.job(job)).array and found.array.index == index:
                return found
        raise NotFound(f"job {array} has no array task {index}: `stepwire jobs` lists its tasks")

    def steps(self, job: int) -> list[StepKey]:
        """Of all attempts, oldest first."""
        keys = (step_in_folder(job, name) for name in self.files.names(str(job)))
        return sorted(filter(None, keys), key=lambda key: (key.attempt, key.step))

    def steps_begun(self, job: int) -> tuple[int, int]:
        """The newest attempt on record, and how many step numbers it has used."""
        try:
            stored = self.stored_job(job)
        except NotFound:
            return 0, 0
        return stored.job.attempt, stored.next_step

    def removed_fingerprints(self, job: int) -> list[Privacy]:
        """Those of the steps that retention has removed."""
        path = f"{job}/{FINGERPRINTS_FILE}"
        if FINGERPRINTS_FILE not in self.files.names(str(job)):
            return []
        return FINGERPRINTS_FORMAT.loads(self.files.read(path, 0, limits.REQUEST_BYTES), path)

    def await_step(self, job: int, step: int) -> None:
        """Waits for a step that is known to run, where its files can show up late."""

    def behind(self, screen: Screen) -> "Catalog":
        screened = copy.copy(self)
        screened.screen = screen
        return screened

    def reader(self, key: StepKey) -> JournalReader:
        return self.screen.reader(self._open(key))

    def _open(self, key: StepKey) -> JournalReader:
        return JournalReader(self.files, key)

    def state(self, key: StepKey) -> StepState:
        return self.reader(key).state_at()[0]

    def last_lines(self, key: StepKey) -> bytes:
        try:
            reader = self.reader(key)
            subscriber = Subscriber(reader, find_tail(reader, _LAST_LINES))
            items = [item for delivery in iter(subscriber.take, None) for item in delivery.items]
        except StepwireError:
            return b""
        return b"".join(item.data for item in items if isinstance(item, Output))

    def contact(self, key: StepKey) -> Contact | None:
        return self._contact

    def now_ns(self, key: StepKey) -> int:
        """By the clock of a running step's journal. If its collector does not answer, by this host's."""
        contact = self.contact(key)
        if contact is None or not contact.remote:
            return time.time_ns()
        measured, offset_ns = self._offsets.get(contact, (-math.inf, 0))
        if time.monotonic() - measured > _CLOCK_SECONDS:
            with suppress(StepwireError), Client(contact) as client:
                offset_ns = client.clock_offset_ns(_CLOCK_PATIENCE_SECONDS)
            self._offsets[contact] = time.monotonic(), offset_ns
        return time.time_ns() + offset_ns

    def may_resume(self, key: StepKey) -> bool:
        return self._revive()

    def pause_seconds(self, job: int, waited_seconds: float) -> float:
        """For one who has found no new step of the job for so long."""
        return 0

    def may_grow(self, job: int) -> bool:
        """Whether the job can still get steps."""
        return self.job(job).active and self._revive()

    def watch_step(self, key: StepKey, *, follow: bool, start: Start = Subscriber) -> Watch:
        subscribers = [start(self.reader(key))]
        return Watch(
            self,
            lambda: (subscribers, False),
            follow=follow,
            patience_seconds=self.patience_seconds,
        )

    def watch_job(
        self,
        job: int,
        *,
        follow: bool,
        start: Start = Subscriber,
        wanted: Callable[[StepKey], bool] = lambda key: True,
    ) -> Watch:
        """`start` applies to the steps that exist now. Later ones are shown from their beginning."""
        seen: set[StepKey] = set()
        existing = set(self.steps(job))

        def discover() -> tuple[list[Subscriber], bool]:
            more = follow and self.may_grow(job)  # asked first, so that no last step slips through
            subscribers = []
            for key in self.steps(job):
                if key not in seen and wanted(key):
                    try:
                        subscribers.append((start if key in existing else Subscriber)(self.reader(key)))
                    except (NotFound, Malformed):
                        if not more:
                            raise
                        continue  # its first record is being written
            seen.update(subscriber.key for subscriber in subscribers)
            return subscribers, more

        return Watch(self, discover, follow=follow, patience_seconds=self.patience_seconds)
