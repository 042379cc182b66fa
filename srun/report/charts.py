"""A plot as markup: its words as text, and its numbers for charts.js, which draws them."""

import json
import math
from collections.abc import Sequence

from msgspec import Struct

from stepwire.srun.progress.plot import drawable
from stepwire.srun.progress.result import Border, Curve
from stepwire.srun.progress.scales import usual_range
from stepwire.srun.report.logs import SLOTS
from stepwire.srun.report.markup import Html, tag
from stepwire.srun.report.timeline import box

_COLOURS = 6
_STROKES = ("", "dashed", "dotted")
_BORDERS = 200
_BROKEN = 100


class Line(Struct, frozen=True):
    name: str
    number: int
    """It gives the colour, which a run has in all plots."""
    points: Curve
    not_finite: Curve = []
    borders: Sequence[Border] = ()
    is_guessed: bool = False


def swatch(number: int) -> Html:
    return tag(f"i.curve.c{number % _COLOURS}.{_STROKES[number // _COLOURS % len(_STROKES)]}")


def _thinned(curve: Curve, most: int) -> Curve:
    """Each stretch keeps its lowest and its highest point, so no spike is lost."""
    if len(curve) <= most:
        return curve
    size, kept = math.ceil(2 * len(curve) / most), {0, len(curve) - 1}
    for start in range(0, len(curve), size):
        values = [y for _, y in curve[start : start + size]]
        kept.update(start + values.index(each) for each in (min(values), max(values)))
    return [curve[at] for at in sorted(kept)]


def _number(value: float, digits: int) -> float:
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded


def _data(line: Line, most: int) -> dict[str, object]:
    points = _thinned([each for each in line.points if drawable(each[1])], most)
    broken = sorted([*line.not_finite, *(p for p in line.points if not drawable(p[1]))], key=lambda p: p[0])
    epochs = [each for each in line.borders if each.kind == "epoch"]
    others = [each for each in line.borders if each.kind != "epoch"]
    borders = others[:_BORDERS] + epochs * (len(epochs) <= _BORDERS)
    return {
        "xs": [_number(x, 13) for x, _ in points],
        "ys": [_number(y, 7) for _, y in points],
        "broken": [(_number(x, 13), f"{y:.7g}") for x, y in broken[:_BROKEN] + broken[_BROKEN:][-1:]],
        "borders": sorted((_number(each.x, 13), each.kind, each.number) for each in borders),
        "guessed": line.is_guessed,
    }


def plot(
    title: str,
    axis: str,
    lines: Sequence[Line],
    *notes: str,
    most_points: int = 4000,
    from_zero: bool = False,
) -> Html:
    usual = usual_range([[p for p in each.points if drawable(p[1])] for each in lines])
    data = {"lines": [_data(each, most_points) for each in lines], "usual": usual, "fromZero": from_zero}
    keys = (
        tag("button", swatch(each.number), each.name, type="button", aria_pressed="true") for each in lines
    )
    return tag(
        "figure.plot",
        tag("figcaption", tag("h3", title)),
        tag("noscript", "This plot needs JavaScript."),
        tag("p.legend", *keys, hidden=None if len(lines) > 1 or lines[0].name else ""),
        *(tag("p.faint", note) for note in notes),
        data_axis=axis,
        data_plot=json.dumps(data, separators=(",", ":")),
    )


def bars(name: str, values: dict[str, float]) -> Html:
    """For jobs that have printed one value each."""
    ends = [0, *filter(drawable, values.values())]
    lowest, span = min(ends), max(ends) - min(ends) or 1
    cells = []
    for job, value in values.items():
        zero, end = ((each - lowest) / span * SLOTS for each in (0, value if drawable(value) else 0))
        bar = box("bar", min(zero, end), max(zero, end))
        cells += [
            tag("div", job),
            tag("svg", bar, viewBox=f"0 0 {SLOTS} 16", preserveAspectRatio="none"),
            tag("div.end", f"{value:.4g}"),
        ]
    return tag("div", tag("h3", name), tag("div.lanes", *cells))
