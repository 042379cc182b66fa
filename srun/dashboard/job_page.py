"""A job's page: what keys and clicks do, and which view is up. It never reads a file."""

import threading
import time
from collections.abc import Callable
from functools import partial

from msgspec import Struct
from textual.strip import Strip

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.text import printable
from stepwire.srun.backends.base import Backend
from stepwire.srun.dashboard import job_drawing, job_keys, overlays, theme, usage_drawing
from stepwire.srun.dashboard.drawing import Sheet, spread, strip
from stepwire.srun.dashboard.findings import Finding
from stepwire.srun.dashboard.host import Host
from stepwire.srun.dashboard.insight import Insight, InsightModel, InsightRequest
from stepwire.srun.dashboard.job_model import Hit, JobModel, Picture, View, ViewRequest, index_of
from stepwire.srun.dashboard.journal import FIRST
from stepwire.srun.dashboard.layout import Box, Grid, name_width
from stepwire.srun.dashboard.pane import LineFilter
from stepwire.srun.dashboard.query import ERRORS, Query
from stepwire.srun.dashboard.steps import PaneScope, Steps
from stepwire.srun.dashboard.worker import Worker

_MESSAGE_SECONDS = 6
_PROMPT_CHARACTERS = 500
_PAGES_BEFORE_OVERVIEW = 4
_OVERLAY_ROWS = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -10, "pagedown": 10}


class _Level(Struct):
    view: View
    selected: PaneScope | None = None


class _Prompt(Struct):
    title: str
    accept: Callable[[Query | None], None]
    text: str = ""


class JobPage:
    def __init__(self, host: Host, backend: Backend, job: int, step: int | None, attempt: int | None) -> None:
        self._host = host
        self._backend = backend
        self._job = job
        self._worker = Worker(lambda: JobModel(Steps(backend.catalog(), job, step, attempt)), host.news)
        self._insights = Worker(lambda: InsightModel(backend, job, step), host.news)
        self._insight_request = InsightRequest()
        self._overlay_top = 0
        self._levels = [_Level(View("nodes"))]
        self._settled = False
        """The first view has been chosen."""
        self._stderr_only = self._flip_wrap = False
        self._filter: Query | None = None
        self._query: Query | None = None
        self._hit: Hit | None = None
        self._prompt: _Prompt | None = None
        self._question: tuple[str, StepKey | None] | None = None
        self._overlay = ""
        self._message = 0.0, ""
        self._requested: ViewRequest | None = None
        self._room = Box(0, 0, 0, 0)
        self._grid = Grid(1, 1, 0, 0)
        self._boxes: dict[PaneScope, Box] = {}
        self._actions: dict[str, Callable[[], None]] = {
            key: action for keys, action in self._key_table().items() for key in keys.split()
        }

    def _key_table(self) -> dict[str, Callable[[], None]]:
        return {
            "q": self._host.exit,
            "escape backspace": self._back,
            "enter z": self._zoom,
            "o": partial(self._toggle, View("overview")),
            "m": partial(self._toggle, View("single")),
            "t": self._split,
            "d": partial(self._open, "findings"),
            "x": partial(self._open, "stacks"),
            "v": partial(self._open, "plot"),
            "u": partial(self._open, "usage"),
            "? f1": partial(self._open, "help"),
            "left h shift+tab": partial(self._move, -1),
            "right l tab": partial(self._move, 1),
            "up": partial(self._vertical, -1),
            "down": partial(self._vertical, 1),
            "[": lambda: self._move(-self._grid.size),
            "]": lambda: self._move(self._grid.size),
            "k": partial(self._scroll, -1),
            "j": partial(self._scroll, 1),
            "pageup": lambda: self._scroll(-self._page_rows()),
            "pagedown": lambda: self._scroll(self._page_rows()),
            "home g": partial(self._with_pane, lambda model, scope: model.pane(scope).jump(FIRST)),
            "end G": lambda: self._order(JobModel.follow),
            "space p": lambda: self._order(JobModel.toggle_pause),
            "/": lambda: setattr(self, "_prompt", _Prompt("search", self._search)),
            "f": lambda: setattr(self, "_prompt", _Prompt("filter", partial(setattr, self, "_filter"))),
            "n": partial(self._search_on, backwards=True),
            "N": partial(self._search_on, backwards=False),
            "e": partial(self._search, ERRORS),
            "2": lambda: setattr(self, "_stderr_only", not self._stderr_only),
            "w": lambda: setattr(self, "_flip_wrap", not self._flip_wrap),
            "s": self._save,
            "c": self._ask_to_cancel,
        }

    def start(self) -> None:
        self._worker.start()
        self._insights.start()

    def stop(self) -> None:
        self._worker.stop(JobModel.close)
        self._insights.stop()

    @property
    def _level(self) -> _Level:
        return self._levels[-1]

    @property
    def _picture(self) -> Picture | None:
        return self._worker.model.picture if self._worker.model else None

    @property
    def _line_filter(self) -> LineFilter:
        wrap = (self._level.view.kind == "single") != self._flip_wrap
        return LineFilter(self._stderr_only, self._filter, self._query, wrap)

    def _selected(self) -> PaneScope | None:
        level, picture = self._level, self._picture
        if level.view.kind == "single":
            return level.view.scope
        if picture and picture.view == level.view and picture.tiles:
            return picture.tiles[index_of(picture.tiles, level.selected)].scope
        return level.selected

    def _request(self) -> None:
        request = ViewRequest(
            self._level.view, self._level.selected, self._line_filter, self._room.width, self._room.height
        )
        if request != self._requested:
            self._requested = request
            self._worker.order(lambda model: model.request(request))

    def _order(self, action: Callable[[JobModel], None]) -> None:
        self._request()  # the model must know the view that the order is meant for
        self._worker.order(action)

    def _say(self, text: str) -> None:
        self._message = time.monotonic(), text

    # Input

    def press(self, key: str) -> None:
        """A printable character, or Textual's name of another key."""
        self._message = time.monotonic(), ""
        if self._prompt:
            self._edit(self._prompt, key)
        elif self._question:
            step, self._question = self._question[1], None
            if key in ("y", "J"):
                threading.Thread(target=self._cancel, args=(step if key == "y" else None,)).start()
        elif self._overlay and key in _OVERLAY_ROWS:
            self._overlay_top += _OVERLAY_ROWS[key]
        elif self._overlay and key != "q":
            self._overlay = ""
        elif action := self._actions.get(key):
            self._settled = True
            action()
            self._request()

    def paste(self, text: str) -> None:
        if self._prompt:
            self._prompt.text = (self._prompt.text + printable(text.partition("\n")[0]))[:_PROMPT_CHARACTERS]

    def wheel(self, x: int, y: int, rows: int) -> None:
        if self._overlay:
            self._overlay_top += rows
        elif scope := next((scope for scope, box in self._boxes.items() if box.holds(x, y)), None):
            self._order(lambda model: model.pane(scope).scroll(rows))
        else:
            self._vertical(1 if rows > 0 else -1)

    def _edit(self, prompt: _Prompt, key: str) -> None:
        if key in ("enter", "escape"):
            self._prompt = None
            if key == "enter":
                prompt.accept(Query.of(prompt.text) if prompt.text else None)
        elif key in ("backspace", "ctrl+u"):
            prompt.text = prompt.text[:-1] if key == "backspace" else ""
        elif len(key) == 1 or key == "space":
            self.paste(" " if key == "space" else key)

    def _open(self, overlay: str) -> None:
        self._overlay, self._overlay_top = overlay, 0

    def _back(self) -> None:
        if self._query:
            self._query = None
            self._order(JobModel.stop_searching)
        elif self._filter:
            self._filter = None
        elif len(self._levels) > 1:
            self._levels.pop()
        else:
            self._host.open_list(self._job)

    def _enter(self, view: View, selected: PaneScope | None = None) -> None:
        if view != self._level.view:
            self._levels = [level for level in self._levels if level.view != view] + [_Level(view, selected)]

    def _toggle(self, view: View) -> None:
        selected = self._selected()
        if self._level.view != view:
            self._enter(view, self._level.selected)
        elif len(self._levels) > 1:
            self._levels.pop()
            if view.kind == "overview" and self._level.view.kind == "nodes":
                self._level.selected = selected

    def _zoom(self) -> None:
        if scope := self._selected():
            self._enter(View("single", scope))

    def _split(self) -> None:
        if self._level.view.kind == "tasks":
            self._levels.pop()
        elif scope := self._selected():
            self._enter(View("tasks", PaneScope(scope.node)), scope)

    def _choose(self, scope: PaneScope) -> None:
        if scope == self._selected():
            self._zoom()
        else:
            self._level.selected = scope

    def _show(self, member: PaneScope) -> None:
        self._overlay = ""
        self._enter(View("single", member))

    def _move(self, count: int) -> None:
        if (picture := self._picture) and picture.view == self._level.view and picture.tiles:
            index = index_of(picture.tiles, self._level.selected) + count
            self._level.selected = picture.tiles[max(0, min(index, len(picture.tiles) - 1))].scope

    def _vertical(self, way: int) -> None:
        if self._level.view.kind == "single" or (self._picture and len(self._picture.tiles) == 1):
            self._scroll(way)
        else:
            self._move(way * self._grid.columns)

    def _page_rows(self) -> int:
        box = self._boxes.get(self._selected() or PaneScope(), self._room)
        return max(1, box.height - 3)

    def _with_pane(self, action: Callable[[JobModel, PaneScope], None]) -> None:
        if scope := self._selected():
            self._order(lambda model: action(model, scope))

    def _scroll(self, rows: int) -> None:
        self._with_pane(lambda model, scope: model.pane(scope).scroll(rows))

    def _save(self) -> None:
        line_filter = self._line_filter
        self._with_pane(lambda model, scope: model.save(scope, line_filter))

    def _search(self, query: Query | None) -> None:
        self._query = query
        self._search_on(backwards=query is not ERRORS, again=False)

    def _search_on(self, *, backwards: bool, again: bool = True) -> None:
        query, scope, line_filter = self._query, self._level.view.scope, self._line_filter
        if query:
            self._order(
                lambda model: model.search(scope, line_filter, query, backwards=backwards, again=again)
            )

    def _go_to(self, hit: Hit) -> None:
        if hit.member is None:
            self._enter(View("single"))
        elif self._level.view.kind == "overview" or hit.query is ERRORS:
            self._enter(View("single", self._level.view.tile_of(hit.member)))
        scope = self._level.selected = self._level.view.tile_of(hit.member or PaneScope())
        self._order(lambda model: model.pane(scope).jump(hit.line, hit.state))

    def _ask_to_cancel(self) -> None:
        if not (picture := self._picture):
            return
        if picture.step[1] if picture.step else not picture.job.active:
            self._say("there is nothing to cancel: it has ended")
            return
        steps = picture.tiles[index_of(picture.tiles, self._selected())].steps if picture.tiles else ()
        step = picture.step[0].key if picture.step else steps[0] if len(steps) == 1 else None
        self._question = job_drawing.cancel_question(picture, step), step

    def _cancel(self, step: StepKey | None) -> None:
        what = f"step {step}" if step else f"job {self._job}"
        try:
            self._backend.cancel(self._job, step.step if step else None)
            self._say(f"{what} is being cancelled")
        except (StepwireError, OSError) as error:
            self._say(f"cannot cancel {what}: {error}")
        self._host.news()

    # Output

    def draw(self, sheet: Sheet) -> None:
        if crash := self._worker.crash or self._insights.crash:
            raise crash
        picture = self._picture
        self._boxes = {}
        if picture:
            sheet.add(job_drawing.header(picture, sheet.width), theme.BAR)
            insight = self._insight(picture)
            if (words := insight.position.words(picture.total.rate is not None)) and sheet.height >= 8:
                sheet.add(
                    job_drawing.progress_row(words, insight.remarks), theme.BAR, partial(self._open, "plot")
                )
            if not self._overlay:
                self._draw_findings(
                    sheet, picture, 3 if sheet.height >= 36 else 2 if sheet.height >= 16 else 0
                )
        else:
            sheet.add(strip((" stepwire ", theme.BRAND), (f" job {self._job}", theme.STRONG)), theme.BAR)
        self._room = Box(0, len(sheet.rows), sheet.width, max(1, sheet.height - len(sheet.rows) - 2))
        if picture:
            self._react(picture)
        self._request()
        if self._overlay:
            self._draw_overlay(sheet, picture)
        elif picture and picture.tiles:
            (self._draw_overview if picture.view.kind == "overview" else self._draw_panes)(sheet, picture)
        elif picture:
            waits = "has no steps yet" if picture.job.active else "has no output that is kept"
            sheet.add(strip((f" Job {picture.job.display_id} {waits}.", theme.FAINT)))
        sheet.fill(sheet.height - 2)
        sheet.add(self._status(picture, sheet.width))
        sheet.add_keys(job_keys.BOTTOM_ROW, self.press)

    def _react(self, picture: Picture) -> None:
        if not self._settled and picture.tiles:
            self._settled = True
            grid = Grid.of_panes(len(picture.tiles), self._room.width, self._room.height)
            if len(picture.tiles) > _PAGES_BEFORE_OVERVIEW * grid.size:
                self._enter(View("overview"))
        if picture.hit is not self._hit:
            self._hit = picture.hit
            if picture.hit and picture.hit.query == self._query:
                self._go_to(picture.hit)

    def _insight(self, picture: Picture) -> Insight:
        request = InsightRequest(picture.steps, self._overlay, bool(picture.findings), picture.attempt)
        if request != self._insight_request:
            self._insight_request = request
            self._insights.order(lambda model: setattr(model, "request", request))
        insight = self._insights.model.insight if self._insights.model else Insight()
        return insight if insight.request.steps == picture.steps else Insight()

    def _draw_overlay(self, sheet: Sheet, picture: Picture | None) -> None:
        insight, height = self._insight(picture) if picture else Insight(), self._room.height
        if self._overlay == "help":
            rows = overlays.help_rows(job_keys.HELP)
        elif insight.request.overlay != self._overlay:
            rows = overlays.wrapped(self._insights.trouble or "looking…", theme.FAINT, sheet.width)
        elif self._overlay == "plot":
            rows = overlays.plot_rows(insight, sheet.width, height)
        elif insight.usage:
            rows = usage_drawing.usage_rows(insight.usage, sheet.width)
        elif insight.diagnosis is None:
            rows = overlays.wrapped("Nothing has run yet.", theme.FAINT, sheet.width)
        else:
            draw = overlays.stack_rows if self._overlay == "stacks" else overlays.verdict_rows
            rows = draw(insight.diagnosis, sheet.width)
        listed = picture.findings if picture and self._overlay == "findings" else []
        clicks = {
            len(rows) + n: partial(self._show, each.scope) for n, each in enumerate(listed) if each.scope
        }
        rows += [job_drawing.finding_row(each, 0, sheet.width) for each in listed]
        top = self._overlay_top = max(0, min(self._overlay_top, len(rows) - height))
        for index, row in enumerate(rows[top : top + height], top):
            sheet.add(row, None, clicks.get(index, partial(self.press, "")))

    def _draw_findings(self, sheet: Sheet, picture: Picture, room: int) -> None:
        diagnosis = self._insight(picture).diagnosis
        if room and diagnosis and diagnosis.verdict.kind in overlays.ALARMS:
            row = job_drawing.finding_row(Finding("failed", diagnosis.verdict.summary), 0, sheet.width)
            sheet.add(row, None, partial(self._open, "findings"))
        shown = picture.findings[: max(0, room)]
        for finding in shown:
            more = len(picture.findings) - len(shown) if finding is shown[-1] else 0
            on_click = partial(self._show, finding.scope) if finding.scope else None
            sheet.add(job_drawing.finding_row(finding, more, sheet.width), None, on_click)

    def _draw_panes(self, sheet: Sheet, picture: Picture) -> None:
        count, selected = len(picture.tiles), index_of(picture.tiles, self._level.selected)
        grid = self._grid = Grid.of_panes(count, self._room.width, self._room.height - bool(picture.mute))
        page = grid.page(selected, count)
        for first in page[:: grid.columns]:
            top = len(sheet.rows)
            columns = [
                self._pane(sheet, picture, index, grid.box(index), top, index == selected and count > 1)
                for index in range(first, min(page.stop, first + grid.columns))
            ]
            for parts in zip(*columns, strict=True):
                sheet.add(Strip.join(parts))
        if picture.mute:
            sheet.fill(self._room.y + self._room.height - 1)
            sheet.add(job_drawing.mute_row(picture.mute), None, partial(self.press, "o"))

    def _pane(
        self, sheet: Sheet, picture: Picture, index: int, box: Box, top: int, marked: bool
    ) -> list[Strip]:
        tile = picture.tiles[index]
        box = self._boxes[tile.scope] = Box(box.x, top, box.width, box.height)
        sheet.on_click(box, partial(self._choose, tile.scope))
        hit = picture.hit.line if picture.hit else None
        return job_drawing.pane_rows(tile, picture.panes.get(tile.scope), box, marked, hit)

    def _draw_overview(self, sheet: Sheet, picture: Picture) -> None:
        tiles, room = picture.tiles, self._room
        selected = index_of(tiles, self._level.selected)
        names = [tile.name for tile in tiles]
        grid = self._grid = Grid.of_cells(names, room.width, room.height)
        page, width, named = grid.page(selected, len(tiles)), grid.width // grid.columns, name_width(names)
        for first in page[:: grid.columns]:
            row = [strip((" ", None))]
            for index in range(first, min(page.stop, first + grid.columns)):
                box = Box(1 + (index - first) * width, len(sheet.rows), width, 1)
                sheet.on_click(box, partial(self._choose, tiles[index].scope))
                row.append(job_drawing.cell(tiles[index], width, named, index == selected))
            sheet.add(Strip.join(row))
        sheet.fill(room.y + grid.rows)
        below = room.height - grid.rows
        for line in self._pane(
            sheet, picture, selected, Box(0, 0, room.width, below), len(sheet.rows), False
        ):
            sheet.add(line)

    def _status(self, picture: Picture | None, width: int) -> Strip:
        if self._prompt:
            text = self._prompt.text[-max(1, width - 12) :]
            return strip(
                (f" {self._prompt.title}: ", theme.ACCENT), (text, theme.STRONG), ("█", theme.ACCENT)
            )
        if self._question:
            return strip((f" {self._question[0]} ", theme.MATCH))
        if self._overlay:
            return strip((f" {self._overlay}  ↑↓ scroll, any other key goes back", theme.FAINT))
        if self._worker.trouble:
            return strip((f" {self._worker.trouble}", theme.BAD))
        if picture is None:
            return strip((" reading…", theme.FAINT))
        said_at, message = max(self._message, picture.message)
        if message and time.monotonic() - said_at < _MESSAGE_SECONDS:
            return strip((f" {printable(message)}", theme.WARNING))
        view, count = picture.view, len(picture.tiles)
        names = {"nodes": "nodes", "overview": "overview", "tasks": "tasks and files", "single": "zoom"}
        modes = [
            f"{picture.activity}…" if picture.activity else "",
            f"search: {self._query.text} (n earlier, N later)" if self._query else "",
            f"filter: {self._filter.text}" if self._filter else "",
            "stderr only" if self._stderr_only else "",
        ]
        left = strip(
            (" merged" if view == View("single") else f" {names[view.kind]}", theme.FAINT),
            *((f"  {mode}", theme.WARNING) for mode in modes if mode),
        )
        page = index_of(picture.tiles, self._level.selected) // self._grid.size
        pages = -(-count // self._grid.size)
        right = strip((f"page {page + 1} of {pages}  [ ] " if pages > 1 else "", theme.FAINT))
        return spread(left, right, width)
