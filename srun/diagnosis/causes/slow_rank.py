"""The history of usage shows a few ranks at work while the others wait for them, step after step."""

from collections.abc import Callable, Sequence
from statistics import fmean as mean
from typing import Any

from stepwire.srun.diagnosis.causes.finding import Finding, Findings, others, verb
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.usage.concerns import gpu_of
from stepwire.srun.usage.history import RankHistory, pace, rank_names, since

_LEAST_LOOKS = 10
_MOSTLY, _APART = 0.7, 0.45
_GPU_SCALE = _MOSTLY / 0.4


def _split(shares: dict[RankHistory, float]) -> tuple[list[RankHistory], list[RankHistory]] | None:
    """The few with a high share, and the rest, if a wide gap parts them."""
    ordered = sorted(shares, key=lambda each: -shares[each])
    for count in range(1, len(ordered) // 2 + 1):
        few, rest = ordered[:count], ordered[count:]
        least, usual = shares[few[-1]], mean(shares[each] for each in rest)
        if least >= _MOSTLY and least - usual >= _APART and least - shares[rest[0]] >= _APART / 2:
            return few, rest
    return None


def _window(points: Sequence[Any], end_ms: float) -> list[Any]:
    return [each for each in since(points, end_ms / 3) if each.ms <= end_ms]


def _looks(counter: str) -> Callable[[RankHistory, float], float | None]:
    def share(rank: RankHistory, end_ms: float) -> float | None:
        points = _window(rank.points, end_ms)
        is_enough = points and points[-1].looks - points[0].looks >= _LEAST_LOOKS
        return pace(points, counter, "looks") if is_enough else None

    return share


def _gpu_idle(rank: RankHistory, end_ms: float) -> float | None:
    """NCCL keeps a waiting rank's GPU busy. Scaled, so that a GPU that rests for 40% of the time counts."""
    points = _window(gpu.points, end_ms) if (gpu := gpu_of(rank)) and gpu.tells_use else []
    return (1 - pace(points, "busy_ms")) * _GPU_SCALE if len(points) >= _LEAST_LOOKS else None


def _computing(rank: RankHistory, end_ms: float) -> float | None:
    """Ranks that wait by polling sleep as one at work may, but use no CPU."""
    points = _window(rank.points, end_ms)
    return min(1, pace(points, "cpu_ms") + pace(points, "queued_ms")) if len(points) >= _LEAST_LOOKS else None


_SIGNS = (
    (_looks("disk_looks"), "waited for a disk", 1.0),
    (_gpu_idle, "left the GPU idle", _GPU_SCALE),
    (_looks("busy_looks"), "was at work", 1.0),
    (_computing, "computed", 1.0),
)


def before_a_cancel(facts: Facts) -> Findings:
    """People cancel a job that is slow, and then ask."""
    return _find(facts, "CANCELLED")


def find(facts: Facts) -> Findings:
    return _find(facts, None, "COMPLETED", "TIMEOUT")


def _find(facts: Facts, *states: str | None) -> Findings:
    """Ranks of one program, while its steps went on. A rank that works alone at the end is no straggler."""
    ranks, last = facts.case.usage.ranks, facts.timeline.last_step()
    if len(ranks) < 2 or not last or len({each.series.program for each in ranks}) > 1:
        return
    if (facts.ending.state if facts.ending else facts.outcome and facts.outcome.state) not in states:
        return
    ends_ms = {each: (last[0][0] - each.node.began_ns) / 1e6 for each in ranks}
    if any(
        each.points[-1].ms < ends_ms[each] * 0.7 or ends_ms[each] < each.points[-1].ms / 2 for each in ranks
    ):
        return
    for measure, words, scale in _SIGNS:
        shares = {each: share for each in ranks if (share := measure(each, ends_ms[each])) is not None}
        if len(shares) == len(ranks) and (parts := _split(shares)):
            few, rest = parts
            # Ranks without any work are not held up. But one of them may only hand the work out.
            working = sum(pace(_window(each.points, ends_ms[each]), "cpu_ms") > 0 for each in rest)
            if working * 2 > len(rest):
                own, usual = (mean(shares[each] for each in part) / scale for part in parts)
                yield _finding(
                    facts, few, f"{words} in {own:.0%} of the samples, and {others(rest)} in {usual:.0%}"
                )
            return


def _finding(facts: Facts, few: list[RankHistory], words: str) -> Finding:
    numbers = {each.number for each in few}
    guilty = [rank for rank in facts.ranks if rank.number in numbers]
    holds = "held" if facts.outcome else verb(few, "holds", "hold")
    return Finding(
        "straggler",
        guilty,
        f"{holds} the others up",
        "a slow rank",
        [f"{verb(few, 'it', 'they')} {words}"],
        remark=f"{rank_names(few)} {holds} the others up: {verb(few, 'it', 'they')} {words}",
        advice=["stepwire usage {job}"],
    )
