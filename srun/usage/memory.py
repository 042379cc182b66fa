"""Whether memory has grown steadily, in which ranks, and when it will meet its limit."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from stepwire.schemas.text import age_text, size_text
from stepwire.srun.usage.history import NodeHistory, RankHistory, StepUsage, rank_names, since

_LEAST_POINTS = 4
_LEAST_MS = 3000
_LEAST_KIB, _LEAST_SHARE = 32 * 1024, 0.1
_OFF_THE_LINE = 0.12
"""As a share of the whole rise. A rise in eight even steps stays within it."""
_NEAR_THE_PEAK, _NEARLY_FULL = 0.98, 0.9
_LAST_MS, _LAST_SHARE = 10_000, 0.1
_CHIEF_SHARE = 0.7
_LEAST_STEP = 0.001


class Growth(Struct, frozen=True):
    """The memory of a node's ranks has risen steadily, up to the newest report or to a death."""

    node: NodeHistory
    start_ms: int
    end_ms: int
    start_kib: int
    end_kib: int
    capacity_kib: int
    ranks: list[RankHistory]
    """Those that account for it. None do if it is in /dev/shm, or in another step."""
    in_children: bool
    goes_on: bool
    """It is steady, and lasts to the newest sample."""
    held_ms: int
    """Until when the memory may have stayed that high."""

    @property
    def seconds(self) -> float:
        return (self.end_ms - self.start_ms) / 1000

    @property
    def start_ns(self) -> int:
        return self.node.time_ns(self.start_ms)

    @property
    def bytes_per_second(self) -> float:
        return (self.end_kib - self.start_kib) * 1024 / self.seconds

    @property
    def full_ns(self) -> int:
        """When it meets the capacity at this rate."""
        seconds = max(0, self.capacity_kib - self.end_kib) * 1024 / self.bytes_per_second
        return self.node.time_ns(self.end_ms) + int(seconds * 1e9)

    def words(self, step: int | None = None) -> str:
        """`step` is the job's own, at the start."""
        who = f"the job's memory on {self.node.name}"
        if self.ranks:
            who = rank_names(self.ranks)
        if self.in_children:
            is_loader = self.ranks[0].series.children.startswith("pt_data_worker")
            who = f"the {'loader workers' if is_loader else 'child processes'} of {who}"
        minute = self.bytes_per_second * 60
        rate = f"{size_text(minute)} a minute" if minute >= 1 << 20 else f"{size_text(minute * 60)} an hour"
        start = f"for {age_text(self.seconds)}" if step is None else f"from step {step}"
        end = f"to {of_limit(self.node, self.end_kib)}"
        if self.ranks and not self.node.usage.limit_kib:
            end = f"to {size_text(sum(each.series.peak_kib for each in self.ranks) * 1024)}"
        elif self.ranks and len(self.ranks) < len(self.node.usage.ranks):
            end = f"until {self.node.name} held {of_limit(self.node, self.end_kib)}"
        return f"{who} grew {rate} {start}, {end}"


def of_limit(node: NodeHistory, kib: int) -> str:
    limit_kib = node.usage.limit_kib
    return size_text(kib * 1024) + (f" of {size_text(limit_kib * 1024)}" if limit_kib else "")


def _steady_start(curve: Sequence[tuple[int, int]]) -> int | None:
    """The first point from which all lie near the line to the last."""
    end_ms, end_kib = curve[-1]
    for index, (start_ms, start_kib) in enumerate(curve[: 1 - _LEAST_POINTS]):
        rise, span = end_kib - start_kib, end_ms - start_ms
        if rise < max(_LEAST_KIB, _LEAST_SHARE * end_kib) or span < _LEAST_MS:
            continue
        errors = [abs(kib - start_kib - rise * (ms - start_ms) / span) / rise for ms, kib in curve[index:]]
        # Neither a level stretch nor the program's loading belongs to it.
        first_rate = (curve[index + 1][1] - start_kib) / max(1, curve[index + 1][0] - start_ms)
        if max(errors) <= _OFF_THE_LINE and 0.1 < first_rate * span / rise < 5:
            return index
    return None


def _uneven_start(curve: Sequence[tuple[int, int]]) -> int | None:
    """A leak follows the rate of the steps, which may change. Then it only rises, and in no one jump."""
    start = len(curve) - 1
    while start and curve[start - 1][1] < curve[start][1] - _LEAST_STEP * curve[-1][1]:
        start -= 1
    rises = [later[1] - earlier[1] for earlier, later in pairwise(curve[start:])]
    is_large = sum(rises) >= max(_LEAST_KIB, _CHIEF_SHARE / 2 * curve[-1][1])
    is_long = len(rises) > _LEAST_POINTS and curve[-1][0] - curve[start][0] >= _LEAST_MS
    return start if is_large and is_long and max(rises) * 2 < sum(rises) else None


def _rise(rank: RankHistory, start_ms: int, end_ms: int, gauge: str) -> int:
    values = [getattr(each, gauge) for each in since(rank.points, start_ms) if each.ms <= end_ms]
    return int(max(values[-2:]) - values[0]) if values else 0


def _growers(
    ranks: list[RankHistory], start_ms: int, end_ms: int, rise_kib: int
) -> tuple[list[RankHistory], bool]:
    rises = {rank: _rise(rank, start_ms, end_ms, "memory_kib") for rank in ranks}
    growers = [rank for rank in ranks if rises[rank] * 3 >= max(rises.values()) > 0]
    grown_kib = sum(map(rises.__getitem__, growers))
    if grown_kib * 2 < rise_kib:
        return [], False
    below_kib = sum(_rise(rank, start_ms, end_ms, "children_kib") for rank in growers)
    return growers, below_kib >= _CHIEF_SHARE * grown_kib


def growth_on(node: NodeHistory) -> Growth | None:
    """At its limit a job may linger for minutes, while the kernel takes its file cache back."""
    points = node.usage.points
    peak_kib = max((each.memory_kib for each in points), default=0)
    top = [at for at, each in enumerate(points) if each.memory_kib >= _NEAR_THE_PEAK * peak_kib]
    curve = [(each.ms, each.memory_kib) for each in points]
    is_full = bool(top) and peak_kib >= _NEARLY_FULL * points[top[-1]].capacity_kib
    ways = [(_steady_start, end) for end in top[-1:] + top[:1] * is_full]
    for find_start, end in [*ways, *((_uneven_start, end) for end in top[:1])]:
        if (start := find_start(curve[: end + 1])) is not None:
            (start_ms, start_kib), last = curve[start], points[end]
            growers, in_children = _growers(node.members, start_ms, last.ms, last.memory_kib - start_kib)
            figures = start_ms, last.ms, start_kib, last.memory_kib, last.capacity_kib
            goes_on = end == len(points) - 1 and find_start is _steady_start
            return Growth(node, *figures, growers, in_children, goes_on, points[top[-1] :][:2][-1].ms)
    return None


def growths(step: StepUsage) -> list[Growth]:
    """The soonest at its limit first. Loading a data set grows too, so ask whether steps were made."""
    found = (growth_on(node) for node in step.nodes)
    return sorted(filter(None, found), key=lambda each: each.full_ns)


def lasted_until(growth: Growth, time_ns: int) -> bool:
    slack_ms = max(_LAST_MS, _LAST_SHARE * (growth.end_ms - growth.start_ms))
    return growth.node.time_ns(growth.held_ms + int(slack_ms)) >= time_ns
