"""The records of every step that a target names, each from its proper start, as steps come and go."""

import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from stepwire.fabric.journal.reader import END
from stepwire.fabric.journal.tail import find_tail
from stepwire.fabric.net.watch import LinkChange, Watch
from stepwire.fabric.subscriber import Delivery, Subscriber
from stepwire.schemas.errors import Malformed, NotFound, UsageError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.logfiles.journals import FileJournals
from stepwire.srun.meter import meter
from stepwire.srun.reading.cursors import Cursor, Mark, Scope
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.targets import Target

_IDLE_SECONDS = 0.1
# Looking through a large array must leave most of the time for its output.
_SEARCH_PAUSE_FACTOR = 5
_LONGEST_WORK_SECONDS = 2.0
"""A longer search has waited for something, such as a file server."""
_UNSTARTED_PAUSE_SECONDS = 1.0


class Following:
    """Iterating gives None each time that nothing has come for a moment."""

    def __init__(
        self,
        target: Target,
        selection: Selection,
        *,
        follow: bool,
        frames: bool = False,
        cursor: Cursor | None = None,
        on_step: Callable[["Following", Subscriber], None] = lambda following, subscriber: None,
    ) -> None:
        self.target = target
        self.selection = selection
        self.follow = follow
        self.jobs = {job.id: job for job in target.jobs()}
        first_job = min(self.jobs, default=target.job.id)
        self.scope = Scope(first_job, frames, selection.tail, selection.since_ns)
        self.marks: dict[StepKey, Mark] = {}
        self.unfinished: dict[StepKey, Subscriber] = {}
        self.from_files: dict[int, FileJournals] = {}
        """Of the jobs that are read from log files, which have neither times nor cursors."""
        self._resumed = cursor is not None
        if cursor:
            self._resume(cursor)
        self._on_step = on_step
        self._first_attempts: dict[int, int] = {}
        for key in sorted(self.marks, key=lambda key: -key.attempt):
            self._first_attempts[key.job] = key.attempt
        self._growing = list(self.jobs)
        self._seen: set[StepKey] = set()
        self._stops: dict[StepKey, int] = {}
        """Where running steps ended when we began. A slow reader would otherwise never catch up."""
        self._search_at = 0.0
        self._found_at = time.monotonic()
        self._opening = True
        catalog = target.catalog
        self._watch = Watch(catalog, self._discover, follow=follow, patience_seconds=catalog.patience_seconds)
        self._opening = False
        may_grow = follow and bool(self._growing or not self.jobs)
        self.several_steps = len(self._seen) > 1 or (
            may_grow and target.step is None and target.job.kind in ("sbatch", "salloc")
        )
        """Whether the reader has to be told which step a line is from."""
        if len(self.jobs) == len(self.from_files) == 1 and not target.whole_array:
            self.several_steps = self.from_files[target.job.id].several
        if self.from_files:
            self._check_files()
        elif self.unfinished and not cursor and not (may_grow and self.several_steps):
            subject = f"{'job' if target.step is None else 'step'} {target}"
            readers = self.unfinished.values()  # only a journal's end knows all of its workers
            selection.check(
                subject, [each.reader.state_at()[0] if selection.ranks else each.state for each in readers]
            )

    def __iter__(self) -> Iterator[Delivery | LinkChange | None]:
        while not self._watch.finished:
            event = self._watch.next(_IDLE_SECONDS)
            if isinstance(event, Delivery):
                self._note_position(event)
            if event or not self._watch.finished:
                yield event
        for key, subscriber in self.unfinished.items():
            if not self.jobs[key.job].active:  # it had ended before we began, so its end record is lost
                subscriber.abandon()
                yield from iter(subscriber.take, None)

    @property
    def caught_up(self) -> bool:
        return self._watch.caught_up

    def is_unlabelled(self, key: StepKey) -> bool:
        """Whether the step holds the lines of a log file that belong to no known task."""
        files = self.from_files.get(key.job)
        return bool(files and not files.several and files.is_unlabelled(key))

    def step_name(self, key: StepKey) -> str:
        if self.target.job.kind == "file":
            return self.from_files[key.job].name_of(key)
        if key.job in self.from_files:
            return self.jobs[key.job].display_id
        return f"{self.jobs[key.job].display_id}.{key.step_name}"

    def close(self) -> None:
        self._watch.close()

    def _note_position(self, delivery: Delivery) -> None:
        key = delivery.state.info.key
        if subscriber := self.unfinished.get(key):
            if meter.is_due and key.job not in self.from_files:
                meter.show(self.step_name(key), delivery.end, subscriber.reader.state_at()[1])
            if delivery.end >= self._stops.get(key, END):
                subscriber.finished = True
            if subscriber.finished:
                del self.unfinished[key]

    def _check_files(self) -> None:
        states = [each.state for each in self.unfinished.values() if each.state.tasks]
        if states and all(each.is_read_whole for each in self.from_files.values()):
            self.selection.check(str(self.target), states)

    def _open_files(self, job: Job) -> FileJournals | None:
        if job.id not in self.from_files and (files := files_of(self.target.catalog, job.id)):
            name, scope = files.inputs[0].name, self.scope
            if scope.since_ns:
                raise UsageError(f"{name} does not tell when its lines were written: use tail, not since")
            if self._resumed:
                raise UsageError(f"{name} is a file, which has no cursors: use tail instead")
            if scope.tail is None or not self._opening:
                sought = None if self.selection.needs_offsets else self.selection.pattern
                files.cover_all(follow=self.follow, sought=sought)
            else:
                files.cover_tail(scope.tail, self.selection.tasks, follow=self.follow)
            self.from_files[job.id] = files
        return self.from_files.get(job.id)

    def _resume(self, cursor: Cursor) -> None:
        if cursor.scope.job != self.scope.job:
            raise UsageError(f"the cursor belongs to job {cursor.scope.job}: name that job, or leave it out")
        if cursor.scope.frames != self.scope.frames:
            kind = "frames" if cursor.scope.frames else "lines"
            raise UsageError(f"the cursor comes from reading {kind}: go on reading {kind} with it")
        self.scope, self.marks = cursor.scope, cursor.marks

    def _discover(self) -> tuple[list[Subscriber], bool]:
        began = time.monotonic()
        if began < self._search_at:
            return [], True
        if not self.jobs:  # a member of an array, which gets its id when it starts
            member = self.target.current()
            if self.target.lacks_id(member):
                self._search_at = began + _UNSTARTED_PAUSE_SECONDS
                return [], member.active
            self.target = replace(self.target, job=member)
            self.jobs, self._growing = {member.id: member}, [member.id]
            self.scope = replace(self.scope, job=member.id)
        if self.follow and not self._opening and self.target.whole_array:
            joined = {job.id: job for job in self.target.jobs(known=self.jobs)}
            self._growing += joined
            self.jobs |= joined
        growing: list[int] = []
        found: list[Subscriber] = []
        for job in self._growing:
            # Asked first, so that no last step slips through. One job that may grow keeps us looking.
            grows = bool(growing) or (self.follow and self._may_grow(job))
            found += self._new_steps(self.jobs[job], grows)
            if grows:
                growing.append(job)
        for subscriber in found:
            self._seen.add(subscriber.key)
            self.unfinished[subscriber.key] = subscriber
            self._on_step(self, subscriber)
        self._growing = [] if self.target.step is not None and self._seen else growing
        if not self._opening:
            self._found_at = began if found else self._found_at
            pauses = (self.target.catalog.pause_seconds(job, began - self._found_at) for job in growing)
            work = min(_LONGEST_WORK_SECONDS, time.monotonic() - began)
            self._search_at = began + max(_SEARCH_PAUSE_FACTOR * work, min(pauses, default=0))
        return found, bool(self._growing)

    def _may_grow(self, job: int) -> bool:
        catalog, target = self.target.catalog, self.target
        try:
            if target.one_attempt and catalog.job(job).attempt > target.attempt:
                return False
            return catalog.may_grow(job)
        except NotFound:
            return False  # retention has removed it

    def _new_steps(self, job: Job, grows: bool) -> Iterator[Subscriber]:
        target = self.target
        files = self._open_files(job)
        keys = [key for key in target.catalog.steps(job.id) if target.step in (None, key.step)]
        if files and self.selection.tasks is not None and (len(keys) > 1 or grows):
            keys = [key for key in keys if not self.is_unlabelled(key)]
        if keys and target.lacks_id(job):  # only now is it known which member has got the array's id
            job = self.jobs[job.id] = target.catalog.job(job.id)
        first = self._first_attempts.setdefault(job.id, max((key.attempt for key in keys), default=0))
        for key in keys:
            wanted = key.attempt == target.attempt if target.one_attempt else key.attempt >= first
            wanted |= target.all_attempts
            if wanted and key in self.marks and self.marks[key].done:
                self._seen.add(key)
            elif wanted and key not in self._seen:
                try:
                    yield self._subscribe(key)
                except (NotFound, Malformed):
                    # Of a running job, the step's first record may be on its way.
                    if not (grows or (job.active and not self.follow and target.step is None)):
                        raise

    def _subscribe(self, key: StepKey) -> Subscriber:
        reader, scope = self.target.catalog.reader(key), self.scope
        mark = self.marks.get(key)
        if mark is None:
            if self._opening and scope.tail is not None and not self._resumed:
                mark = Mark(start=END, in_tail=True)
            else:
                start = reader.position_before(scope.since_ns) if scope.since_ns else 0
                mark = Mark(start, start)
        if mark.in_tail:
            tail = find_tail(reader, scope.tail or 0, wanted=self.selection.covers, before=mark.start)
            mark.start = END if tail.state.outcome else tail.end
            subscriber = Subscriber(reader, tail, since_ns=scope.since_ns)
        else:
            subscriber = Subscriber(reader, mark.start, since_ns=scope.since_ns)
        if not self.follow and self.jobs[key.job].active and key.job not in self.from_files:
            self._stops[key] = reader.state_at()[1]
        # A used reader keeps a block in memory, and a thousand steps may be waiting for their turn.
        subscriber.reader = self.target.catalog.reader(key)
        self.marks[key] = mark
        return subscriber
