"""The curves of runs on a terminal, and the table of a sweep."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from stepwire.schemas.text import clip, printable
from stepwire.srun.progress.plot import BORDER_MARKS, Chart
from stepwire.srun.progress.result import RunCurves, Series, Sweep
from stepwire.srun.progress.scales import (
    best_of,
    has_outlying_member,
    higher_is_better,
    series_called,
    warnings_on,
)
from stepwire.srun.views.plots import legend, plot_lines
from stepwire.srun.views.usage import aligned

_SETTINGS = 6
_CELL_CHARACTERS = 24
_CAUSE_CHARACTERS = 60
_BORDER_WORDS = {"epoch": "an epoch", "restart": "a restart", "attempt": "an attempt"}


class Style(Struct, frozen=True, kw_only=True):
    columns: int
    rows: int
    coloured: bool
    log: bool = False
    smoothing: float = 0
    ignores_outliers: bool | None = None
    """None: only if one member would flatten the others."""


def chart_lines(runs: Sequence[RunCurves], name: str, style: Style) -> Iterator[str]:
    """Members whose axes differ get a plot for each."""
    series = [series_called(run, name, runs) for run in runs]
    for axis in dict.fromkeys(each.axis for each in series if each):
        own = [each if each and each.axis == axis else None for each in series]
        known = [each for each in own if each]
        clips = style.ignores_outliers
        if clips is None:
            clips = not style.log and name != "rate" and has_outlying_member([each.points for each in known])
        chart = Chart.of(own, log=style.log, smoothing=style.smoothing, clips=clips)
        lines = plot_lines(chart, style.columns, style.rows, style.coloured)
        yield ", ".join(dict.fromkeys(each.name for each in known))
        yield from lines
        if notes := [*_notes(known, "".join(lines), style)]:
            yield " " * 11 + "; ".join(notes)
        yield ""


def _notes(series: Sequence[Series], drawn: str, style: Style) -> Iterator[str]:
    values = [y for each in series for _, y in each.points]
    if style.log:
        yield "log scale" + ", without values of 0 and less" * any(y <= 0 for y in values)
    if style.smoothing:
        yield f"smoothed by {style.smoothing:g}"
    for arrow, extreme in (("↑", max), ("↓", min)):
        if arrow in drawn:
            yield f"{arrow} beyond the scale, to {extreme(values):.4g}"
    yield from (
        f"{mark} {_BORDER_WORDS[kind]} begins" for kind, mark in BORDER_MARKS.items() if mark in drawn
    )
    if len(series) == 1 and series[0].source:
        yield f"from {series[0].source}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def table_lines(sweep: Sweep, runs: Sequence[RunCurves], coloured: bool) -> Iterator[str]:
    """Columns that are empty are left out."""
    numbers = {run.name: number for number, run in enumerate(runs)}
    settings = sweep.settings[:_SETTINGS]
    table = [["  job", *settings, "state", f"last {sweep.metric}", "best", "at", "progress", "cause"]]
    for each in sweep.members:
        run = runs[numbers[each.name]]
        words = [word for word in run.position.words(run.is_running) if not word.startswith("loss")]
        table.append(
            [
                legend(printable(each.name), numbers[each.name], False),
                *(clip(each.settings.get(name, "-"), _CELL_CHARACTERS) for name in settings),
                each.state,
                _number(each.last),
                _number(each.best),
                "" if each.best_at is None else f"{each.best_at:.10g}",
                ", ".join(words),
                clip(printable(each.cause), _CAUSE_CHARACTERS),
            ]
        )
    used = [at for at in range(len(table[0])) if any(row[at] for row in table[1:])]
    header, *lines = aligned([[row[at] for at in used] for row in table])
    yield header
    for each, row, line in zip(sweep.members, table[1:], lines, strict=True):
        yield legend(printable(each.name), numbers[each.name], coloured) + line[len(row[0]) :]
    if rest := sweep.settings[_SETTINGS:]:
        yield f"they also differ in {clip(', '.join(rest), 200)}: see `stepwire diff`"
    for each in sweep.members:
        yield from (f"{each.name}: {text}" for text in runs[numbers[each.name]].remarks if text != each.cause)


def position_lines(run: RunCurves, coloured: bool) -> Iterator[str]:
    words = ", ".join(run.position.words(run.is_running))
    yield f"{legend(printable(run.name), 0, coloured)}  {words}".rstrip()
    yield from (f"    {each}" for each in run.remarks)


def best_lines(run: RunCurves, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if (series := series_called(run, name, [run])) and (best := best_of(series)):
            extreme = "highest" if higher_is_better(series.name) else "lowest"
            yield f"    {printable(name)} was {extreme} at {best[0]:.10g}, with {_number(best[1])}"


def warning_lines(runs: Sequence[RunCurves], names: Sequence[str]) -> Iterator[str]:
    own = [
        *dict.fromkeys(
            each.name for run in runs for name in names if (each := series_called(run, name, runs))
        )
    ]
    yield from (f"warning: {text}" for text in warnings_on(runs, own))
    for name in names if len(runs) > 1 else ():
        if lacking := [run.name for run in runs if not series_called(run, name, runs)]:
            yield f"note: there is no {name} of {clip(', '.join(lacking), 200)}"
    for text in dict.fromkeys(text for run in runs for text in run.warnings):
        whose = clip(", ".join(run.name for run in runs if text in run.warnings), 60)
        yield f"note: {f'{whose}: ' * (len(runs) > 1)}{text}"
