"""The verdict, progress and usage of the job on show. They take long to find, so they have a thread."""

import time

from msgspec import Struct

from stepwire.schemas.errors import UsageError
from stepwire.schemas.evidence import saved_evidence
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.diagnose import examine
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.progress.journals import recent_progress
from stepwire.srun.progress.plot import Chart
from stepwire.srun.progress.result import Position, RunCurves
from stepwire.srun.progress.scales import plotted_names, warnings_on
from stepwire.srun.reading.targets import Target
from stepwire.srun.usage.jobs import usage_of
from stepwire.srun.views.usage import Table, charts, gpu_table, rank_table, totals

_LEAST_INTERVAL_SECONDS = 1.0
_REST_PER_SECOND_OF_WORK = 100
_HEADER_BYTES = 16 * 1024
_PLOT_BYTES = 4 << 20
_STEPS_WITH_PROGRESS = 4
_TABLE_ROWS = 128
_REMARKS = 8


class InsightRequest(Struct, frozen=True):
    steps: tuple[StepKey, ...] = ()
    overlay: str = ""
    troubled: bool = False
    attempt: int = 0


class UsageSheet(Struct, frozen=True):
    """Small enough to draw at each key, whatever the size of the job."""

    totals: Table = []
    findings: list[str] = []
    notes: list[str] = []
    advice: list[str] = []
    charts: list[tuple[str, list[str], Chart]] = []
    tables: list[tuple[Table, int, str]] = []
    """Each with how many it has chosen from, and of what."""


class Insight(Struct, frozen=True):
    request: InsightRequest = InsightRequest()
    position: Position = Position()
    remarks: list[str] = []
    charts: dict[str, Chart] = {}
    diagnosis: Diagnosis | None = None
    usage: UsageSheet | None = None


def _usage_sheet(target: Target, *, ask_slurm: bool) -> UsageSheet:
    try:
        usage = usage_of(target, ask_slurm=ask_slurm)
    except UsageError as error:
        return UsageSheet(notes=[str(error)])
    tables = [
        (rank_table(usage, _TABLE_ROWS), len(usage.ranks), "rank"),
        (gpu_table(usage, _TABLE_ROWS), len(usage.gpus), "GPU"),
    ]
    return UsageSheet(
        totals(usage),
        usage.findings[:_REMARKS],
        usage.notes[:_REMARKS],
        usage.advice,
        charts(usage),
        [each for each in tables if each[1]],
    )


def _saved_probes(state: StepState) -> list[TaskProbe]:
    """Those that the watchdog has saved, if nothing was written since."""
    evidence = saved_evidence(state.notices)
    heard_ns = max((stream.last_output_ns for stream in state.streams.values()), default=0)
    return evidence.probes if evidence and heard_ns < evidence.time_ns and not state.outcome else []


class InsightModel:
    """The job's processes are looked at only when the user opens the findings or the stacks."""

    busy = awaited = False

    def __init__(self, backend: Backend, job: int, step: int | None) -> None:
        self.insight = Insight()
        self.request = InsightRequest()
        self._backend = backend
        self._catalog = backend.catalog()
        self._job, self._step = job, step
        self._due = 0.0
        self._usage_mark: object = None

    def poll(self) -> None:
        """It goes by the clock and by the request."""

    def publish(self) -> None:
        """`work` has replaced the insight as a whole."""

    def work(self, until: float) -> None:
        request, began = self.request, time.thread_time()
        looks = request.overlay in ("findings", "stacks")
        if request == self.insight.request and (looks or time.monotonic() < self._due):
            return
        if request.steps != self.insight.request.steps:
            self._catalog.steps(self._job)  # only so does this catalog find the files of a plain job
        states = {key: self._catalog.state(key) for key in request.steps}
        newest = sorted(states, key=lambda key: (key.step != BATCH, not states[key].outcome, key))
        size = _PLOT_BYTES if request.overlay == "plot" else _HEADER_BYTES
        runs = (
            recent_progress(self._catalog.reader(key), size) for key in newest[::-1][:_STEPS_WITH_PROGRESS]
        )
        found = ((each.curves(), each.has_diverged) for each in runs)
        run, has_diverged = next(
            (each for each in found if each[0].position != Position() or each[0].series),
            (RunCurves(name=""), False),
        )
        diagnosis = None
        if request.steps and (looks or request.troubled or has_diverged):
            saved = {key: _saved_probes(state) for key, state in states.items()}
            diagnosis = examine(self._catalog, request.steps, self._backend if looks else None, saved)
        plotted = plotted_names([run]) if request.overlay == "plot" else []
        self.insight = Insight(
            request,
            run.position,
            [*run.remarks, *warnings_on([run], plotted)],
            {name: Chart.of([run.series[name]]) for name in plotted},
            diagnosis,
            self._usage(request, states) if request.overlay == "usage" else None,
        )
        rest = max(_LEAST_INTERVAL_SECONDS, (time.thread_time() - began) * _REST_PER_SECOND_OF_WORK)
        over = all(state.outcome for state in states.values())
        self._due = float("inf") if over else time.monotonic() + rest

    def _usage(self, request: InsightRequest, states: dict[StepKey, StepState]) -> UsageSheet:
        """Read again only when a node has reported, so Slurm is asked once for each opening."""
        job = self._catalog.job(self._job)
        reports = [(key, each.outcome, [s.usage_at for s in each.sources]) for key, each in states.items()]
        if self.insight.usage and self._usage_mark == (job.state, reports):
            return self.insight.usage
        is_sampled = any(source.usage_at >= 0 for each in states.values() for source in each.sources)
        target = Target(self._backend, self._catalog, job, self._step, request.attempt)
        sheet = _usage_sheet(target, ask_slurm=not (job.active and is_sampled))
        self._usage_mark = job.state, reports
        return sheet
