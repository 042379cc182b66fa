"""How usage looks: in the border of a pane, and on a page of its own."""

from itertools import zip_longest

from textual.strip import Strip

from stepwire.schemas.text import counted, size_text
from stepwire.srun.dashboard import theme
from stepwire.srun.dashboard.drawing import Words, fit, strip
from stepwire.srun.dashboard.gauges import Gauge
from stepwire.srun.dashboard.insight import UsageSheet
from stepwire.srun.dashboard.overlays import wrapped
from stepwire.srun.progress.plot import Chart, draw
from stepwire.srun.views.usage import aligned

_NEARLY_FULL = 0.9
_PLOT_ROWS = 8
_LEAST_PLOT_WIDTH = 38


def _short_size(size: int) -> str:
    number, unit = size_text(size).split()
    return f"{float(number):.{0 if float(number) >= 10 else 1}f}".removesuffix(".0") + unit[0]


def gauge_strip(gauge: Gauge, width: int) -> Strip:
    """The fullest wording that fits. Memory is the last to go."""
    used, limit = gauge.memory_bytes, gauge.limit_bytes
    word = "peak" if gauge.is_past else "mem"
    full = f"{word} {size_text(used)}" + f" of {size_text(limit)}" * bool(limit)
    short = f"{word} {_short_size(used)}" + f"/{_short_size(limit)}" * bool(limit)
    cores = f"{gauge.cores:.1f} cores"
    held = size_text(gauge.gpu_bytes) * bool(gauge.gpu_bytes)
    busy = "" if gauge.gpu_busy is None else f"{gauge.gpu_busy:.0%}"
    gpu = f"GPU {busy or _short_size(gauge.gpu_bytes)}" * bool(busy or held)
    style = theme.WARNING if limit and used >= _NEARLY_FULL * limit else theme.FAINT
    for joint, memory, *others in (
        (" · ", full, cores, f"GPU {busy} {held}".strip() if busy else gpu),
        (" · ", short, cores, gpu),
        (" ", short, f"{gauge.cores:.1f}c", gpu),
        (" ", short, gpu),
        (" ", short),
    ):
        rest = "".join(joint + each for each in others if each)
        if len(memory) + len(rest) + 2 <= width:
            return strip((f" {memory}", style), (f"{rest} ", theme.FAINT))
    return strip()


def _plot(title: str, names: list[str], chart: Chart, width: int) -> list[Strip]:
    rows = [strip((f" {title}", theme.STRONG))]
    for line in draw(chart, width - 1, _PLOT_ROWS):
        pieces = ((text, theme.FAINT if curve is None else theme.curve_style(curve)) for text, curve in line)
        rows.append(strip(*pieces).simplify())
    keys: list[list[Words]] = [[]]
    for number, name in enumerate(names):
        if keys[-1] and sum(len(text) for text, _ in keys[-1]) + len(name) + 4 > width:
            keys.append([])
        keys[-1].append((f"  ● {name}", theme.curve_style(number)))
    return rows + [strip(*each) for each in keys]


def usage_rows(sheet: UsageSheet, width: int) -> list[Strip]:
    rows = [strip((f" {name:<8}", theme.ACCENT), (text, None)) for name, text in sheet.totals]
    rows += [row for text in sheet.findings for row in wrapped(text, theme.WARNING, width)]
    rows += [row for text in sheet.notes for row in wrapped(text, theme.FAINT, width)]
    rows += wrapped(f"next time: {' '.join(sheet.advice)}", theme.STRONG, width) if sheet.advice else []
    across = max(1, min(len(sheet.charts), width // _LEAST_PLOT_WIDTH))
    plots = [_plot(*each, width // across) for each in sheet.charts]
    for first in range(0, len(plots), across):
        rows.append(strip())
        for parts in zip_longest(*plots[first : first + across], fillvalue=strip()):
            rows.append(Strip.join(fit(each, width // across) for each in parts))
    for table, count, noun in sheet.tables:
        headings, *lines = aligned(table)
        rows += [
            strip(),
            strip((f" {headings}", theme.FAINT)),
            *(strip((f" {each}", None)) for each in lines),
        ]
        if rest := count - len(lines):
            rows += wrapped(f"and {counted(rest, f'more {noun}')}: stepwire usage --json", theme.FAINT, width)
    return rows
