"""Curves, and how a terminal shows them."""

import math
from collections.abc import Sequence

from msgspec import Struct

from stepwire.srun.progress.result import Border, Curve, Series
from stepwire.srun.progress.scales import smoothed, usual_range

Row = list[tuple[str, int | None]]
"""Pieces of text, each with the number of its curve, or None for the axes."""

_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_BRAILLE = 0x2800
_LABEL_COLUMNS = 10
_LARGEST = 1e300
BORDER_MARKS = {"epoch": "┴", "restart": "╨", "attempt": "╫"}


class Chart(Struct, frozen=True):
    curves: list[Curve]
    x_name: str
    from_zero: bool = False
    is_log: bool = False
    """Its curves have the logarithms."""
    limits: tuple[float, float] | None = None
    """Values beyond these stand at the edge."""
    borders: Sequence[Border] = ()

    @classmethod
    def of(
        cls, series: Sequence[Series | None], *, log: bool = False, smoothing: float = 0, clips: bool = False
    ) -> "Chart":
        """They have one axis. A rate starts at zero, or a ripple would look like a collapse."""
        known = [each for each in series if each]
        curves = [
            smoothed([p for p in each.points if drawable(p[1])], smoothing) if each else [] for each in series
        ]
        limits = usual_range(curves) if clips else None
        if log:
            curves = [[(x, math.log10(y)) for x, y in curve if y > 0] for curve in curves]
            lowest = min((y for curve in curves for _, y in curve), default=0)
            limits = limits and (
                math.log10(limits[0]) if limits[0] > 0 else lowest,
                math.log10(max(limits[1], 1e-300)),
            )
        for curve, each in zip(curves, series, strict=True):
            curve += [*each.not_finite, *(p for p in each.points if not drawable(p[1]))] if each else []
            curve.sort(key=lambda point: point[0])
        is_rate, borders = known[0].name == "rate" and not log, known[0].borders if len(known) == 1 else ()
        return cls(curves, known[0].axis, is_rate, log, limits, borders)

    def bounds(self) -> tuple[float, float, float, float]:
        """Left, right, bottom and top. No range is empty."""
        xs = [x for curve in self.curves for x, _ in curve] or [0]
        ys = [*(self.limits or (y for curve in self.curves for _, y in curve if drawable(y)))] or [0]
        ys += [0] * self.from_zero
        margin = 0 if max(ys) > min(ys) else 1 if self.is_log else abs(ys[0]) / 2 or 1
        return (
            min(xs),
            max(xs) if max(xs) > min(xs) else min(xs) + max(1, abs(xs[0]) / 1e9),
            0 if self.from_zero and min(ys) == 0 else min(ys) - margin,
            max(ys) + margin,
        )


def drawable(value: float) -> bool:
    return math.isfinite(value) and abs(value) < _LARGEST


def _label(value: float) -> str:
    return next(text for digits in (4, 3, 2, 1) if len(text := f"{value:.{digits}g}") < _LABEL_COLUMNS)


def draw(chart: Chart, columns: int, rows: int) -> list[Row]:
    """In Braille dots. A value that is not finite is an x in the top row, and an outlier an arrow."""
    width, height = max(2, columns - _LABEL_COLUMNS - 1), max(2, rows - 2)
    left, right, bottom, top = chart.bounds()
    dots: dict[tuple[int, int], int] = {}
    owners: dict[tuple[int, int], int] = {}
    marks: dict[tuple[int, int], str] = {}
    for number, curve in enumerate(chart.curves):
        last: tuple[int, int] | None = None
        for x, y in curve:
            column = round((x - left) / (right - left) * (width * 2 - 1))
            if not drawable(y):
                marks[0, column // 2] = "x"
                owners[0, column // 2], last = number, None
                continue
            if not bottom <= y <= top:
                place = 0 if y > top else height - 1, column // 2
                marks.setdefault(place, "↑" if y > top else "↓")
                owners[place], last = number, None
                continue
            row = round((top - y) / (top - bottom) * (height * 4 - 1))
            from_column, from_row = last or (column, row)
            length = max(1, abs(column - from_column), abs(row - from_row))
            for part in range(1, length + 1):
                cell_x, dot_x = divmod(round(from_column + (column - from_column) * part / length), 2)
                cell_y, dot_y = divmod(round(from_row + (row - from_row) * part / length), 4)
                dots[cell_y, cell_x] = dots.get((cell_y, cell_x), 0) | _DOTS[dot_y][dot_x]
                owners[cell_y, cell_x] = number
            last = column, row

    def cell(place: tuple[int, int]) -> tuple[str, int | None]:
        mark = marks.get(place) or (chr(_BRAILLE + dots[place]) if place in dots else " ")
        return mark, owners.get(place)

    lines: list[Row] = []
    for row in range(height):
        value = bottom if row == height - 1 else top - (top - bottom) * row / (height - 1)
        axis = (
            f"{_label(10**value if chart.is_log else value)} ┤"
            if row in (0, height // 2, height - 1)
            else "│"
        )
        lines.append([(axis.rjust(_LABEL_COLUMNS + 1), None), *(cell((row, x)) for x in range(width))])
    first, final = f"{left:.10g}", f"{right:.{10 if chart.x_name == 'step' else 5}g}"
    scale = first + chart.x_name.center(max(0, width - len(first) - len(final))) + final
    indent = " " * _LABEL_COLUMNS
    rule = ["─"] * width
    for kind, mark in BORDER_MARKS.items():
        xs = [each.x for each in chart.borders if each.kind == kind and left < each.x < right]
        for x in xs if len(xs) <= width // 3 else ():
            rule[round((x - left) / (right - left) * (width * 2 - 1)) // 2] = mark
    return [*lines, [(f"{indent}└{''.join(rule)}", None)], [(f"{indent} {scale}", None)]]
