"""GPUs: a reading of either maker's, and the history of those that the tasks use."""

from collections.abc import Mapping

from msgspec import Struct

from stepwire.daemons.node.usage.history import extend
from stepwire.schemas.usage import GpuPoint, GpuSeries, NodeUsage, RankSeries


class Gpu(Struct, kw_only=True):
    index: int
    name: str = ""
    used_bytes: int = 0
    total_bytes: int = 0
    busy_percent: int | None = None
    watts: float = 0
    most_watts: float = 0
    processes: dict[int, int] = {}
    """The bytes that each holds."""
    xids: list[int] = []
    """Since the step began."""
    faults: list[str] = []


def record_gpus(usage: NodeUsage, gpus: list[Gpu], ranks: Mapping[int, RankSeries], most_points: int) -> None:
    """`ranks` is by process. Without device cgroups the driver also shows other jobs' GPUs."""
    usage.knows_gpus = True
    known = {each.index: each for each in usage.gpus}
    for gpu in gpus:
        held: dict[int, int] = {}
        for pid in gpu.processes.keys() & ranks.keys():
            rank = ranks[pid]
            held[id(rank)] = held.get(id(rank), 0) + gpu.processes[pid] // 1024
            rank.gpus[gpu.index] = max(rank.gpus.get(gpu.index, 0), held[id(rank)])
        if gpu.index not in known and (held or len(gpus) == usage.request.gpus):
            usage.gpus.append(known.setdefault(gpu.index, GpuSeries(index=gpu.index, name=gpu.name)))
        if series := known.get(gpu.index):
            _record(series, gpu, usage.ms, most_points)


def _record(series: GpuSeries, gpu: Gpu, ms: int, most_points: int) -> None:
    last = series.points[-1] if series.points else GpuPoint(ms)
    busy_ms = last.busy_ms + (ms - last.ms) * (gpu.busy_percent or 0) // 100
    joules = last.joules + round((ms - last.ms) * gpu.watts / 1000)
    extend(series.points, GpuPoint(ms, gpu.used_bytes >> 20 << 10, busy_ms, joules), most_points)
    series.total_kib = gpu.total_bytes // 1024 or series.total_kib
    series.most_watts = round(gpu.most_watts) or series.most_watts
    series.tells_use |= gpu.busy_percent is not None
    series.xids = dict.fromkeys(gpu.xids, ms) | series.xids
    series.faults = dict.fromkeys(gpu.faults, ms) | series.faults
