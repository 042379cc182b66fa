"""From a step's history to the figures that users see."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import ceil

from stepwire.schemas.text import printable
from stepwire.schemas.usage import GpuSeries
from stepwire.srun.usage.concerns import core_count, crowded_cores
from stepwire.srun.usage.history import NodeHistory, RankHistory, StepUsage, pace
from stepwire.srun.usage.types import GpuSample, GpuUsage, NodeUse, RankUsage, RoomUsage, UsageSample

_BUSIEST_PARTS = 10
_CORE_SLACK = 0.15


def _seconds(node: NodeHistory, ms: int, zero_ns: int) -> float:
    return round((node.time_ns(ms) - zero_ns) / 1e9, 2)


def _cores_given(rank: RankHistory, sharers: int) -> float | None:
    """`sharers` counts the ranks of its task."""
    request, tasks = rank.node.usage.request, {each.series.task for each in rank.node.members}
    of_task = request.cpus_per_task or request.cpus / len(tasks)
    return round(min(of_task / sharers, core_count(rank.series.cores) or of_task), 2) or None


def rank_figures(step: StepUsage, name: str, zero_ns: int) -> list[RankUsage]:
    sharers = Counter(each.series.task for each in step.ranks)
    return [
        RankUsage(
            rank=rank.number,
            node=rank.node.name,
            step=name,
            program=printable(rank.series.program),
            seconds=rank.seconds,
            memory_peak_bytes=rank.series.peak_kib * 1024,
            cpu_seconds=rank.points[-1].cpu_ms / 1000,
            cores_given=_cores_given(rank, sharers[rank.series.task]),
            read_bytes=rank.points[-1].read_kib * 1024,
            written_bytes=rank.points[-1].written_kib * 1024,
            gpus=sorted(rank.series.gpus),
            gpu_memory_peak_bytes=sum(rank.series.gpus.values()) * 1024,
            history=[
                UsageSample(_seconds(rank.node, point.ms, zero_ns), point.memory_kib * 1024, round(cores, 2))
                for before, point in pairwise([rank.points[0], *rank.points])
                if point.memory_kib
                for cores in [pace([before, point], "cpu_ms")]
            ],
        )
        for rank in step.ranks
        if rank.number is not None
    ]


def node_figures(node: NodeHistory, name: str) -> NodeUse:
    usage = node.usage
    return NodeUse(
        node=node.name,
        step=name,
        memory_peak_bytes=node.peak_kib * 1024,
        memory_limit_bytes=(usage.limit_kib or usage.request.memory_kib) * 1024 or None,
        out_of_memory_kills=usage.oom_kills,
        cores_given=usage.request.cpus or None,
        gpus_given=usage.request.gpus,
        rooms=[RoomUsage(printable(r.path), r.free_bytes, r.total_bytes, r.quota_bytes) for r in usage.rooms],
    )


def gpu_figures(node: NodeHistory, gpu: GpuSeries, name: str, zero_ns: int) -> GpuUsage:
    return GpuUsage(
        index=gpu.index,
        node=node.name,
        step=name,
        name=printable(gpu.name),
        memory_peak_bytes=max((each.memory_kib for each in gpu.points), default=0) * 1024,
        memory_bytes=gpu.total_kib * 1024,
        busy=round(pace(gpu.points, "busy_ms"), 2) if gpu.tells_use else None,
        watts=round(pace(gpu.points, "joules") * 1000),
        most_watts=gpu.most_watts,
        faults=[*(f"Xid {xid}" for xid in gpu.xids), *map(printable, gpu.faults)],
        history=[
            GpuSample(
                _seconds(node, pair[1].ms, zero_ns),
                pair[1].memory_kib * 1024,
                round(pace(pair, "busy_ms"), 2),
                round(pace(pair, "joules") * 1000),
            )
            for pair in pairwise(gpu.points)
        ],
    )


def _busiest_cores(rank: RankHistory, with_waits: bool) -> float:
    """In its busiest tenth, so that neither a long start nor one burst decides."""
    points, found = rank.points, [rank.points[-1].cpu_ms / max(1, rank.seconds * 1000)]
    span = max(2000, rank.seconds * 1000 / _BUSIEST_PARTS)
    for index, first in enumerate(points):
        if last := next((each for each in points[index:] if each.ms - first.ms >= span), None):
            found.append(pace([first, last], "cpu_ms") + with_waits * pace([first, last], "queued_ms"))
    return max(found)


def cores_per_task(step: StepUsage) -> int:
    crowds = (each for each in crowded_cores(step) if each.advice[0].startswith("--cpus-per-task"))
    crowded = {rank for each in crowds for rank in each.ranks}
    by_task: dict[int, float] = defaultdict(float)
    for rank in step.ranks:
        by_task[rank.series.task] += _busiest_cores(rank, rank in crowded)
    workers = Counter(each.series.task for each in step.ranks)
    most = max((max(workers[task], ceil(cores - _CORE_SLACK)) for task, cores in by_task.items()), default=0)
    # What a script starts itself, as by mpirun, runs on the CPUs of all the tasks that were asked for.
    return ceil(most / max([1, *(node.usage.request.tasks for node in step.nodes)]))


def peak_of_a_node(nodes: Sequence[NodeHistory]) -> int:
    """In KiB. Steps that share a node at one time add up, unless the job's cgroup has counted them."""
    by_name: dict[str, list[NodeHistory]] = defaultdict(list)
    for node in nodes:
        by_name[node.name].append(node)

    def with_neighbours(node: NodeHistory) -> int:
        beside = (n for n in by_name[node.name] if n.began_ns <= node.began_ns <= n.time_ns(n.usage.ms))
        return node.peak_kib if node.usage.limit_kib else sum(each.peak_kib for each in beside)

    return max(map(with_neighbours, nodes), default=0)
