"""Whether memory that grows meets its limit before the job ends. No I/O and no clock."""

from collections.abc import Sequence
from itertools import accumulate

from stepwire.schemas.errands import ERRAND_KIB
from stepwire.schemas.text import age_text
from stepwire.schemas.usage import NodePoint
from stepwire.srun.foresight.forecast import Forecast
from stepwire.srun.foresight.lines import Line
from stepwire.srun.foresight.marks import step_of_work
from stepwire.srun.usage.flags import Need, memory_flag
from stepwire.srun.usage.history import StepUsage, pace, since
from stepwire.srun.usage.memory import Growth, growths

_LEAST_SECONDS = 8.0
_SEEN_SHARE = 0.5
"""Of the time that is left. Caches and allocators grow for a while too."""
_MOST_SEEN_SECONDS = 1800.0
_STEADY = 0.85
_LEAST_STEPS = 3
_TOLERANCE = 1.05


def _without_errands(points: Sequence[NodePoint]) -> list[NodePoint]:
    """Each errand of ours is a brief peak in the job's memory, which in a small job would hide the line."""
    floors = [*accumulate((each.memory_kib for each in reversed(points)), min)][::-1]
    return [
        each._replace(memory_kib=max(floor, each.memory_kib - ERRAND_KIB))
        for each, floor in zip(points, floors, strict=True)
    ]


def lasting_growth(usage: StepUsage) -> Growth | None:
    """The one that is nearest to its limit."""
    for node in usage.nodes:
        node.usage.points = _without_errands(node.usage.points)
    return next(filter(_is_lasting, growths(usage)), None)


def _is_lasting(growth: Growth) -> bool:
    """It has gone on for long enough, and does not level off."""
    left = (growth.full_ns - growth.node.time_ns(growth.end_ms)) / 1e9
    if not growth.goes_on or growth.seconds < max(
        _LEAST_SECONDS, min(_MOST_SEEN_SECONDS, left * _SEEN_SHARE)
    ):
        return False
    recent = since(growth.node.usage.points, growth.end_ms - growth.seconds * 1000 / 3)
    return pace(recent, "memory_kib") * 1024 * 1000 >= growth.bytes_per_second * _STEADY


def _came_with_steps(growth: Growth, writers: Sequence[Sequence[Line]]) -> bool:
    """Loading a data set grows too, but makes no steps."""
    start, seconds = growth.start_ns / 1e9, growth.seconds
    for lines in writers:
        texts = (
            (each.seconds, each.data.decode(errors="replace")) for each in lines if each.seconds >= start
        )
        firsts = {step: at for at, text in reversed([*texts]) if (step := step_of_work(text))}
        times = sorted(firsts.values())
        if len(times) >= _LEAST_STEPS and times[0] < start + seconds / 2 < times[-1]:
            return True
    return False


def will_fill(
    step: str, growth: Growth, writers: Sequence[Sequence[Line]], now_ns: int, job_seconds: float | None
) -> Forecast | None:
    """The job ends in `job_seconds`, by its own progress or its time limit, if that is known."""
    left, usage = max(0, growth.full_ns - now_ns) / 1e9, growth.node.usage
    if (job_seconds is not None and job_seconds <= left * _TOLERANCE) or not _came_with_steps(
        growth, writers
    ):
        return None
    when = "meets the limit" if usage.limit_kib else "fills the node"
    text, needed, advice = f"{growth.words()}; at this rate it {when} in {age_text(left)}", None, []
    if job_seconds is not None:
        needed = round(growth.capacity_kib * 1024 + (job_seconds - left) * growth.bytes_per_second)
    if needed and usage.limit_kib:
        advice = [memory_flag(Need(given=usage.request, memory_kib=needed // 1024))]
        text += f"; to last, it needs {advice[0]}"
    return Forecast(
        resource="memory",
        step=step,
        text=text,
        advice=[*advice, f"stepwire usage {step}"],
        seconds_left=round(left),
        limit=growth.capacity_kib * 1024,
        needed=needed,
    )
