"""The verdict and the progress of the job on show. They take long to find, so they have a thread."""

import time

from msgspec import Struct

from stepwire.schemas.evidence import saved_evidence
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.diagnose import examine
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.progress.journals import recent_progress
from stepwire.srun.progress.plot import Chart
from stepwire.srun.progress.result import Position

_LEAST_INTERVAL_SECONDS = 1.0
_REST_PER_SECOND_OF_WORK = 100
_HEADER_BYTES = 16 * 1024
_PLOT_BYTES = 4 << 20
_STEPS_WITH_PROGRESS = 4


class InsightRequest(Struct, frozen=True):
    steps: tuple[StepKey, ...] = ()
    overlay: str = ""
    troubled: bool = False


class Insight(Struct, frozen=True):
    request: InsightRequest = InsightRequest()
    position: Position = Position()
    remarks: list[str] = []
    charts: dict[str, Chart] = {}
    diagnosis: Diagnosis | None = None


def _saved_probes(state: StepState) -> list[TaskProbe]:
    """Those that the watchdog has saved, if nothing was written since."""
    evidence = saved_evidence(state.notices)
    heard_ns = max((stream.last_output_ns for stream in state.streams.values()), default=0)
    return evidence.probes if evidence and heard_ns < evidence.time_ns and not state.outcome else []


class InsightModel:
    """The job's processes are looked at only when the user opens the findings or the stacks."""

    busy = awaited = False

    def __init__(self, backend: Backend) -> None:
        self.insight = Insight()
        self.request = InsightRequest()
        self._backend = backend
        self._catalog = backend.catalog()
        self._due = 0.0

    def poll(self) -> None:
        """It goes by the clock and by the request."""

    def publish(self) -> None:
        """`work` has replaced the insight as a whole."""

    def work(self, until: float) -> None:
        request, began = self.request, time.thread_time()
        looks = request.overlay in ("findings", "stacks")
        if request == self.insight.request and (looks or time.monotonic() < self._due):
            return
        states = {key: self._catalog.state(key) for key in request.steps}
        newest = sorted(states, key=lambda key: (key.step != BATCH, not states[key].outcome, key))
        size = _PLOT_BYTES if request.overlay == "plot" else _HEADER_BYTES
        runs = (
            recent_progress(self._catalog.reader(key), size) for key in newest[::-1][:_STEPS_WITH_PROGRESS]
        )
        run = next((each for each in runs if each.position() != Position() or each.names()), None)
        diagnosis = None
        if request.steps and (looks or request.troubled or (run and run.loss.first)):
            saved = {key: _saved_probes(state) for key, state in states.items()}
            diagnosis = examine(self._catalog, request.steps, self._backend if looks else None, saved)
        plotted = run.names()[:2] if run and request.overlay == "plot" else []
        self.insight = Insight(
            request,
            run.position() if run else Position(),
            [str(each) for each in (run.divergence_text(), run.slowdown()) if each] if run else [],
            {name: Chart.of(name, [run.series(name)]) for name in plotted if run},
            diagnosis,
        )
        rest = max(_LEAST_INTERVAL_SECONDS, (time.thread_time() - began) * _REST_PER_SECOND_OF_WORK)
        over = all(state.outcome for state in states.values())
        self._due = float("inf") if over else time.monotonic() + rest
