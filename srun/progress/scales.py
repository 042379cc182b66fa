"""What to plot of several runs, and on which scale. No I/O."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import median

from stepwire.srun.progress.names import is_evaluation
from stepwire.srun.progress.result import Curve, RunCurves, Series

_HIGHER_IS_BETTER = re.compile(
    r"(?:^|[_/])(?:acc\w*|top_?\d|f1|auc|auroc|bleu|rouge\w*|m?iou|m?ap\d*|dice|psnr|ssim|precision|prec|recall"
    r"|rewards?|return|score|^rate|tps|throughput|mfu|tflops)(?:$|[_/\d])"
)
_LOWER_IS_BETTER = re.compile(r"loss|err")
_TAIL = 0.05
_FAR = 10


def higher_is_better(name: str) -> bool:
    return bool(_HIGHER_IS_BETTER.search(name)) and not _LOWER_IS_BETTER.search(name)


def names_of(runs: Sequence[RunCurves]) -> list[str]:
    """The commonest training loss first. Curves come before settings."""
    names = dict.fromkeys(name for run in runs for name in run.series)
    losses = Counter(run.loss for run in runs if run.loss).most_common(1)
    curves = {name for run in runs for name, each in run.series.items() if each.is_curve}
    return sorted(names, key=lambda name: (not losses or name != losses[0][0], name not in curves))


def plotted_names(runs: Sequence[RunCurves], most: int = 2) -> list[str]:
    """Those that make a curve, or else a lone loss. A setting is none."""
    names = names_of(runs)
    curves = [name for name in names if any(name in run.series and run.series[name].is_curve for run in runs)]
    losses = [
        name
        for name in names[:1]
        if any(run.loss == name and run.series[name].axis != "sample" for run in runs)
    ]
    return [*dict.fromkeys(losses + curves)][:most]


def warnings_on(runs: Sequence[RunCurves], names: Sequence[str]) -> list[str]:
    """Each sentence once, with the series that it is about."""
    about: dict[str, dict[str, list[str]]] = {}
    for run in runs:
        for name in filter(run.series.__contains__, names):
            for text in run.series[name].warnings:
                about.setdefault(text, {}).setdefault(name, []).append(run.name)
    found = []
    for text, own in about.items():
        whose = [*dict.fromkeys(run for each in own.values() for run in each)]
        listed = ", ".join(whose[:4]) + ", ..." * (len(whose) > 4)
        found.append(f"{', '.join(own)}{f' of {listed}' * (len(whose) < len(runs))}: {text}")
    return found


def series_called(run: RunCurves, name: str, runs: Sequence[RunCurves]) -> Series | None:
    """One member's training loss stands beside the others', whatever its name."""
    if (
        name not in run.series
        and run.loss
        and not is_evaluation(run.loss)
        and any(each.loss == name for each in runs)
    ):
        name = name if is_evaluation(name) else run.loss
    return run.series.get(name)


def has_outlying_member(curves: Sequence[Curve]) -> bool:
    """Whether most of them would be flat lines on a scale that shows all."""
    spans = sorted(max(ys) - min(ys) for curve in curves if (ys := [y for _, y in curve]))
    values = [y for curve in curves for _, y in curve]
    return len(spans) > 1 and 0 < spans[(len(spans) - 1) // 2] * _FAR < max(values) - min(values)


def best_of(series: Series) -> tuple[float, float] | None:
    choose = max if higher_is_better(series.name) else min
    return choose(series.points, key=lambda point: point[1], default=None)


def smoothed(curve: Curve, weight: float) -> Curve:
    """A moving average that keeps `weight` of the past at each point, and is not drawn towards zero."""
    found, total, share = [], 0.0, 0.0
    for x, y in curve:
        total, share = total * weight + y * (1 - weight), share * weight + 1 - weight
        found.append((x, total / share))
    return found


def usual_range(curves: Sequence[Curve]) -> tuple[float, float] | None:
    """The lowest and highest value, without spikes and without a member that has left the others."""
    spans = []
    for values in filter(None, (sorted(y for _, y in curve) for curve in curves)):
        cut = int(len(values) * _TAIL)
        spans.append((values[cut], values[-1 - cut]))
    if not spans:
        return None
    sizes = sorted(max(abs(low), abs(high)) for low, high in spans)
    usual = median(sizes[: (len(sizes) + 1) // 2])
    spans = [each for each in spans if max(map(abs, each)) <= usual * _FAR] if usual else spans
    low, high = min(low for low, _ in spans), max(high for _, high in spans)
    reach = (high - low) / 2
    near = [y for curve in curves for _, y in curve if low - reach <= y <= high + reach]
    return min(near), max(near)
