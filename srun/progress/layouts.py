"""Where the counters and the named numbers stand in one line, or in one state of a progress bar.

Only the digits in `Layout.fixed` bear on a layout, so lines that differ in their other digits share it.
"""

import re
from typing import Literal

from msgspec import Struct

from stepwire.srun.progress.counters import (
    TITLE_CHARACTERS,
    Span,
    counter_in,
    epoch_before,
    epoch_in,
    is_aside,
)
from stepwire.srun.progress.names import is_loss, name_of, side_of
from stepwire.srun.progress.pairs import BLANK, NUMBER, pairs_in

LINE_CHARACTERS = 2000
_COUNTED_LINE_CHARACTERS = 8000
NESTED = "\x01"
"""Stands in for the move of the cursor that follows a bar below another."""

_AMOUNT = r"\d{1,15}(?:\.\d+)?[kMGT]?"
_BAR = re.compile(
    rf"(?:(?:\|\s*|(?<![\w./]))(?P<done>{_AMOUNT})/(?P<total>{_AMOUNT}|\?)"
    rf"|(?<![\w./])(?P<count>{_AMOUNT})[A-Za-z]{{1,12}})"
    rf" \[[\d:]+(?:<[\d:?]+)?, +(?:\?[^,\]]*|(?P<rate>{_AMOUNT})(?P<unit>[^,\]]*))"
    rf"(?P<rest>(?:[^\[\]]|\[[^\]]{{0,200}}\])*)\]",
    re.ASCII,
)
# Those of Keras, and of Rich as Lightning draws them.
_OTHER_BAR = re.compile(
    r"(?<![\d/])(?<!Epoch )(?=\d+/\d+ (?:\[[=>.]+\]|━|- \d+s - ))(\d{1,15})/(\d{1,15})"
    r"|[━╸─] +(\d{1,15})/(\d{1,15})",
    re.ASCII,
)
_FILLING = re.compile(r"\d+%(?:\|| [━─╸]).*|[━╸╺─].*")
_PACE = re.compile(r"(?<![\w.])(\d{1,15}(?:\.\d+)?)(it/s|s/it|[mu]?s/step)", re.ASCII)
_PACE_SECONDS = {"s/it": 1, "s/step": 1, "ms/step": 1e-3, "us/step": 1e-6}
_HINT = re.compile(r'[=:]|loss|step|iter|epoch|train|cost|val|", line ')
_SECOND_HINT = re.compile(
    r"(?:=|：|:(?!\d\d[: ,\]]|\d\d\.\d+ ))\s*\S{0,20}?(?:\d|nan|inf)|/ *\d| of \d"
    r'|loss|step|iter|epoch|cost|nll|\dk? (?:train|val) |", line '
)
"""Both are for lower case. They spare most prose the slow way."""
_EARLY_COUNTER = re.compile(r"(?i)(?:step|iter|iteration|epoch)\W{1,8}\d|^\{'loss'")
_TELLS_OF_A_LOSS = re.compile(r"(?i)loss|(?:\b|avg)(?:cost|nll)\b|^\s*\d+k? (?:train|val) \d+\.\d")
_JUNK = re.compile(
    r"\w(?:Error|Exception|Warning):|slurmstepd|\b(?:srun|stepwire): |CANCELLED AT|NCCL (?:INFO|WARN)"
    r"|(?:Namespace|Config|Arguments)\(|^\s*\(\w+\): \w+\(|^\s*['\"]?[\w.]+['\"]? ?[=:] ?[^ ,]+,$|\w \.{4,} "
    r"|^\s*(?:\+ |export |python[\d.]* )|\s--[a-z][\w-]+[ =].*\s--[a-z]|│ [❱ ] +\d+ .*="
    r"|^(?!.*(?i:step|iter|epoch)\W{1,4}\d.*loss\W{1,4}\d+\.)(?:.*?(?:True|False|None)\b){3}"
)
_GLUED_TROUBLE = re.compile(r"\s/\S+\.py:\d+: \w*Warning: |slurmstepd|srun: ")
_FRAME = re.compile(r'File "[^"]*", line \d|\.py:\d+: \w*Warning: ')
"""A line of code follows."""
_STAMP = re.compile(
    r"\d{2,4}[-/]\d\d[-/]\d{2,4}|(?<![\d.])\d{1,4}:\d\d:\d\d(?:[.,]\d+)?|\b\d\d/\d\d(?= \d\d:\d\d)", re.ASCII
)
_WRITER = re.compile(r"(?i)(?<![a-z])(?:rank|gpu|worker|process)[ _:=#]{0,2}(\d{1,5})\b(?![.%/])", re.ASCII)
HASH = r"\b[0-9a-f]{8}(?:-[0-9a-f]{4,12}){4}\b|\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{6,}\b"
_LOGGER = re.compile(HASH + r"|[\w/.-]*\.py\b|[\w.-]*/[a-z][\w.-]*/[\w/.-]*|\b[a-z_]+(?:\.[a-z_]+)+\b")
_NO_TITLE = re.compile(
    r"\b(?:mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|[a-z]|am|pm"
    r"|info|warning|debug|rank|default|epoch|nan|inf|eta|days?|new best)\b"
)
_COLUMN_GAP = re.compile(r"\s*[|,\t│]\s*|\s{2,}")
_CELL = re.compile(r"[^\s|,│]+")
_NUMERIC_CELL = re.compile(rf"(?i)({NUMBER})(?:/(\d+))?[a-z%]?:?|[\d:.]+|none|-+")
_STEP_COLUMNS = ("step", "steps", "global_step", "iter", "iteration", "batch", "#")

Kind = Literal["line", "bar", "record", "header", "row", "frame"]


class Layout(Struct, kw_only=True):
    kind: Kind = "line"
    """A record is a dictionary as Hugging Face's Trainer prints them, and a frame is a traceback's."""
    names: tuple[str, ...] = ()
    values: tuple[Span, ...] = ()
    step: Span | None = None
    total: Span | None = None
    epoch: Span | None = None
    rank: Span | None = None
    fixed: tuple[Span, ...] = ()
    title: str = ""
    """The words that tell this loop's lines from another's."""
    is_aside: bool = False
    is_junk: bool = False
    is_nested: bool = False
    seconds: float = 0
    """If the last value is the time that a step takes: its unit."""
    end: int | None = None
    """Where another line is glued to a bar."""


def layout_of(text: str, header: tuple[str, ...] = ()) -> Layout | None:
    """`header` has the columns of the writer's last table."""
    is_counted = _EARLY_COUNTER.search(text, 0, TITLE_CHARACTERS) and "loss" in text
    if len(text) > (_COUNTED_LINE_CHARACTERS if is_counted else LINE_CHARACTERS):
        return None
    if " [" in text and (bar := _BAR.search(text)):
        return _of_bar(bar, header)
    if ("/step" in text or "━" in text or "─ " in text or "] - " in text) and (
        bar := _OTHER_BAR.search(text)
    ):
        return _of_other_bar(bar, header)
    if row := _of_row(text, header):
        return row
    if not (_HINT.search(lower := text.lower()) and _SECOND_HINT.search(lower)):
        return None
    if (glued := _GLUED_TROUBLE.search(text)) and "loss" in text[: glued.start()].lower():
        text = text[: glued.start()]
    if _FRAME.search(text):
        return Layout(kind="frame")
    return _of_header(text) or _of_line(text)


def _blanked(text: str, *spans: Span) -> str:
    for start, end in spans:
        text = text[:start] + BLANK * (end - start) + text[end:]
    return text


def _span(match: re.Match[str], group: str) -> Span | None:
    return match.span(group) if (match.groupdict().get(group) or "?") != "?" else None


def _named(layout: Layout, text: str, hidden: str, title_end: int | None = None) -> Layout:
    """Adds the pairs of `hidden`, which is `text` without its counters, and the title before them."""
    pairs = pairs_in(hidden, is_counted=bool(layout.step or layout.epoch))
    measures = [each for each in pairs if each[0] != "epoch"]
    first = min([len(text), *(name[0] for _, name, _ in measures[:1])])
    title = _blanked(text, *(value for _, _, value in pairs))[
        : first if title_end is None else min(first, title_end)
    ]
    if writer := _WRITER.search(text, 0, first):
        layout.rank = writer.span(1)
    title = _LOGGER.sub(" ", title[-TITLE_CHARACTERS:].lower())
    side = side_of(title)
    layout.is_aside = side != "train" and is_aside(title)
    layout.title = " ".join(_NO_TITLE.sub(" ", re.sub(r"[^a-z]+", " ", title)).split())[-60:]
    names = [name for name, _, _ in pairs]
    if side not in ("", "train") and "train" not in map(side_of, names):
        names = [name if side_of(name) or name == "epoch" else f"{side}_{name}" for name in names]
    layout.is_aside &= not any(is_loss(name) and side_of(name) == "train" for name in names)
    layout.names += tuple(names)
    layout.values += tuple(value for _, _, value in pairs)
    layout.fixed = tuple(name for _, name, _ in pairs if re.search(r"\d", text[slice(*name)]))
    layout.fixed += (layout.rank,) if layout.rank else ()
    return layout


def _of_line(text: str) -> Layout | None:
    hidden = _STAMP.sub(lambda stamp: BLANK * len(stamp[0]), text)
    epoch = epoch_in(hidden)
    counter = counter_in(hidden, epoch, has_loss=bool(_TELLS_OF_A_LOSS.search(text)))
    layout = Layout(epoch=epoch.span(1) if epoch else None, is_junk=bool(_JUNK.search(text)))
    if counter:
        layout.step, layout.total = counter.span("done"), _span(counter, "total")
        layout.epoch = layout.epoch or epoch_before(counter)
    _named(layout, text, _blanked(hidden, *(each.span() for each in (epoch, counter) if each)))
    if "epoch" in layout.names:
        layout.epoch = layout.epoch or layout.values[layout.names.index("epoch")]
    elif layout.epoch and layout.names:
        layout.names, layout.values = (*layout.names, "epoch"), (*layout.values, layout.epoch)
    if layout.epoch and not counter and "{'" in text and "'epoch'" in text:
        layout.kind = "record"
    return layout if layout.names or layout.step or layout.epoch else None


def _of_any_bar(layout: Layout, text: str, bar: Span, end: int, header: tuple[str, ...]) -> Layout:
    filling = _FILLING.search(text, 0, bar[0])
    start = filling.start() if filling else bar[0]
    layout.is_nested = text[end : end + 2].startswith((NESTED, "[A")) or text.rstrip().endswith(NESTED)
    if row := _of_row(text[:start], header):
        if not header:
            layout.kind = "row"
        layout.names, layout.values, layout.epoch = row.names, row.values, row.epoch
        return layout
    hidden = _blanked(_STAMP.sub(lambda stamp: BLANK * len(stamp[0]), text[:end]), (start, bar[1]))
    if epoch := epoch_in(hidden[:start]):
        layout.epoch, hidden = epoch.span(1), _blanked(hidden, epoch.span())
    _named(layout, text[:end], hidden, start)
    layout.is_aside |= "B/s" in text[:end]
    return layout


def _of_bar(bar: re.Match[str], header: tuple[str, ...]) -> Layout:
    text = bar.string
    layout = Layout(kind="bar", step=_span(bar, "done") or bar.span("count"), total=_span(bar, "total"))
    _of_any_bar(layout, text, (bar.start(), bar.start("rest")), bar.end(), header)
    if bar["rate"]:
        _add_rate(layout, bar.span("rate"), bar["unit"].startswith("s/") and bar["unit"] != "s/s")
    if len(text[bar.end() :].strip()) > 2:
        layout.end = bar.end()
    return layout


def _of_other_bar(bar: re.Match[str], header: tuple[str, ...]) -> Layout:
    text, group = bar.string, 1 if bar[1] else 3
    layout = Layout(kind="bar", step=bar.span(group), total=bar.span(group + 1))
    pace = _PACE.search(text, bar.end())
    _of_any_bar(layout, text, (bar.start(), pace.end() if pace else bar.end()), len(text), header)
    if pace:
        _add_rate(layout, pace.span(1), _PACE_SECONDS.get(pace[2], 0))
    return layout


def _add_rate(layout: Layout, rate: Span, seconds: float) -> None:
    if "rate" not in layout.names:
        layout.names, layout.values, layout.seconds = (*layout.names, "rate"), (*layout.values, rate), seconds


def _of_header(text: str) -> Layout | None:
    if "loss" not in text.lower() or re.search(r"[=:]|(?<![\w@.-])\d", text):
        return None
    columns = _COLUMN_GAP.split(text.strip(" \t|│"))
    columns = columns if len(columns) > 1 else text.split()
    if len(columns) < 2 or any(len(each) > 30 for each in columns):
        return None
    return Layout(kind="header", names=tuple(each.lower() for each in columns), fixed=((0, len(text)),))


def _of_row(text: str, header: tuple[str, ...]) -> Layout | None:
    """Without a header it only says that this may be a row."""
    cells = []
    for each in _CELL.finditer(text):
        if not (cell := _NUMERIC_CELL.fullmatch(text, *each.span())):
            return None
        cells.append(cell)
    if len(cells) < 2 or not header:
        return Layout(kind="row") if len(cells) > 1 else None
    if len(header) != len(cells):
        header = tuple(" ".join(header).split())
    layout, values = Layout(), {}
    for column, cell in zip(header, cells, strict=True) if len(header) == len(cells) else ():
        if cell[1] and column in _STEP_COLUMNS:
            layout.step, layout.total = cell.span(1), cell.span(2) if cell[2] else None
        elif cell[1] and column in ("epoch", "ep", "e"):
            layout.epoch = values["epoch"] = cell.span(1)
        elif cell[1] and (name := name_of(column)):
            values[name] = cell.span(1)
    layout.names, layout.values = tuple(values), tuple(values.values())
    return layout if any(map(is_loss, values)) else None
