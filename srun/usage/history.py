"""A step's usage, from the newest report of each of its nodes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct

from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.schemas.errors import Malformed, VersionError
from stepwire.schemas.frames import Batch, Usage
from stepwire.schemas.hostlist import compress, natural_key
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import clip, printable
from stepwire.schemas.usage import GpuPoint, NodePoint, NodeUsage, RankPoint, RankSeries, unpack_usage

Point = TypeVar("Point", RankPoint, NodePoint, GpuPoint)
MS_NS = 1_000_000


class NodeHistory(Struct, eq=False):
    name: str
    began_ns: int
    """By the clock of the journal. The report's times count from here."""
    usage: NodeUsage
    members: "list[RankHistory]" = []

    def time_ns(self, ms: int) -> int:
        return self.began_ns + ms * MS_NS

    @property
    def peak_kib(self) -> int:
        """A process that the kernel has killed met the limit, though no sample may show that."""
        usage = self.usage
        peaks = [*(each.memory_kib for each in usage.points), *(each.peak_kib for each in usage.ranks)]
        peak_kib = max(peaks, default=0)
        return (
            usage.limit_kib
            if usage.oom_kills and usage.limit_kib
            else min(peak_kib, usage.limit_kib or peak_kib)
        )


class RankHistory(Struct, eq=False):
    number: int | None
    """None for a task that only launches the ranks."""
    node: NodeHistory
    series: RankSeries

    @property
    def points(self) -> list[RankPoint]:
        return self.series.points

    @property
    def seconds(self) -> float:
        """A task has run since the step began, and a worker since about its first sample."""
        return (self.points[-1].ms - (0 if self.series.worker is None else self.points[0].ms)) / 1000


class StepUsage(Struct, eq=False):
    nodes: list[NodeHistory] = []
    members: list[RankHistory] = []
    """The ranks, and the launchers."""
    unheard: list[str] = []
    """Nodes without a report."""

    @property
    def ranks(self) -> list[RankHistory]:
        return [each for each in self.members if each.number is not None]


def _reports(reader: JournalReader, position: int) -> Iterator[tuple[int, NodeUsage]]:
    record = reader.read(position) if position >= 0 else None
    if isinstance(record, Record) and isinstance(batch := record.content(), Batch):
        for frame in reversed(batch.frames):
            if isinstance(frame, Usage):
                with suppress(Malformed, VersionError):
                    yield frame.time_ns, unpack_usage(frame.data)


def read_usage(reader: JournalReader, state: StepState) -> StepUsage:
    """Reads one record for each node."""
    found = StepUsage()
    for source in sorted(state.sources, key=lambda each: each.usage_at):
        if report := next(_reports(reader, source.usage_at), None):
            add_node(found, source.node, *report)
        elif source.node:
            found.unheard.append(source.node)
    found.nodes.sort(key=lambda each: natural_key(each.name))
    found.members.sort(key=lambda each: (each.number is None, each.number, each.series.task))
    return found


def add_node(step: StepUsage, name: str, time_ns: int, usage: NodeUsage) -> None:
    step.nodes.append(node := NodeHistory(printable(name), time_ns - usage.ms * MS_NS, usage))
    launchers = {each.task for each in usage.ranks if each.worker is not None}
    for series in (each for each in usage.ranks if each.points):
        is_rank = series.worker is None and series.task not in launchers
        node.members.append(RankHistory(series.task if is_rank else series.worker, node, series))
    node.members.sort(key=lambda each: (each.number is None, each.number))
    step.members += node.members


def since(points: Sequence[Point], ms: float) -> list[Point]:
    """From the last one at or before that time."""
    start = max((index for index, each in enumerate(points) if each.ms <= ms), default=0)
    return list(points[start:])


def pace(points: Sequence[Any], counter: str, per: str = "ms") -> float:
    """How much one counter has gained for each unit of another."""
    span = getattr(points[-1], per) - getattr(points[0], per) if points else 0
    return float(getattr(points[-1], counter) - getattr(points[0], counter)) / span if span > 0 else 0.0


def rank_names(ranks: Sequence[RankHistory]) -> str:
    if numbers := sorted({each.number for each in ranks if each.number is not None}):
        return f"rank{'s' * (len(numbers) > 1)} {clip(format_ranks(numbers), 32)}"
    return f"the launcher of task {ranks[0].series.task}"


def node_names(names: Sequence[str]) -> str:
    return clip(printable(compress(sorted(set(names), key=natural_key))), 48)
