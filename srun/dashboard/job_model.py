"""The reading side of a job's page. It lives in the worker's thread, and publishes pictures."""

import re
import time
from collections import Counter

from msgspec import Struct

from stepwire.schemas.ids import LAUNCHER, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.steps import Outcome, StepInfo
from stepwire.srun.dashboard.bar_search import first_state_with
from stepwire.srun.dashboard.escapes import plain
from stepwire.srun.dashboard.findings import Finding, LiveFindings
from stepwire.srun.dashboard.gauges import Gauge, LiveUsage
from stepwire.srun.dashboard.journal import FIRST, LAST, LineRun, Place
from stepwire.srun.dashboard.layout import Box, Grid
from stepwire.srun.dashboard.pane import LineFilter, Pane, Row, Work
from stepwire.srun.dashboard.pulse import Pulse
from stepwire.srun.dashboard.query import ERRORS, Query
from stepwire.srun.dashboard.saving import save
from stepwire.srun.dashboard.steps import PaneScope, Steps
from stepwire.srun.dashboard.tiles import Tile, Tiler

_KEPT_PANES = 128


class View(Struct, frozen=True):
    kind: str
    """nodes, tasks, overview or single."""
    scope: PaneScope = PaneScope()

    def tile_of(self, member: PaneScope) -> PaneScope:
        """The tile that holds a task's or a file's output."""
        if self.kind == "single":
            return self.scope
        return member if self.kind == "tasks" else PaneScope(member.node)


class ViewRequest(Struct, frozen=True):
    view: View
    selected: PaneScope | None
    line_filter: LineFilter
    width: int
    height: int


class PanePicture(Struct, frozen=True):
    rows: list[Row]
    following: bool
    reading: bool
    gauge: Gauge | None


class Hit(Struct, frozen=True):
    query: Query
    line: Place
    member: PaneScope | None
    state: str = ""
    """What matched, if a bar has drawn over it since."""


class Picture(Struct, frozen=True):
    job: Job
    attempt: int
    step: tuple[StepInfo, Outcome | None] | None
    """If one step was asked for."""
    steps: tuple[StepKey, ...]
    view: View
    total: Tile
    healths: Counter[str]
    tiles: list[Tile]
    mute: list[Tile]
    """Those without output, which share one row."""
    panes: dict[PaneScope, PanePicture]
    findings: list[Finding]
    activity: str
    hit: Hit | None
    message: tuple[float, str]


def index_of(tiles: list[Tile], scope: PaneScope | None) -> int:
    return next((index for index, tile in enumerate(tiles) if tile.scope == scope), 0)


class JobModel:
    def __init__(self, steps: Steps) -> None:
        self.picture: Picture | None = None
        self._steps = steps
        self._findings = LiveFindings(steps)
        self._tiler = Tiler(steps, self._findings)
        self._usage = LiveUsage(steps)
        self._pulse = Pulse(steps)
        self._request: ViewRequest | None = None
        self._nodes: list[Tile] = []
        self._tiles: list[Tile] = []
        self._mute: list[Tile] = []
        self._panes: dict[PaneScope, Pane] = {}
        self._shown: list[Pane] = []
        self._paused = False
        self._chores: dict[str, Work] = {}
        self._hit: Hit | None = None
        self._message = 0.0, ""

    @property
    def busy(self) -> bool:
        return bool(self._chores) or any(pane.busy for pane in self._shown)

    @property
    def awaited(self) -> bool:
        return bool(self._activity()) or any(pane.busy and pane.awaited for pane in self._shown)

    def close(self) -> None:
        self._pulse.close()
        self._chores.clear()

    def poll(self) -> None:
        attempt = self._steps.attempt
        news = self._steps.refresh()
        if attempt != self._steps.attempt:
            self._panes.clear()
        if self._pulse.take(news):
            for pane in self._panes.values():
                if pane.following:
                    pane.follow()
        self._tiler.sample()
        if time.monotonic() >= self._findings.due:
            self._chores.setdefault("findings", self._find())
            self._chores.setdefault("usage", self._usage.update())
        self._tile()

    def _find(self) -> Work:
        before = self._findings.silent, self._findings.first_failure
        yield from self._findings.update()
        if before != (self._findings.silent, self._findings.first_failure):
            self._tile()

    def _tile(self) -> None:
        self._nodes = [self._tiler.tile(PaneScope(node)) for node in self._steps.nodes]
        self._list_tiles()
        self._arrange()

    def request(self, request: ViewRequest) -> None:
        before, self._request = self._request, request
        if before is None or (before.view, before.selected) != (request.view, request.selected):
            self._list_tiles()
        self._arrange()

    def _list_tiles(self) -> None:
        view = self._request.view if self._request else View("nodes")
        if view.kind == "single":
            self._tiles = [self._tiler.tile(view.scope)]
        elif view.kind == "tasks":
            self._tiles = [self._tiler.tile(scope) for scope in self._steps.members(view.scope)]
        elif view.kind == "overview":
            self._tiles = sorted(self._nodes, key=lambda tile: tile.urgency)
        else:
            self._tiles = self._nodes
        self._mute = []
        if view.kind in ("nodes", "tasks") and any(tile.size for tile in self._tiles):
            selected, tiles = self._request and self._request.selected, self._tiles
            self._tiles = []
            for tile in tiles:
                # A cancellation, or a launcher that has lost one worker, sends SIGTERM to all alike.
                stands_out = tile.health in ("failed", "lost") and tile.status != "SIGTERM"
                has_pane = self._has_output(tile) or stands_out or tile.scope == selected
                (self._tiles if has_pane else self._mute).append(tile)

    def _has_output(self, tile: Tile) -> bool:
        """Workers share their task's streams, so only reading tells whether one has written."""
        pane = self._panes.get(tile.scope) if tile.scope.worker not in (None, LAUNCHER) else None
        return bool(tile.size) and not (pane and pane.loaded and not pane.rows)

    def _arrange(self) -> None:
        self._shown = []
        if not (self._request and self._tiles):
            return
        request, count = self._request, len(self._tiles)
        selected = index_of(self._tiles, request.selected)
        if request.view.kind == "overview":
            cells = Grid.of_cells([tile.name for tile in self._tiles], request.width, request.height)
            boxes = {selected: Box(0, cells.rows, request.width, request.height - cells.rows)}
        else:
            grid = Grid.of_panes(count, request.width, request.height - bool(self._mute))
            boxes = {index: grid.box(index) for index in grid.page(selected, count)}
        for index, box in boxes.items():
            pane = self.pane(self._tiles[index].scope)
            pane.shape(max(1, box.width - 2), max(1, box.height - 2), request.line_filter)
            pane.poll()
            if self._paused:
                pane.pause()
            self._shown.append(pane)
        for tile in self._mute:
            if tile.scope.worker is not None and (hidden := self._panes.get(tile.scope)):
                hidden.shape(max(1, request.width), 1, request.line_filter)
                hidden.poll()
                self._shown.append(hidden)

    def pane(self, scope: PaneScope) -> Pane:
        pane = self._panes.pop(scope) if scope in self._panes else Pane(self._steps, scope)
        self._panes[scope] = pane  # the most recently used come last
        if len(self._panes) > _KEPT_PANES:
            del self._panes[next(iter(self._panes))]
        return pane

    def work(self, until: float) -> None:
        while self.busy and time.monotonic() < until:
            for pane in self._shown:
                if pane.busy:
                    pane.advance()
            for name, chore in list(self._chores.items()):
                try:
                    next(chore)
                except BaseException as end:
                    del self._chores[name]
                    if not isinstance(end, StopIteration):
                        raise

    def publish(self) -> None:
        if self._request is None:
            return
        steps = self._steps
        only = next(iter(steps.journals.values()), None) if steps.step is not None else None
        problems = [self._pulse.trouble, *steps.unreadable.values(), steps.missing]
        self.picture = Picture(
            steps.job,
            steps.attempt,
            (only.state.info, only.state.outcome) if only else None,
            tuple(steps.journals),
            self._request.view,
            self._tiler.tile(PaneScope()),
            Counter(tile.health for tile in self._nodes),
            self._tiles,
            self._mute,
            {
                pane.scope: PanePicture(
                    list(pane.rows), pane.following, pane.busy and pane.awaited, self._usage.gauge(pane.scope)
                )
                for pane in self._shown
            },
            [Finding("lost", text) for text in problems if text]
            + self._findings.listed
            + self._usage.findings,
            self._activity(),
            self._hit,
            self._message,
        )

    def _activity(self) -> str:
        return next((name for name in ("searching", "saving") if name in self._chores), "")

    def say(self, text: str) -> None:
        self._message = time.monotonic(), text

    def follow(self) -> None:
        self._paused, self._hit = False, None
        for pane in self._panes.values():
            if not pane.following:
                pane.follow()

    def toggle_pause(self) -> None:
        if any(not pane.following for pane in self._shown):
            self.follow()
        else:
            self._paused = True
            self._arrange()

    def save(self, scope: PaneScope, line_filter: LineFilter) -> None:
        if "saving" in self._chores:
            self.say("another pane is still being saved")
        else:
            self._chores["saving"] = save(self._steps, scope, line_filter, self.say)

    def search(
        self, scope: PaneScope, line_filter: LineFilter, query: Query, *, backwards: bool, again: bool
    ) -> None:
        """From the last hit if `again`, or else from the end that it leaves from."""
        start = self._hit.line if again and self._hit else LAST if backwards else FIRST
        self._chores["searching"] = self._search(scope, line_filter, query, start, backwards)

    def stop_searching(self) -> None:
        self._chores.pop("searching", None)
        self._hit = None

    def _search(
        self, scope: PaneScope, line_filter: LineFilter, query: Query, start: Place, backwards: bool
    ) -> Work:
        for line_run in self._steps.line_runs(
            scope, start, backwards=backwards, stderr_only=line_filter.stderr_only
        ):
            if line_run.data is not None and (numbers := query.lines_in(plain(line_run.data))):
                shown = set(line_filter.lines(line_run))
                for number in numbers[:: -1 if backwards else 1]:
                    line = (*line_run.place, number)
                    if number in shown and (line < start if backwards else line > start):
                        self._hit = Hit(query, line, self._member_of(line_run))
                        return
            yield
        if start in (FIRST, LAST) and query is not ERRORS and not line_filter.filter:
            if found := (yield from first_state_with(self._steps, scope, query, line_filter.stderr_only)):
                state, line_run, number = found
                self._hit = Hit(query, (*line_run.place, number), self._member_of(line_run), state)
                self.say(f"a bar has drawn over it: {re.sub(r'[|][^|]*[|]', '|', state, count=1)}")
                return
        which = "" if start in (FIRST, LAST) else "earlier " if backwards else "later "
        self.say(f"no {which}line has {query.text if query is ERRORS else repr(query.text)}")

    def _member_of(self, line_run: LineRun) -> PaneScope | None:
        if line_run.stream is None or line_run.step not in self._steps.journals:
            return None
        return self._steps.member(line_run.step, line_run.stream, line_run.worker)
