"""A scope in a few words: what a pane's title and a cell of the overview say."""

import signal
import time
from collections import deque

from msgspec import Struct

from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import UNKNOWN
from stepwire.schemas.text import age_text, size_text
from stepwire.srun.dashboard.findings import LiveFindings
from stepwire.srun.dashboard.steps import PaneScope, PaneStreams, Steps
from stepwire.srun.dashboard.theme import HEALTH

_RATE_SECONDS = 3.0
_LONG_SILENCE_SECONDS = 60
_URGENCY = list(HEALTH)


class Tile(Struct, frozen=True, gc=False):
    scope: PaneScope
    name: str
    health: str
    """A key of HEALTH."""
    status: str
    size: int
    rate: float | None
    """Bytes per second, while anything runs."""
    age_seconds: float | None
    """Since the last output."""
    failed_first: bool
    steps: tuple[StepKey, ...]
    """Those that run, without the batch script."""

    @property
    def urgency(self) -> tuple[int, bool]:
        return _URGENCY.index(self.health), not self.failed_first

    @property
    def flow(self) -> str:
        return size_text(self.size) if self.rate is None else f"{size_text(self.rate)}/s"

    @property
    def age(self) -> str:
        return "no output" if self.age_seconds is None else f"{age_text(self.age_seconds)} ago"


class Tiler:
    def __init__(self, steps: Steps, findings: LiveFindings) -> None:
        self._steps = steps
        self._findings = findings
        self._samples: deque[tuple[float, dict[StepKey, dict[int, int]]]] = deque()

    def sample(self) -> None:
        """Notes the sizes of the streams, from which rates follow."""
        now = time.monotonic()
        if not self._samples or now - self._samples[-1][0] >= _RATE_SECONDS / 4:
            sizes = {
                key: {stream: known.size for stream, known in journal.state.streams.items()}
                for key, journal in self._steps.journals.items()
                if not journal.state.outcome
            }
            self._samples.append((now, sizes))
        while len(self._samples) > 2 and now - self._samples[1][0] >= _RATE_SECONDS:
            self._samples.popleft()

    def tile(self, scope: PaneScope) -> Tile:
        shares = self._steps.shares(scope)
        since, sizes = self._samples[0] if self._samples else (0, {})
        size = growth = heard_ns = 0
        healths: set[str] = set()
        exits: list[Exit] = []
        running = []
        for share in shares:
            state = share.journal.state
            for stream in share.streams():
                known = state.streams[stream]
                size += known.size
                heard_ns = max(heard_ns, known.last_output_ns)
                if not state.outcome:
                    growth += known.size - sizes.get(share.journal.key, {}).get(stream, 0)
            own = self._healths(share)
            healths |= own
            exits += filter(None, (state.tasks[task].exit for task in share.tasks))
            if not (state.outcome or share.journal.abandoned or share.journal.key.step == BATCH):
                running.append(share.journal.key)
        live = bool(healths & {"running", "silent", "starting"})
        now_ns = self._steps.now_ns()
        health = min(healths, key=_URGENCY.index, default="starting")
        # Where one rank prints for all, the others are not silent.
        if health == "running" and (heard_ns or not any(each.journal.state.streams for each in shares)):
            started_ns = max(share.journal.state.info.started_ns for share in shares)
            if now_ns - max(heard_ns, started_ns) > _LONG_SILENCE_SECONDS * 1e9:
                health = "silent"
        worst = max(exits, key=lambda exit: exit.severity, default=None)
        worker = (
            shares[0].journal.state.workers.get(scope.worker) if shares and scope.worker is not None else None
        )
        if worker and worker.exit:
            worst, health = worker.exit, "failed" if worker.exit.failed else "done"
        first = self._findings.first_failure
        return Tile(
            scope,
            self._steps.name(scope),
            health,
            exit_text(worst) if worst and health in ("failed", "done") else health,
            size,
            growth / max(0.2, time.monotonic() - since) if live else None,
            (now_ns - heard_ns) / 1e9 if heard_ns else None,
            first is not None and scope in (first, first.whole),
            tuple(running),
        )

    def _healths(self, share: PaneStreams) -> set[str]:
        journal, state = share.journal, share.journal.state
        over = state.outcome or journal.abandoned
        silent = self._findings.silent.get(journal.key, ())
        healths = set()
        for task in share.tasks:
            known = state.tasks[task]
            source = state.sources[known.source]
            if known.exit:
                healths.add("failed" if known.exit.failed else "done")
            elif state.outcome and state.outcome.state == UNKNOWN:
                healths.add("unknown")  # a log file does not say how a task ended
            elif source.lost or over:
                healths.add("lost")
            else:
                healths.add("silent" if task in silent else "running" if source.joined_ns else "starting")
        if not share.tasks and share.files:
            healths.add(
                "done" if over or all(state.streams[each].ended for each in share.files) else "running"
            )
        return healths or {"lost" if over else "starting"}


def exit_text(exit: Exit) -> str:
    try:
        return signal.Signals(exit.signal).name if exit.signal else f"exit {exit.code}"
    except ValueError:
        return f"signal {exit.signal}"
