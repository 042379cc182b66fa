"""The timeline and the plots. Only shapes are SVG, so that text keeps its size on a phone."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import UNKNOWN
from stepwire.schemas.text import age_text, size_text
from stepwire.srun.progress.plot import Chart, drawable
from stepwire.srun.progress.result import Curve
from stepwire.srun.report.markup import Html, tag
from stepwire.srun.report.survey import SLOTS, Log, Survey

LANES = 64
PLOTS = 6
_COLOURS = 6
CURVES = 2 * _COLOURS
_SEPARATE_LANES = 24
_PLOT_COLUMNS = 400
_SILENT_SHARE = 0.1
_SILENT_SECONDS = 5
_LEGEND = {
    "wrote": "output",
    "silent": "a silence",
    "erred": "an error line",
    "exit.good": "exit 0",
    "exit.bad": "another exit",
    "saved": "stacks saved",
}


def ending(log: Log) -> tuple[str, str]:
    """A few words, and their tone."""
    if log.exit:
        exit = log.exit[0]
        return str(exit) if exit.signal else f"exit {exit.code}", "bad" if exit.failed else "good"
    if log.worker is not None and log.state.outcome:
        return "ended", ""
    if log.task is None or (log.state.outcome and log.state.outcome.state == UNKNOWN):
        return "", ""
    return ("no exit" if log.state.outcome else "running"), ""


def _box(kind: str, left: float, right: float, title: str = "", inset: int = 2) -> Html:
    content = [tag("title", title)] if title else []
    width = f"{max(0, right - left):.2f}"
    return tag(f"rect.{kind}", *content, x=f"{left:.2f}", width=width, y=inset, height=16 - 2 * inset)


def _span(survey: Survey, log: Log) -> tuple[float, float]:
    if survey.files:
        return 0, log.file_slots
    outcome = log.state.outcome
    ended_ns = log.exit[1] if log.exit else outcome.ended_ns if outcome else survey.ended_ns
    return survey.share(log.state.info.started_ns) * SLOTS, survey.share(ended_ns) * SLOTS


def _lane(survey: Survey, logs: list[Log]) -> Html:
    slots, errors, (left, right) = 0, 0, _span(survey, logs[0])
    for log in logs:
        slots, errors = slots | log.slots, errors | log.error_slots
    slot_seconds = (survey.ended_ns - survey.started_ns) / 1e9 / SLOTS
    row = f"{slots:0{SLOTS}b}"[::-1]
    shapes = [_box("alive", left, right, inset=6)]
    is_launcher = logs[0].worker is None and logs[0].state.workers
    is_script = logs[0].state.info.key.step == BATCH and len(survey.states) > len(survey.jobs)
    for pause in () if is_launcher or is_script else re.finditer("(?<=1)0+", row):
        length = min(right, pause.end()) - pause.start()
        seconds = length * slot_seconds
        if length >= SLOTS * _SILENT_SHARE and (survey.files or seconds >= _SILENT_SECONDS):
            title = "only others wrote here" if survey.files else f"silent for about {age_text(seconds)}"
            shapes.append(_box("silent", pause.start(), pause.start() + length, title))
    shapes += [_box("wrote", *run.span()) for run in re.finditer("1+", row)]
    for run in re.finditer("1+", f"{errors:b}"[::-1]):
        shapes.append(_box("erred", *run.span(), "an error line", 0))
    for time_ns, text in survey.marks[:8]:
        if left <= (at := survey.share(time_ns) * SLOTS) <= right:
            shapes.append(_box("saved", at - 0.2, at + 0.2, text, 0))
    words, tone = ending(logs[0])
    if logs[0].exit:
        last = max(math.ceil(right), slots.bit_length(), 1)  # so that no output shows after it
        shapes.append(_box(f"exit.{tone}", last - 1, last, words, 0))
    return tag(
        "svg", *shapes, viewBox=f"0 0 {SLOTS} 16", preserveAspectRatio="none", role="img", aria_label=words
    )


def lanes_of(survey: Survey, blamed: set[Log]) -> list[list[Log]]:
    """A lane for each log. Of many, those that wrote and ended at about the same times share one."""
    logs = list(survey.logs.values())
    if len(logs) <= _SEPARATE_LANES:
        return [[log] for log in logs]
    for grain in (1, 4, 12, 40):
        alike: dict[object, list[Log]] = defaultdict(list)
        for log in logs:
            wrote = tuple(bool(log.slots >> at & (1 << grain) - 1) for at in range(0, SLOTS, grain))
            alike[
                log.state.info.key.step,
                log.worker is None,
                log in blamed,
                ending(log),
                _span(survey, log)[1] // grain,
                wrote,
                bool(log.error_slots),
            ].append(log)
        if len(alike) <= _SEPARATE_LANES:
            break
    return sorted(
        alike.values(), key=lambda lane: (lane[0] not in blamed, ending(lane[0])[1] != "bad", len(lane))
    )


def timeline(
    survey: Survey, lanes: list[list[Log]], name: Callable[[list[Log]], str], blamed: set[Log]
) -> list[Html]:
    cells = []
    for lane in lanes[:LANES]:
        words, tone = ending(lane[0])
        cells += [
            tag("div.blamed" if lane[0] in blamed else "div", name(lane)),
            _lane(survey, lane),
            tag(f"div.end.{tone}", words),
        ]
    first, last = survey.started_ns / 1e9, survey.ended_ns / 1e9
    form = "%H:%M:%S" if last - first < 86400 else "%d %b %H:%M"
    start, middle, end = (time.strftime(form, time.localtime(t)) for t in (first, (first + last) / 2, last))
    if survey.files:
        start, middle, end = "first line", "in the file's order", "last line"
    if len(survey.file_bytes) > 1:
        middle, end = "in each file's order", size_text(max(survey.file_bytes.values()))
    cells += [tag("div"), tag("div.scale", tag("span", start), tag("span.middle", middle), tag("span", end))]
    drawn = "".join(cells)
    keys = tag(
        "p.legend",
        *(
            tag("span", tag(f"i.{kind}"), text)
            for kind, text in _LEGEND.items()
            if f'class="{kind.replace(".", " ")}"' in drawn
        ),
    )
    return [tag("div.lanes", *cells), keys]


def curve_class(number: int) -> str:
    return f"c{number % _COLOURS}" + ".dashed" * (number >= _COLOURS)


def _path(curve: Curve, bounds: tuple[float, float, float, float]) -> str:
    """Each column keeps its lowest and its highest point, so no spike is lost."""
    left, right, bottom, top = bounds
    columns: dict[int, list[float]] = defaultdict(list)
    for x, y in curve:
        if drawable(y):
            columns[round((x - left) / (right - left) * _PLOT_COLUMNS)].append(
                (top - y) / (top - bottom) * 100
            )
    points = [f"{x} {y:.1f}" for x, ys in columns.items() for y in sorted({min(ys), max(ys)}, key=ys.index)]
    return f"M{'L'.join(points)}h0" if points else ""


def bars(name: str, values: dict[str, float]) -> Html:
    """For jobs that have printed one value each."""
    ends = [0, *filter(drawable, values.values())]
    lowest, span = min(ends), max(ends) - min(ends) or 1
    cells = []
    for job, value in values.items():
        zero, end = ((each - lowest) / span * SLOTS for each in (0, value if drawable(value) else 0))
        bar = _box("bar", min(zero, end), max(zero, end))
        cells += [
            tag("div", job),
            tag("svg", bar, viewBox=f"0 0 {SLOTS} 16", preserveAspectRatio="none"),
            tag("div.end", f"{value:.4g}"),
        ]
    return tag("div", tag("h3", name), tag("div.lanes", *cells))


def legend(names: Iterable[str]) -> Html:
    keys = (tag("span", tag(f"i.curve.{curve_class(number)}"), name) for number, name in enumerate(names))
    return tag("p.legend", *keys)


def plot(name: str, chart: Chart) -> Html:
    left, right, bottom, top = bounds = chart.bounds()
    shapes = [tag("path.grid", d="".join(f"M0 {y}H{_PLOT_COLUMNS}" for y in (0, 50, 100)))]
    for number, curve in enumerate(chart.curves):
        shapes.append(tag(f"path.{curve_class(number)}", d=_path(curve, bounds)))
        if (broken := next((x for x, y in curve if not drawable(y)), None)) is not None:
            at = (broken - left) / (right - left) * _PLOT_COLUMNS
            shapes.append(tag("path.broken", tag("title", "not finite from here"), d=f"M{at:.1f} 0V100"))
    box = f"0 0 {_PLOT_COLUMNS} 100"
    ends = (f"{left:.0f}", chart.x_name, f"{right:.0f}")
    return tag(
        "div",
        tag("h3", name, tag("span.faint", " steps per second" if name == "rate" else "")),
        tag(
            "div.plot",
            tag("div.scale.heights", *(tag("span", f"{y:.4g}") for y in (top, (top + bottom) / 2, bottom))),
            tag("svg", *shapes, viewBox=box, preserveAspectRatio="none", role="img", aria_label=name),
            tag("div"),
            tag("div.scale", *(tag("span", text) for text in ends)),
        ),
    )
