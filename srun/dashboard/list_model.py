"""The reading side of the list of jobs: which rows there are, and the selected job's steps and last lines."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from textual.strip import Strip

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.errors import Malformed, NotFound
from stepwire.schemas.hostlist import compress, natural_key
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.text import age_text, size_text
from stepwire.srun.dashboard.journal import StepJournal
from stepwire.srun.dashboard.pane import LineFilter, Pane
from stepwire.srun.dashboard.steps import PaneScope, Steps
from stepwire.srun.dashboard.tiles import exit_text
from stepwire.srun.reading.targets import known_ids, members_sharing_id

_RELIST_SECONDS = 1.0
_NO_JOB = -1
_STATES = ("RUNNING", "COMPLETING", "PENDING", "FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "TIMEOUT", "CANCELLED")


class WholeArray(Struct, frozen=True):
    job: int


Item = int | WholeArray | StepKey


class ListRow(NamedTuple):
    id: str
    name: str
    state: str
    time: str
    exit: str
    node_count: str
    last: str
    """When a job was submitted, or how much a step has written."""
    detail: str = ""


class ListRequest(Struct, frozen=True):
    job: int | WholeArray | None = None
    """None stays with the first."""
    step: StepKey | None = None
    filter: str = ""
    order: str = "newest"
    array: int | None = None
    """The one whose tasks are listed."""
    job_rows: int = 1
    step_rows: int = 1
    preview_rows: int = 0
    width: int = 80


class ListPicture(Struct, frozen=True):
    jobs: list[int | WholeArray] = []
    steps: list[StepKey] = []
    rows: dict[Item, ListRow] = {}
    """Of those that are on the screen."""
    preview: list[Strip] = []


def _seconds(started_ns: int, ended_ns: int) -> float:
    return ((ended_ns or time.time_ns()) - started_ns) / 1e9 if started_ns else 0


def _urgency(job: Job) -> int:
    return _STATES.index(job.state) if job.state in _STATES else len(_STATES) + (job.state == "COMPLETED")


ORDERS: dict[str, Callable[[list[Job]], tuple[str, float]]] = {
    "newest": lambda jobs: ("", 0),
    "state": lambda jobs: ("", min(map(_urgency, jobs))),
    "name": lambda jobs: (jobs[0].name.lower(), 0),
    "time": lambda jobs: ("", -max(_seconds(job.started_ns, job.ended_ns) for job in jobs)),
}


def _page(index: int, rows: int) -> slice:
    return slice(index - index % rows, index - index % rows + rows)


def _job_row(item: int | WholeArray, jobs: list[Job]) -> ListRow:
    job = min(jobs, key=_urgency)
    ended = [each for each in jobs if not each.active and each.state != "UNKNOWN"]
    worst = max((each.exit for each in ended), key=lambda exit: exit.severity, default=None)
    nodes = sorted({node for each in jobs for node in each.nodes}, key=natural_key)
    seconds = max(_seconds(each.started_ns, each.ended_ns) for each in jobs)
    name, detail = job.display_id, compress(nodes)
    if isinstance(item, WholeArray):
        tally = Counter(each.state.lower() for each in sorted(jobs, key=_urgency))
        name, detail = f"{item.job}_*", ", ".join(f"{count} {state}" for state, count in tally.items())
    ago = f"{age_text(_seconds(job.submitted_ns, 0))} ago" if job.submitted_ns else ""
    duration = age_text(seconds) if seconds else ""
    exit = exit_text(worst) if worst else ""
    return ListRow(name, job.name, job.state, duration, exit, str(len(nodes) or ""), ago, detail)


class ListModel:
    def __init__(self, catalog: Catalog) -> None:
        self.picture: ListPicture | None = None
        self.request = ListRequest()
        self._catalog = catalog
        self._sharing_id: dict[int, list[Job]] = {}
        self._jobs: dict[int, Job] = {}
        self._unread: list[int] = []
        self._listed_at = self._looked_at = -math.inf
        self._attended: tuple[ListRequest, float] = self.request, time.monotonic()
        self._rereads = 0
        self._steps: tuple[int | None, list[StepKey]] = None, []
        self._has_news = True
        """The selected job's steps are due to be read again."""
        self._journals: dict[StepKey, StepJournal] = {}
        self._preview: tuple[tuple[int, StepKey | None], Steps, Pane] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._unread or (self._preview and self._preview[2].busy))

    @property
    def awaited(self) -> bool:
        return self.picture is None

    def poll(self) -> None:
        """While no key is pressed, a file server is asked less and less often."""
        now = time.monotonic()
        if self._attended[0] != self.request:
            self._attended = self.request, now
        pause = partial(self._catalog.pause_seconds, waited_seconds=now - self._attended[1])
        if not self._unread and now - self._listed_at >= max(_RELIST_SECONDS, pause(_NO_JOB)):
            self._listed_at = now
            self._relist()
        if now - self._looked_at >= pause(self._steps[0] or _NO_JOB):
            self._looked_at, self._has_news = now, True
            self._refresh_preview()

    def _relist(self) -> None:
        ids, shown = known_ids(self._catalog), self.picture.rows if self.picture else {}
        self._jobs = {job: self._jobs[job] for job in ids if job in self._jobs}
        self._unread = [job for job in ids if job not in self._jobs or self._jobs[job].active]
        # An ended job may be requeued, so those on show are read again in turn.
        if ended := [job for job, known in self._jobs.items() if job in shown and not known.active]:
            self._rereads += 1
            self._unread.append(ended[self._rereads % len(ended)])

    def _refresh_preview(self) -> None:
        if self._preview:
            try:
                self._preview[1].refresh()
                self._preview[2].poll()
            except (NotFound, Malformed):
                self._preview = None

    def work(self, until: float) -> None:
        while self.busy and time.monotonic() < until:
            if self._preview and self._preview[2].busy:
                self._preview[2].advance()
            if self._unread:
                job = self._unread.pop()
                try:
                    self._jobs[job] = self._catalog.job(job)
                    self._sharing_id[job] = members_sharing_id(self._catalog, self._jobs[job])
                except (NotFound, Malformed) as error:
                    self._jobs[job] = Job(id=job, name=str(error), user="", kind="", state="UNKNOWN")

    def publish(self) -> None:
        request, entries = self.request, self._entries()
        items = list(entries)
        index = items.index(request.job) if request.job in entries else 0
        job = min(entries[items[index]], key=_urgency).id if items else None
        if self._has_news or job != self._steps[0]:
            self._steps = job, [] if job is None else self._catalog.steps(job)
        steps = self._steps[1]
        shown = steps[_page(steps.index(request.step) if request.step in steps else 0, request.step_rows)]
        self._journals = {key: self._journals[key] for key in shown if key in self._journals}
        rows: dict[Item, ListRow] = {
            item: _job_row(item, entries[item]) for item in items[_page(index, request.job_rows)]
        }
        for key in shown:
            try:
                rows[key] = self._step_row(key)
            except (NotFound, Malformed) as error:
                rows[key] = ListRow(str(key), str(error), "UNKNOWN", "", "", "", "")
        self._has_news = False
        self.picture = ListPicture(items, steps, rows, self._last_lines(job) if job and steps else [])

    def _entries(self) -> dict[int | WholeArray, list[Job]]:
        request, words = self.request, self.request.filter.lower().split()
        entries: dict[int | WholeArray, list[Job]] = defaultdict(list)
        jobs = [each for job in self._jobs.values() for each in self._sharing_id.get(job.id) or [job]]
        for job in sorted(jobs, key=lambda job: job.id, reverse=request.array is None):
            array = job.array.job if job.array else None
            text = f"{job.display_id} {job.name} {job.state} {' '.join(job.nodes)}".lower() if words else ""
            if request.array in (None, array) and all(word in text for word in words):
                entries[job.id if array is None or request.array else WholeArray(array)].append(job)
        return dict(sorted(entries.items(), key=lambda entry: ORDERS[request.order](entry[1])))

    def _last_lines(self, job: int) -> list[Strip]:
        request, step = self.request, self.request.step
        if self._preview is None or self._preview[0] != (job, step):
            try:
                steps = Steps(self._catalog, job, step.step if step else None, step.attempt if step else None)
                steps.refresh()
            except (NotFound, Malformed):
                return []
            self._preview = (job, step), steps, Pane(steps, PaneScope())
        pane = self._preview[2]
        pane.shape(max(2, request.width - 2), max(1, request.preview_rows), LineFilter())
        return [row.strip for row in pane.rows]

    def _step_row(self, key: StepKey) -> ListRow:
        journal = self._journals[key] = self._journals.get(key) or StepJournal(self._catalog.reader(key))
        if self._has_news:
            journal.refresh()
        state, outcome = journal.state, journal.state.outcome
        nodes = [*dict.fromkeys(source.node for source in state.sources if source.node)]
        return ListRow(
            f"{key} #{key.attempt}" if key.attempt else str(key),
            state.info.name,
            outcome.state if outcome else "RUNNING",
            age_text(_seconds(state.info.started_ns, outcome.ended_ns if outcome else 0)),
            exit_text(outcome.exit) if outcome else "",
            str(len(nodes) or ""),
            size_text(sum(stream.size for stream in state.streams.values())),
            compress(nodes),
        )
