"""What a node's share of a step has used so far. Each report is whole, so a reader needs only the newest."""

import operator
import zlib
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas import limits
from stepwire.schemas.errors import Malformed
from stepwire.schemas.wire import FileFormat

_UNPACKED_BYTES = 64 * limits.MIB


class RankPoint(NamedTuple):
    """A gauge is the highest value since the point before. The other fields count from the start."""

    ms: int
    memory_kib: int = 0
    """Of all its processes, without file cache."""
    children_kib: int = 0
    """The part of that below its main process."""
    cpu_ms: int = 0
    queued_ms: int = 0
    """Ready to run, and without a core."""
    read_kib: int = 0
    written_kib: int = 0
    looks: int = 0
    busy_looks: int = 0
    """Those that found its main thread waiting for no other process."""
    disk_looks: int = 0


class NodePoint(NamedTuple):
    ms: int
    memory_kib: int = 0
    capacity_kib: int = 0
    """The job's limit, or without one what it holds and what the node has left."""


class GpuPoint(NamedTuple):
    ms: int
    memory_kib: int = 0
    busy_ms: int = 0
    joules: int = 0


GAUGES = {RankPoint: 2, NodePoint: 2, GpuPoint: 1}
"""How many fields after `ms` are gauges."""


class RankSeries(Struct, kw_only=True, omit_defaults=True):
    task: int
    worker: int | None = None
    """The global rank, under a launcher such as torchrun."""
    program: str = ""
    children: str = ""
    """The name of its largest child."""
    cores: str = ""
    """To which it is bound, as in 0-3,8."""
    processes: int = 0
    """The most that were at work at once."""
    peak_kib: int = 0
    gpus: dict[int, int] = {}
    """The most KiB that it has held on each."""
    points: list[RankPoint] = []


class GpuSeries(Struct, kw_only=True, omit_defaults=True):
    index: int
    name: str = ""
    total_kib: int = 0
    most_watts: int = 0
    tells_use: bool = False
    xids: dict[int, int] = {}
    """When each first came, in ms."""
    faults: dict[str, int] = {}
    """The same for other signs of damage."""
    points: list[GpuPoint] = []


class Room(Struct, frozen=True, array_like=True):
    """A file system in which the tasks work or write."""

    path: bytes
    ms: int
    free_bytes: int
    total_bytes: int
    free_files: int | None = None
    quota_bytes: int | None = None
    """What is left of the user's."""
    is_written: bool = False


class Request(Struct, frozen=True, omit_defaults=True):
    """What Slurm has given on this node. 0 is not known."""

    memory_kib: int = 0
    memory_per_cpu_kib: int = 0
    cpus: int = 0
    cpus_per_task: int = 0
    gpus: int = 0
    tasks: int = 0
    """Told only to a batch script, which has the CPUs of all of them."""


class NodeUsage(Struct, kw_only=True, omit_defaults=True):
    ms: int = 0
    """The time of this report. All times count from the step's start on the node."""
    request: Request = Request()
    cores: int = 0
    """Of the machine."""
    limit_kib: int = 0
    """Of the job's cgroup."""
    oom_kills: int = 0
    points: list[NodePoint] = []
    ranks: list[RankSeries] = []
    gpus: list[GpuSeries] = []
    knows_gpus: bool = False
    """The driver has said which GPUs the tasks use."""
    rooms: list[Room] = []
    notes: list[str] = []


_FORMAT: FileFormat[NodeUsage] = FileFormat("usage", 1, NodeUsage)


def _combined(combine: Callable[[int, int], int], one: Any, other: Any) -> Any:
    return one._make(map(combine, one, other))


def _differences(points: list[Any]) -> list[Any]:
    return points[:1] + [_combined(operator.sub, later, earlier) for earlier, later in pairwise(points)]


def _sums(points: list[Any]) -> Iterator[Any]:
    return accumulate(points, lambda total, more: _combined(operator.add, total, more))


def _with_points(usage: NodeUsage, change: Callable[[list[Any]], Any]) -> NodeUsage:
    return replace(
        usage,
        points=list(change(usage.points)),
        ranks=[replace(each, points=list(change(each.points))) for each in usage.ranks],
        gpus=[replace(each, points=list(change(each.points))) for each in usage.gpus],
    )


def pack_usage(usage: NodeUsage) -> bytes:
    """Differences are small numbers, which take half the room."""
    return zlib.compress(_FORMAT.dumps(_with_points(usage, _differences)), 3)


def _unzipped(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, _UNPACKED_BYTES)
    except zlib.error:
        raise Malformed("a report of usage is damaged") from None


def unpack_usage(data: bytes) -> NodeUsage:
    return _with_points(_FORMAT.loads(_unzipped(data), "a report of usage"), _sums)


def unpack_node_points(data: bytes) -> list[NodePoint]:
    """Cheap enough for a hub, since the ranks' points stay as they are."""
    return [*_sums(_FORMAT.loads(_unzipped(data), "a report of usage").points)]
