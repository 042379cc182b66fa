"""What each node and rank uses, and what is amiss in that. A node is read again only when it has reported."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas.ids import BATCH, LAUNCHER, StepKey, task_of
from stepwire.srun.dashboard.findings import Finding
from stepwire.srun.dashboard.journal import StepJournal
from stepwire.srun.dashboard.steps import PaneScope, PaneStreams, Steps
from stepwire.srun.usage.concerns import concerns_of, main_gpu
from stepwire.srun.usage.history import (
    NodeHistory,
    RankHistory,
    StepUsage,
    node_names,
    pace,
    read_usage,
    since,
)

_RECENT_MS = 10_000


class Gauge(Struct, frozen=True, gc=False):
    memory_bytes: int
    limit_bytes: int
    """Of the node, whose ranks share it. 0 is none."""
    cores: float
    gpu_busy: float | None
    gpu_bytes: int
    is_past: bool
    """Then memory is the peak, and the rest are averages."""


class _Use(Struct, frozen=True, gc=False):
    now: Gauge
    past: Gauge
    cpu_ms: int


class _Report(Struct, frozen=True):
    """Without the history, which would be too much to hold for thousands of ranks."""

    position: int
    uses: dict[tuple[int, int | None] | None, _Use] = {}
    """By task and worker. None is the node."""
    counts_whole_job: bool = False
    concerns: list[tuple[str, str, bool]] = []
    """Kind, text, and whether it matters only after a failure."""


def _use(node: NodeHistory, ranks: Sequence[RankHistory], *, is_node: bool) -> _Use:
    usage, indexes = node.usage, {main_gpu(each) for each in ranks}
    gpus = [each for each in usage.gpus if each.points and (is_node or each.index in indexes)]
    limit_bytes = (usage.limit_kib or usage.request.memory_kib) * 1024

    def gauge(memory_kib: int, cores: float, *, is_past: bool) -> Gauge:
        spans = [each.points if is_past else since(each.points, usage.ms - _RECENT_MS) for each in gpus]
        busy = [pace(span, "busy_ms") for gpu, span in zip(gpus, spans, strict=True) if gpu.tells_use]
        held_kib = sum(max(each.memory_kib for each in (span if is_past else span[-1:])) for span in spans)
        mean = sum(busy) / len(busy) if busy else None
        return Gauge(memory_kib * 1024, limit_bytes, cores, mean, held_kib * 1024, is_past)

    if is_node and usage.points:
        now_kib, peak_kib = usage.points[-1].memory_kib, node.peak_kib
    else:
        now_kib = sum(each.points[-1].memory_kib for each in ranks)
        peak_kib = sum(each.series.peak_kib for each in ranks)
    cores = sum(pace(since(each.points, usage.ms - _RECENT_MS), "cpu_ms") for each in ranks)
    cpu_ms = sum(each.points[-1].cpu_ms for each in ranks)
    seconds = max((each.seconds for each in ranks), default=0)
    mean_cores = cpu_ms / 1000 / seconds if seconds else 0
    return _Use(gauge(now_kib, cores, is_past=False), gauge(peak_kib, mean_cores, is_past=True), cpu_ms)


def _report(position: int, step: StepUsage) -> _Report:
    """`step` has at most one node."""
    if not step.members:
        return _Report(position)
    node = step.nodes[0]
    report = _Report(position, {None: _use(node, step.members, is_node=True)}, bool(node.usage.limit_kib))
    for each in step.members:
        report.uses[each.series.task, each.series.worker] = _use(node, [each], is_node=False)
    for concern in concerns_of(step):
        is_aside = bool(concern.room and not concern.room.is_written)
        report.concerns.append((concern.kind, concern.text, is_aside))
    return report


def _runs(share: PaneStreams, worker: int | None) -> bool:
    state = share.journal.state
    known = None if worker is None else state.workers.get(worker)
    if state.outcome or share.journal.abandoned or (known and known.exit):
        return False
    return any(not state.tasks[task].exit for task in share.tasks)


class LiveUsage:
    def __init__(self, steps: Steps) -> None:
        self.findings: list[Finding] = []
        self._steps = steps
        self._reports: dict[StepKey, dict[int, _Report]] = {}
        """By source."""

    def update(self) -> Iterator[None]:
        journals = self._steps.journals
        self._reports = {key: self._reports.get(key, {}) for key in journals}
        for key, journal in journals.items():
            reports = self._reports[key]
            for number, source in enumerate(journal.state.sources):
                position = source.usage_at
                if position >= 0 and (number not in reports or reports[number].position != position):
                    step = read_usage(journal.reader, replace(journal.state, sources=[source]))
                    reports[number] = _report(position, step)
                    yield
        # The GPUs of a script are its steps' to use.
        shown = [each for key, each in journals.items() if key.step != BATCH] or [*journals.values()]
        self.findings = [each for journal in shown[::-1] for each in self._findings(journal, len(shown) > 1)]

    def _findings(self, journal: StepJournal, names_step: bool) -> Iterator[Finding]:
        """One of each kind."""
        state = journal.state
        failed = bool(state.outcome and state.outcome.exit.failed)
        kinds: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for number, report in sorted(self._reports[journal.key].items()):
            for kind, text, is_aside in report.concerns:
                if failed or not is_aside:
                    kinds[kind].append((state.sources[number].node, text))
        for kind, ((node, text), *others) in sorted(kinds.items(), key=lambda each: each[0] != "broken gpu"):
            if nodes := [name for name, words in others if name != node and words != text]:
                text += f"; the like on {node_names(nodes)}"
            text = f"{journal.key}: {text}" if names_step else text
            yield Finding("failed" if kind == "broken gpu" else "silent", text, "", PaneScope(node))

    def gauge(self, scope: PaneScope) -> Gauge | None:
        """Of a node, a task or a worker: what runs there, or else what has run."""
        task = None if scope.stream is None else task_of(scope.stream)
        who = None if task is None else (task, None if scope.worker == LAUNCHER else scope.worker)
        running: list[tuple[Gauge, bool]] = []
        ended: list[_Use] = []
        for share in self._steps.shares(scope) if scope.node is not None else ():
            source = share.journal.state.tasks[share.tasks[0]].source if share.tasks else -1
            report = self._reports.get(share.journal.key, {}).get(source)
            if report and (use := report.uses.get(who)):
                if _runs(share, scope.worker):
                    running.append((use.now, report.counts_whole_job))
                else:
                    ended.append(use)
        if running:
            add = max if any(is_whole for _, is_whole in running) else sum
            return replace(
                max((each for each, _ in running), key=lambda each: (each.gpu_bytes, each.gpu_busy or 0)),
                memory_bytes=add([each.memory_bytes for each, _ in running]),
                limit_bytes=max(each.limit_bytes for each, _ in running),
                cores=sum(each.cores for each, _ in running),
            )
        if not ended:
            return None
        peak_bytes = max(each.past.memory_bytes for each in ended)
        return replace(max(ended, key=lambda each: each.cpu_ms).past, memory_bytes=peak_bytes)
