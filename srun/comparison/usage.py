"""What differs in what two runs used."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import fmean

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.text import size_text
from stepwire.srun.comparison.result import Change
from stepwire.srun.comparison.run import Run
from stepwire.srun.usage.history import StepUsage, pace, read_usage

_NOTABLE_RATIO = 1.2
_LEAST_SECONDS = 5.0
"""Of a shorter step, a mean says only how it started."""
_LEAST_KIB = 32 * 1024

Figures = dict[str, float]
_MEASURES: dict[str, tuple[float, Callable[[float], str]]] = {
    "peak memory of a rank": (_LEAST_KIB, lambda kib: size_text(kib * 1024)),
    "busy cores of a rank": (0.2, "{:.1f}".format),
    "peak memory of a GPU": (_LEAST_KIB, lambda kib: size_text(kib * 1024)),
    "GPU use": (0.1, "{:.0%}".format),
}
"""The least difference that counts, and how a figure is shown."""


def figures(steps: list[StepUsage]) -> Figures:
    """Peaks are of all steps, and means of the one that took the most CPU time."""
    found: Figures = {}
    if not (steps := [step for step in steps if step.ranks]):
        return found
    found["peak memory of a rank"] = max(rank.series.peak_kib for step in steps for rank in step.ranks)
    gpus = [gpu for step in steps for node in step.nodes for gpu in node.usage.gpus]
    if held := [point.memory_kib for gpu in gpus for point in gpu.points]:
        found["peak memory of a GPU"] = max(held)
    busiest = max(steps, key=lambda step: sum(rank.points[-1].cpu_ms for rank in step.ranks))
    if lasting := [rank for rank in busiest.ranks if rank.seconds >= _LEAST_SECONDS]:
        found["busy cores of a rank"] = fmean(
            each.points[-1].cpu_ms / 1000 / each.seconds for each in lasting
        )
        gpus = [gpu for node in busiest.nodes for gpu in node.usage.gpus]
        if telling := [gpu for gpu in gpus if gpu.tells_use and len(gpu.points) > 1]:
            found["GPU use"] = fmean(pace(gpu.points, "busy_ms") for gpu in telling)
    return found


def notable(before: Figures, after: Figures) -> Iterator[Change]:
    for name, (least, text) in _MEASURES.items():
        if name in before and name in after:
            low, high = sorted((before[name], after[name]))
            if high - low >= least and high >= low * _NOTABLE_RATIO:
                yield Change("usage", name, text(before[name]), text(after[name]))


def _steps(run: Run) -> Iterator[StepUsage]:
    for state in run.states:
        with suppress(StepwireError):
            yield read_usage(run.catalog.reader(state.info.key), state)


def usage_changes(a: Run, b: Run) -> Iterator[Change]:
    return notable(figures([*_steps(a)]), figures([*_steps(b)]))
