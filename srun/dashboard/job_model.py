"""The reading side of a job's page. It lives in the worker's thread, and publishes pictures."""

import time
from collections import Counter

from msgspec import Struct
from textual.strip import Strip

from stepwire.schemas.jobs import Job
from stepwire.schemas.steps import Outcome, StepInfo
from stepwire.srun.dashboard.escapes import plain
from stepwire.srun.dashboard.findings import Finding, Findings
from stepwire.srun.dashboard.journal import FIRST, LAST, Place
from stepwire.srun.dashboard.layout import Box, Grid
from stepwire.srun.dashboard.pane import Lens, Pane, Work
from stepwire.srun.dashboard.pulse import Pulse
from stepwire.srun.dashboard.query import ERRORS, Query
from stepwire.srun.dashboard.saving import save
from stepwire.srun.dashboard.steps import Scope, Steps
from stepwire.srun.dashboard.tiles import Tile, Tiler

_KEPT_PANES = 128


class View(Struct, frozen=True):
    kind: str
    """nodes, tasks, overview or single."""
    scope: Scope = Scope()

    def tile_of(self, member: Scope) -> Scope:
        """The tile that holds a task's or a file's output."""
        return self.scope if self.kind == "single" else member if self.kind == "tasks" else Scope(member.node)


class Wish(Struct, frozen=True):
    view: View
    selected: Scope | None
    lens: Lens
    width: int
    height: int


class PanePicture(Struct, frozen=True):
    rows: list[tuple[Place, Strip]]
    following: bool
    reading: bool


class Hit(Struct, frozen=True):
    query: Query
    line: Place
    member: Scope | None


class Picture(Struct, frozen=True):
    job: Job
    attempt: int
    step: tuple[StepInfo, Outcome | None] | None
    """If one step was asked for."""
    step_count: int
    view: View
    total: Tile
    healths: Counter[str]
    tiles: list[Tile]
    panes: dict[Scope, PanePicture]
    findings: list[Finding]
    activity: str
    hit: Hit | None
    message: tuple[float, str]


def index_of(tiles: list[Tile], scope: Scope | None) -> int:
    return next((index for index, tile in enumerate(tiles) if tile.scope == scope), 0)


class JobModel:
    def __init__(self, steps: Steps) -> None:
        self.picture: Picture | None = None
        self._steps = steps
        self._findings = Findings(steps)
        self._tiler = Tiler(steps, self._findings)
        self._pulse = Pulse(steps)
        self._wish: Wish | None = None
        self._nodes: list[Tile] = []
        self._tiles: list[Tile] = []
        self._panes: dict[Scope, Pane] = {}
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
        self._tile()

    def _find(self) -> Work:
        before = self._findings.silent, self._findings.first_failure
        yield from self._findings.update()
        if before != (self._findings.silent, self._findings.first_failure):
            self._tile()

    def _tile(self) -> None:
        self._nodes = [self._tiler.tile(Scope(node)) for node in self._steps.nodes]
        self._list_tiles()
        self._arrange()

    def wish(self, wish: Wish) -> None:
        before, self._wish = self._wish, wish
        if before is None or before.view != wish.view:
            self._list_tiles()
        self._arrange()

    def _list_tiles(self) -> None:
        view = self._wish.view if self._wish else View("nodes")
        if view.kind == "single":
            self._tiles = [self._tiler.tile(view.scope)]
        elif view.kind == "tasks":
            self._tiles = [self._tiler.tile(scope) for scope in self._steps.members(view.scope)]
        elif view.kind == "overview":
            self._tiles = sorted(self._nodes, key=lambda tile: tile.urgency)
        else:
            self._tiles = self._nodes

    def _arrange(self) -> None:
        self._shown = []
        if not (self._wish and self._tiles):
            return
        wish, count = self._wish, len(self._tiles)
        selected = index_of(self._tiles, wish.selected)
        if wish.view.kind == "overview":
            cells = Grid.of_cells([tile.name for tile in self._tiles], wish.width, wish.height)
            boxes = {selected: Box(0, cells.rows, wish.width, wish.height - cells.rows)}
        else:
            grid = Grid.of_panes(count, wish.width, wish.height)
            boxes = {index: grid.box(index) for index in grid.page(selected, count)}
        for index, box in boxes.items():
            pane = self._pane(self._tiles[index].scope)
            pane.shape(max(1, box.width - 2), max(1, box.height - 2), wish.lens)
            pane.poll()
            if self._paused:
                pane.pause()
            self._shown.append(pane)

    def _pane(self, scope: Scope) -> Pane:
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
        if self._wish is None:
            return
        steps = self._steps
        only = next(iter(steps.journals.values()), None) if steps.step is not None else None
        problems = [self._pulse.trouble, *steps.unreadable.values()]
        self.picture = Picture(
            steps.job,
            steps.attempt,
            (only.state.info, only.state.outcome) if only else None,
            len(steps.journals),
            self._wish.view,
            self._tiler.tile(Scope()),
            Counter(tile.health for tile in self._nodes),
            self._tiles,
            {
                pane.scope: PanePicture(
                    [(row.place, row.strip) for row in pane.rows], pane.following, pane.busy and pane.awaited
                )
                for pane in self._shown
            },
            [Finding("lost", text) for text in problems if text] + self._findings.listed,
            self._activity(),
            self._hit,
            self._message,
        )

    def _activity(self) -> str:
        return next((name for name in ("searching", "saving") if name in self._chores), "")

    def say(self, text: str) -> None:
        self._message = time.monotonic(), text

    def scroll(self, scope: Scope, rows: int) -> None:
        self._pane(scope).scroll(rows)

    def rewind(self, scope: Scope) -> None:
        self._pane(scope).rewind()

    def jump(self, scope: Scope, line: Place) -> None:
        self._pane(scope).jump(line)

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

    def save(self, scope: Scope, lens: Lens) -> None:
        if "saving" in self._chores:
            self.say("another pane is still being saved")
        else:
            self._chores["saving"] = save(self._steps, scope, lens, self.say)

    def search(self, scope: Scope, lens: Lens, query: Query, *, backwards: bool, again: bool) -> None:
        """From the last hit if `again`, or else from the end that it leaves from."""
        start = self._hit.line if again and self._hit else LAST if backwards else FIRST
        self._chores["searching"] = self._search(scope, lens, query, start, backwards)

    def stop_searching(self) -> None:
        self._chores.pop("searching", None)
        self._hit = None

    def _search(self, scope: Scope, lens: Lens, query: Query, start: Place, backwards: bool) -> Work:
        for passage in self._steps.passages(scope, start, backwards=backwards, stderr_only=lens.stderr_only):
            if passage.data is not None and (numbers := query.lines_in(plain(passage.data))):
                shown = set(lens.lines(passage))
                for number in numbers[:: -1 if backwards else 1]:
                    line = (*passage.place, number)
                    if number in shown and (line < start if backwards else line > start):
                        known = passage.stream is not None and passage.step in self._steps.journals
                        member = self._steps.member(passage.step, passage.stream or 0) if known else None
                        self._hit = Hit(query, line, member)
                        return
            yield
        which = "" if start in (FIRST, LAST) else "earlier " if backwards else "later "
        self.say(f"no {which}line has {query.text if query is ERRORS else repr(query.text)}")
