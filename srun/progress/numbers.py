"""The numbers in one line, or in one state of a progress bar."""

import re

from msgspec import Struct

from stepwire.srun.progress.counters import Span
from stepwire.srun.progress.layouts import layout_of

_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}(?!\d)")
_SCALES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


class Numbers(Struct, gc=False):
    step: int | None
    total: int | None
    values: dict[str, float]
    """A bar's speed is `rate`, in steps per second."""
    is_bar: bool = False


def number(text: str) -> float:
    """Also 1,200, 7k, a decimal comma and Fortran's 3.8D-01."""
    if "," in text and not _THOUSANDS.match(text):
        text = text.replace(",", ".")
    text = text.lower().replace(",", "").replace("d", "e").replace("−", "-")
    return float(text[:-1]) * _SCALES[text[-1]] if text[-1] in _SCALES else float(text)


def rate_of(value: float, seconds: float) -> float:
    return 1 / (value * seconds) if seconds and value else value


def read_numbers(text: str) -> Numbers | None:
    layout = layout_of(text)
    if layout and layout.end and (glued := read_numbers(text[layout.end :])) and glued.values:
        if (bar := read_numbers(text[: layout.end])) and not glued.is_bar:
            bar.values |= glued.values
            return bar
    if not layout or layout.kind == "header" or not (layout.values or layout.step):
        return None

    def whole(span: Span | None) -> int | None:
        return round(number(text[slice(*span)])) if span else None

    values = {name: number(text[slice(*at)]) for name, at in zip(layout.names, layout.values, strict=True)}
    if layout.seconds:
        values["rate"] = rate_of(values["rate"], layout.seconds)
    return Numbers(whole(layout.step), whole(layout.total), values, layout.kind in ("bar", "row"))
