"""The jobs, newest first, and the steps of the selected one."""

import time
from functools import partial

from msgspec import Struct
from textual.strip import Strip

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.errors import Malformed, NotFound
from stepwire.schemas.hostlist import compress
from stepwire.schemas.ids import StepKey
from stepwire.schemas.text import age_text, printable, size_text
from stepwire.srun.backends.base import Backend
from stepwire.srun.dashboard import theme
from stepwire.srun.dashboard.drawing import Sheet, fit, strip
from stepwire.srun.dashboard.journal import StepJournal
from stepwire.srun.dashboard.page import Host
from stepwire.srun.dashboard.tiles import exit_text
from stepwire.srun.dashboard.worker import Worker

_WIDTHS = (12, 20, 11, 9, 8, 11)
_KEYS = [
    ("enter", "enter", "open"),
    ("tab", "tab", "jobs or steps"),
    ("down", "↑↓", "select"),
    ("q", "q", "quit"),
]


class _Wish(Struct, frozen=True):
    job: int | None = None
    """None stays with the newest."""
    step: StepKey | None = None
    job_rows: int = 1
    step_rows: int = 1


class _Picture(Struct, frozen=True):
    jobs: list[int]
    steps: list[StepKey]
    rows: dict[int | StepKey, Strip]
    """Of those that are on the screen."""


def _row(cells: tuple[str, ...], state: str = "") -> Strip:
    styles = (theme.STRONG, None, theme.state_style(state), None, None, None) if state else [theme.FAINT] * 6
    columns = zip(cells, styles, _WIDTHS, strict=False)
    return Strip.join(
        [
            *(fit(strip((f" {printable(text)}", style)), width) for text, style, width in columns),
            strip((f" {printable(cells[-1])}", theme.FAINT)),
        ]
    )


def _duration(started_ns: int, ended_ns: int) -> str:
    return age_text(((ended_ns or time.time_ns()) - started_ns) / 1e9) if started_ns else ""


def _page(index: int, rows: int) -> slice:
    return slice(index - index % rows, index - index % rows + rows)


class _Listing:
    busy = awaited = False

    def __init__(self, catalog: Catalog) -> None:
        self.picture: _Picture | None = None
        self.request = _Wish()
        self._catalog = catalog
        self._jobs: list[int] = []
        self._journals: dict[StepKey, StepJournal] = {}

    def poll(self) -> None:
        self._jobs = self._catalog.job_ids()[::-1]

    def work(self, until: float) -> None:
        """All that it reads fits on the screen, so `publish` does it."""

    def publish(self) -> None:
        request, jobs = self.request, self._jobs
        index = jobs.index(request.job) if request.job in jobs else 0
        steps = self._catalog.steps(jobs[index]) if jobs else []
        shown = steps[_page(steps.index(request.step) if request.step in steps else 0, request.step_rows)]
        self._journals = {key: self._journals[key] for key in shown if key in self._journals}
        rows: dict[int | StepKey, Strip] = {}
        items: list[int | StepKey] = [*jobs[_page(index, request.job_rows)], *shown]
        for item in items:
            try:
                rows[item] = self._job_row(item) if isinstance(item, int) else self._step_row(item)
            except (NotFound, Malformed) as error:
                rows[item] = strip((f" {printable(str(error))}", theme.FAINT))
        self.picture = _Picture(jobs, steps, rows)

    def _job_row(self, number: int) -> Strip:
        job = self._catalog.job(number)
        ago = f"{_duration(job.submitted_ns, 0)} ago"
        times = _duration(job.started_ns, job.ended_ns), "" if job.active else exit_text(job.exit), ago
        return _row((job.display_id, job.name, job.state, *times, compress(job.nodes)), job.state)

    def _step_row(self, key: StepKey) -> Strip:
        journal = self._journals[key] = self._journals.get(key) or StepJournal(self._catalog.reader(key))
        journal.refresh()
        state, outcome = journal.state, journal.state.outcome
        word = outcome.state if outcome else "RUNNING"
        cells = (
            f"{key} #{key.attempt}" if key.attempt else str(key),
            state.info.name,
            word,
            _duration(state.info.started_ns, outcome.ended_ns if outcome else 0),
            exit_text(outcome.exit) if outcome else "",
            size_text(sum(stream.size for stream in state.streams.values())),
            compress(dict.fromkeys(source.node for source in state.sources if source.node)),
        )
        return _row(cells, word)


class ListPage:
    def __init__(self, host: Host, backend: Backend, job: int | None) -> None:
        self._host = host
        self._worker = Worker(lambda: _Listing(backend.catalog()), host.news)
        self._job = job
        self._step: StepKey | None = None
        """Set while the keys move among the steps."""
        self._requested = _Wish()

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()

    @property
    def _picture(self) -> _Picture:
        return (self._worker.model and self._worker.model.picture) or _Picture([], [], {})

    def _selected(self) -> int | StepKey | None:
        jobs = self._picture.jobs
        return self._step or (self._job if self._job in jobs else jobs[0] if jobs else None)

    def press(self, key: str) -> None:
        rows = self._requested.step_rows if self._step else self._requested.job_rows
        moves = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -rows, "pagedown": rows}
        moves |= {"home": -(2**62), "end": 2**62}
        if key == "q":
            self._host.leave()
        elif key in moves:
            self._move(moves[key])
        elif key == "enter" and (selected := self._selected()) is not None:
            self._choose(selected)
        elif key in ("tab", "left", "escape") and self._step:
            self._step = None
        elif key in ("tab", "right") and (steps := self._picture.steps) and steps[0].job == self._selected():
            self._choose(steps[0])

    def paste(self, text: str) -> None:
        """There is nowhere to type."""

    def wheel(self, x: int, y: int, rows: int) -> None:
        self._move(1 if rows > 0 else -1)

    def _move(self, count: int) -> None:
        items: list[int | StepKey] = [*self._picture.steps] if self._step else [*self._picture.jobs]
        if (selected := self._selected()) is not None and selected in items:
            self._select(items[max(0, min(items.index(selected) + count, len(items) - 1))])

    def _select(self, item: int | StepKey) -> None:
        self._job, self._step = (item, None) if isinstance(item, int) else (item.job, item)

    def _choose(self, item: int | StepKey) -> None:
        if item != self._selected():
            self._select(item)
        elif isinstance(item, int):
            self._host.open_job(item, None, None)
        else:
            self._host.open_job(item.job, item.step, item.attempt)

    def draw(self, sheet: Sheet) -> None:
        if self._worker.crash:
            raise self._worker.crash
        room = max(2, sheet.height - 6)
        request = _Wish(self._job, self._step, room - max(1, room // 3), max(1, room // 3))
        if request != self._requested:
            self._requested = request
            self._worker.order(lambda listing: setattr(listing, "request", request))
        picture, selected = self._picture, self._selected()
        count = f"  {len(picture.jobs)} kept" if picture.jobs else ""
        sheet.add(
            strip((" stepwire ", theme.BRAND), (" jobs", theme.STRONG), (count, theme.FAINT)), theme.BAR
        )
        for kind, titles, end in (
            (int, ("JOB", "NAME", "STATE", "TIME", "EXIT", "SUBMITTED", "NODES"), request.job_rows + 3),
            (StepKey, ("STEP", "NAME", "STATE", "TIME", "EXIT", "OUTPUT", "NODES"), sheet.height - 2),
        ):
            if picture.jobs:
                sheet.add(_row(titles))
            elif kind is int and self._worker.model and self._worker.model.picture:
                sheet.add(strip((" There is no job yet: start one with `stepwire srun`.", theme.FAINT)))
            for item, row in picture.rows.items():
                if isinstance(item, kind):
                    mark = strip(("›" if item == selected else " ", theme.ACCENT))
                    style = theme.CHOSEN if item == selected else None
                    sheet.add(Strip.join([mark, row.crop(1)]), style, partial(self._choose, item))
            sheet.fill(end)
        sheet.add(strip((f" {self._worker.trouble}", theme.BAD)))
        sheet.add_keys(_KEYS, self.press)
