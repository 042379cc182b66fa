"""Charts on a terminal, with a colour or a mark for each curve."""

from itertools import groupby

import click

from stepwire.srun.progress.plot import Chart, draw

_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
_MARKS = "●○◆◇■□▲△"


def _painted(text: str, number: int | None, coloured: bool) -> str:
    return click.style(text, _COLOURS[number % len(_COLOURS)]) if coloured and number is not None else text


def legend(name: str, number: int, coloured: bool) -> str:
    return _painted(f"{_MARKS[number % len(_MARKS)]} {name}", number, coloured)


def plot_lines(chart: Chart, columns: int, rows: int, coloured: bool) -> list[str]:
    lines = []
    for row in draw(chart, columns, rows):
        if len(chart.curves) > 1 and not coloured:  # dots would all look alike
            row = [(text if n is None or text in "x↑↓" else _MARKS[n % len(_MARKS)], n) for text, n in row]
        pieces = groupby(row, key=lambda piece: piece[1])
        lines.append(
            "".join(_painted("".join(t for t, _ in same), n, coloured) for n, same in pieces).rstrip()
        )
    return lines
