"""The rows of a table of metrics, as a trainer writes it or a spreadsheet saves it again."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from stepwire.schemas import limits

COUNTERS = ("step", "global_step", "iteration", "iter", "epoch")

_TITLE_LINES, _SAMPLED_LINES = 10, 1000
_GROUPED = {mark: re.compile(rf"-?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+(?:[^\d{mark}]\d+)?") for mark in ",."}
_FRACTION = {mark: re.compile(rf"-?[\d,.]*[{mark}]\d+(?:[eE][-+]?\d+)?") for mark in ",."}


def header_in(lines: Iterable[str]) -> tuple[str, list[str]] | None:
    """The delimiter and the names. It takes the lines up to that of the header, which titles may precede."""
    for line in islice(lines, _TITLE_LINES):
        delimiter = max(",;\t", key=line.count)
        header = [each.strip().lower() for each in next(csv.reader([line], delimiter=delimiter), [])]
        if len(header) > 1 and {*COUNTERS} & {*header}:
            return delimiter, header
    return None


def _decimal_mark(header: list[str], rows: list[list[str]], delimiter: str) -> str:
    """By the numbers that can only be read in one way. 1,500 is not among them."""
    cells = [pair for row in rows for pair in zip(header, map(str.strip, row), strict=False)]
    for mark in ",.":
        if any(_FRACTION[mark].fullmatch(cell) and not _GROUPED[mark].fullmatch(cell) for _, cell in cells):
            return mark
    unclear = [cell for name, cell in cells if name not in COUNTERS and _GROUPED[","].fullmatch(cell)]
    if unclear and delimiter != ";":
        raise ValueError(f"{unclear[0]} may have a decimal comma or thousands: save it with decimal points")
    return "," if unclear else "."


def _number(cell: str, mark: str) -> float:
    other = "," if mark == "." else "."
    if other in cell and _GROUPED[other].fullmatch(cell.strip()):
        cell = cell.replace(other, "")
    return float(cell.replace(",", "."))


def rows_in(path: str) -> Iterator[tuple[float | None, dict[str, float]]]:
    """Each step with its values."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        pieces = (each.replace("\0", "") for each in iter(lambda: file.readline(limits.MIB), ""))
        lines = filter(str.strip, pieces)
        if not (found := header_in(lines)):
            raise ValueError("it has no column for the step or epoch")
        (delimiter, header), line, last_cell = found, "", ""
        first = [*islice(lines, _SAMPLED_LINES)]
        mark = _decimal_mark(header, [*csv.reader(first, delimiter=delimiter)], delimiter)
        rows = csv.reader((line := each for each in chain(first, lines)), delimiter=delimiter)
        step = next((each for each in COUNTERS[:-1] if each in header), "")
        for row in (each for each in rows if len(each) == len(header)):
            is_cut = not line.endswith("\n") and 0 < len(row[-1]) < len(last_cell)
            last_cell, values = row[-1] or last_cell, {}
            for name, cell in zip(header, row[:-1] if is_cut else row, strict=False):
                try:
                    if cell:
                        values[name] = _number(cell, mark)
                except ValueError:
                    continue
            if not is_cut or header[-1] not in COUNTERS:
                yield values.pop(step, None), values
            if is_cut:
                raise ValueError("its last row may be cut off")
