"""Curves, and how a terminal shows them."""

import math
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from stepwire.srun.progress.series import Point

Curve = list[tuple[float, float]]
Row = list[tuple[str, int | None]]
"""Pieces of text, each with the number of its curve, or None for the axes."""

_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_BRAILLE = 0x2800
_LABEL_COLUMNS = 10
_LARGEST = 1e300
_LEAST_SPAN_NS = 100_000_000


class Chart(Struct, frozen=True):
    curves: list[Curve]
    x_name: str
    from_zero: bool = False

    @classmethod
    def of(cls, name: str, series: Sequence[Sequence[Point]]) -> "Chart":
        """A rate's axis starts at zero, or a ripple would look like a collapse."""
        return cls(*cls._curves(series), from_zero=name == "rate")

    @staticmethod
    def _curves(series: Sequence[Sequence[Point]]) -> tuple[list[Curve], str]:
        """Over steps; over time where those are unknown, or start again with each epoch."""
        known = [[point for point in each if point.step is not None] for each in series]
        if all(
            len(counted) * 2 >= len(each)
            and all((a.step or 0) <= (b.step or 0) for a, b in pairwise(counted))
            for counted, each in zip(known, series, strict=True)
        ):
            return [[(point.step or 0, point.value) for point in each] for each in known], "step"
        timed = any(each[-1].time_ns - each[0].time_ns > _LEAST_SPAN_NS for each in series if each)
        if timed and all(len({point.time_ns for point in each}) * 2 > len(each) for each in series if each):
            return (
                [[((p.time_ns - each[0].time_ns) / 1e9, p.value) for p in each] for each in series],
                "seconds",
            )
        return [[(n, point.value) for n, point in enumerate(each)] for each in series], "sample"

    def bounds(self) -> tuple[float, float, float, float]:
        """Left, right, bottom and top. No range is empty."""
        xs = [x for curve in self.curves for x, _ in curve] or [0]
        ys = [y for curve in self.curves for _, y in curve if drawable(y)] or [0]
        ys += [0] * self.from_zero
        margin = 0 if max(ys) > min(ys) else abs(ys[0]) / 2 or 1
        return min(xs), max(max(xs), min(xs) + 1), min(ys) - margin, max(ys) + margin


def drawable(value: float) -> bool:
    return math.isfinite(value) and abs(value) < _LARGEST


def draw(chart: Chart, columns: int, rows: int) -> list[Row]:
    """In Braille dots. A value that is not finite is an x in the top row."""
    width, height = max(2, columns - _LABEL_COLUMNS - 1), max(2, rows - 2)
    left, right, bottom, top = chart.bounds()
    dots: dict[tuple[int, int], int] = {}
    owners: dict[tuple[int, int], int] = {}
    broken: set[tuple[int, int]] = set()
    for number, curve in enumerate(chart.curves):
        last: tuple[int, int] | None = None
        for x, y in curve:
            column = round((x - left) / (right - left) * (width * 2 - 1))
            if not drawable(y):
                broken.add((0, column // 2))
                owners[0, column // 2], last = number, None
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
        mark = "x" if place in broken else chr(_BRAILLE + dots[place]) if place in dots else " "
        return mark, owners.get(place)

    lines: list[Row] = []
    for row in range(height):
        value = top - (top - bottom) * row / (height - 1)
        axis = f"{value:.4g} ┤" if row in (0, height // 2, height - 1) else "│"
        lines.append([(axis.rjust(_LABEL_COLUMNS + 1), None), *(cell((row, x)) for x in range(width))])
    first, final = f"{left:.10g}", f"{right:.{10 if chart.x_name == 'step' else 5}g}"
    scale = first + chart.x_name.center(max(0, width - len(first) - len(final))) + final
    indent = " " * _LABEL_COLUMNS
    return [*lines, [(f"{indent}└{'─' * width}", None)], [(f"{indent} {scale}", None)]]
