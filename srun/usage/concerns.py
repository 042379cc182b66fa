"""What is amiss in a step's usage, whatever its output says."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Literal

from msgspec import Struct

from stepwire.schemas import limits
from stepwire.schemas.text import counted, printable, size_text
from stepwire.schemas.usage import GpuSeries, Room
from stepwire.srun.usage.history import (
    NodeHistory,
    RankHistory,
    StepUsage,
    node_names,
    pace,
    rank_names,
    since,
)

_FULL_BYTES = limits.MIB
_LEAST_SECONDS = 5
_IDLE_SECONDS = 60
"""A program may take this long to load."""
_IDLE_SHARE = 0.1
_BROKEN = {
    48: "a double-bit ECC error",
    64: "a row of memory that could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
}
"""The Xids for which an administrator would take a node out."""
_OF_THE_PROGRAM = {13: "a fault in a kernel", 31: "an illegal address", 43: "a fault of the program"}
_TEARDOWN_XID = 45


class Concern(Struct, frozen=True):
    kind: Literal["full", "crowded", "shared gpu", "idle", "broken gpu", "xid"]
    text: str
    nodes: Sequence[NodeHistory]
    ranks: Sequence[RankHistory] = ()
    advice: Sequence[str] = ()
    time_ns: int = 0
    room: Room | None = None


def full_rooms(step: StepUsage) -> Iterator[Concern]:
    found: dict[tuple[bytes, str], list[tuple[NodeHistory, Room]]] = defaultdict(list)
    for node in step.nodes:
        for room in node.usage.rooms:
            if room.quota_bytes is not None and room.quota_bytes < _FULL_BYTES:
                found[room.path, "quota"].append((node, room))
            elif room.free_bytes < min(_FULL_BYTES, room.total_bytes // 20) or room.free_files == 0:
                found[room.path, "files" if room.free_files == 0 else "bytes"].append((node, room))
    for (path, what), places in found.items():
        nodes, room, name = [node for node, _ in places], places[0][1], printable(path)
        where = f"{name} on {node_names([each.name for each in nodes])}"
        text, command = {
            "quota": (f"your quota is used up in {name}", "quota -s"),
            "files": (f"{where} has room for no more files", "df -i {}"),
            "bytes": (
                f"{where} is full: {size_text(room.free_bytes)} of {size_text(room.total_bytes)} is free",
                "df -h {}",
            ),
        }[what]
        yield Concern("full", text, nodes, advice=[command.format(shlex.quote(printable(path)))], room=room)


def core_count(cores: str) -> int:
    ranges = (each.partition("-") for each in cores.split(",") if each)
    return sum(int(last or first) - int(first) + 1 for first, _, last in ranges)


def _demand(ranks: Sequence[RankHistory]) -> tuple[float, float]:
    """The cores that they have used and waited for, in the later half of their time."""
    spans = [since(each.points, each.points[-1].ms - each.seconds * 500) for each in ranks]
    return sum(pace(each, "cpu_ms") for each in spans), sum(pace(each, "queued_ms") for each in spans)


def crowded_cores(step: StepUsage) -> Iterator[Concern]:
    """Only by their binding. Ranks that may run anywhere wait because of other people's work."""
    for node in step.nodes:
        bound: dict[str, list[RankHistory]] = defaultdict(list)
        for rank in node.members:
            if rank.number is not None and rank.seconds >= _LEAST_SECONDS:
                bound[rank.series.cores].append(rank)
        for cores, ranks in bound.items():
            count, (used, queued) = core_count(cores), _demand(ranks)
            workers = sum(max(1, each.series.processes) for each in ranks)
            # Where strangers take most of those cores, the ranks may still want more than all of them.
            is_own_doing = used >= count * 0.4 or used + queued >= count * 1.5
            if 0 < count < min(workers, node.usage.cores) and queued >= count / 2 and is_own_doing:
                yield _crowd(node, ranks, workers, used, queued)


def _crowd(node: NodeHistory, ranks: list[RankHistory], workers: int, used: float, queued: float) -> Concern:
    cores, request = ranks[0].series.cores, node.usage.request
    who = rank_names(ranks) if len(ranks) > 1 else f"{workers} processes of {rank_names(ranks)}"
    share = queued / (used + queued)
    where = f"core{'s' * (core_count(cores) > 1)} {cores} of {node.name}"
    tasks = len({each.series.task for each in ranks})
    wanted = min(workers, ceil(used + queued))
    is_enough = max(request.cpus_per_task, 1) * tasks >= wanted
    advice = "--cpu-bind=none" if is_enough else f"--cpus-per-task={ceil(wanted / tasks)}"
    return Concern(
        "crowded", f"{who} share {where}, and wait for it {share:.0%} of the time", [node], ranks, [advice]
    )


def main_gpu(rank: RankHistory) -> int | None:
    """A rank may also hold a small context on another."""
    return max(rank.series.gpus, key=rank.series.gpus.__getitem__, default=None)


def gpu_of(rank: RankHistory) -> GpuSeries | None:
    return next((each for each in rank.node.usage.gpus if each.index == main_gpu(rank)), None)


def _unused_gpus(node: NodeHistory) -> int:
    ranks = node.members
    return node.usage.request.gpus - len({gpu for each in ranks for gpu in each.series.gpus})


def shared_gpus(step: StepUsage) -> Iterator[Concern]:
    """While others that the step was given have no rank."""
    for node in step.nodes:
        by_gpu: dict[int, list[RankHistory]] = defaultdict(list)
        for rank in node.members:
            if rank.number is not None and (gpu := main_gpu(rank)) is not None:
                by_gpu[gpu].append(rank)
        spare = node.usage.request.gpus - len(by_gpu)
        for gpu, ranks in by_gpu.items():
            if len(ranks) > 1 and spare > 0:
                text = f"{rank_names(ranks)} share GPU {gpu} of {node.name}, and leave {spare} without a rank"
                yield Concern("shared gpu", text, [node], ranks, ["torch.cuda.set_device(local_rank)"])


def idle_gpus(step: StepUsage) -> Iterator[Concern]:
    nodes = [each for each in step.nodes if each.usage.knows_gpus and each.usage.ms >= _IDLE_SECONDS * 1000]
    if unused := [each for each in nodes if _unused_gpus(each) > 0]:
        given = sum(each.usage.request.gpus for each in unused)
        count = sum(_unused_gpus(each) for each in unused)
        names = node_names([each.name for each in unused])
        text = f"no rank has used {count} of the {counted(given, 'GPU')} on {names}"
        yield Concern("idle", text, unused)
    idle = [
        (rank, pace(points, "busy_ms"), pace(points, "joules") * 1000, gpu)
        for rank in step.ranks
        if rank.node in nodes and (gpu := gpu_of(rank)) and gpu.tells_use
        if (points := since(gpu.points, gpu.points[-1].ms / 2)) and len(points) > 2
        if max(pace(points, "busy_ms"), pace(gpu.points, "busy_ms")) < _IDLE_SHARE
    ]
    if idle:
        ranks, (_, busy, watts, gpu) = [each[0] for each in idle], idle[0]
        power = f", at {watts:.0f} of {gpu.most_watts} W" * bool(watts and gpu.most_watts)
        text = f"the GPU{'s' * (len(ranks) > 1)} of {rank_names(ranks)} worked {busy:.0%} of the time{power}"
        yield Concern("idle", text, list(dict.fromkeys(each.node for each in ranks)), ranks)


def gpu_faults(step: StepUsage) -> Iterator[Concern]:
    for node in step.nodes:
        for gpu in node.usage.gpus:
            ranks = [each for each in node.members if main_gpu(each) == gpu.index]
            name = f"GPU {gpu.index} of {node.name}"
            grave = {f"Xid {xid}, {_BROKEN[xid]}": ms for xid, ms in gpu.xids.items() if xid in _BROKEN}
            grave = grave or {printable(text): ms for text, ms in gpu.faults.items()}
            for text in sorted(grave, key=grave.__getitem__)[:1]:
                yield Concern(
                    "broken gpu", f"{name} reported {text}", [node], ranks, (), node.time_ns(grave[text])
                )
            for xid in [each for each in gpu.xids if each != _TEARDOWN_XID][: 0 if grave else 1]:
                meaning = f", {_OF_THE_PROGRAM[xid]}" if xid in _OF_THE_PROGRAM else ""
                yield Concern("xid", f"{name} reported Xid {xid}{meaning}", [node], ranks)


def concerns_of(step: StepUsage) -> list[Concern]:
    """The gravest first. Crowding on one GPU is why the others are idle, and is said in their place."""
    shared = list(shared_gpus(step))
    return [*gpu_faults(step), *full_rooms(step), *(shared or idle_gpus(step)), *crowded_cores(step)]
