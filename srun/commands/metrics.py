"""stepwire metrics"""

import math
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

import click
from msgspec.structs import replace

from stepwire.schemas.errors import NotFound, UsageError
from stepwire.schemas.text import printable
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.meter import meter
from stepwire.srun.progress.following import Reading, Source, resolve_runs, sources_of
from stepwire.srun.progress.result import RunCurves
from stepwire.srun.progress.runs import curves_of, samples_of
from stepwire.srun.progress.samples import Sample
from stepwire.srun.progress.scales import names_of, plotted_names
from stepwire.srun.progress.tables import write_csv, write_json
from stepwire.srun.reading.missing import instead_note, own_files
from stepwire.srun.reading.piped import piped_log, rereadable
from stepwire.srun.reading.selection import select
from stepwire.srun.reading.targets import Target
from stepwire.srun.views.colours import wants_colour
from stepwire.srun.views.completion import complete_target
from stepwire.srun.views.curves import (
    Style,
    best_lines,
    chart_lines,
    position_lines,
    table_lines,
    warning_lines,
)

_LISTED_NAMES = 20


@click.command()
@click.argument(
    "targets", metavar="[JOB[.STEP] | FILE | FOLDER]...", nargs=-1, shell_complete=complete_target
)
@click.option(
    "-m", "--metric", "wanted", multiple=True, metavar="NAME", help="Default: the loss and the rate."
)
@click.option("--log", is_flag=True, help="Use a logarithmic scale.")
@click.option(
    "--smooth", type=click.FloatRange(0, 1, max_open=True), default=0, metavar="WEIGHT", help="Such as 0.9."
)
@click.option(
    "--ignore-outliers/--show-outliers",
    default=None,
    help="In the scale. Default: ignore them if one member would flatten the others.",
)
@click.option("--sort", metavar="COLUMN", help="Of a sweep's table: best, last, state, cause, or a setting.")
@click.option("--task", multiple=True, metavar="TASKS", help="Only these tasks, such as 0,2-3.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Only this one; 0 is the first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every sample, with a column for each name.")
@click.option("--json", "as_json", is_flag=True, help="Print every sample, as a list of objects.")
@backend_option
def metrics(
    targets: tuple[str, ...],
    wanted: tuple[str, ...],
    log: bool,
    smooth: float,
    ignore_outliers: bool | None,
    sort: str | None,
    task: tuple[str, ...],
    attempt: int | None,
    as_csv: bool,
    as_json: bool,
    backend: str | None,
) -> None:
    """Plot the loss, the rate and other numbers of jobs, logs or trainers' files.

    They are read from progress bars, from lines such as loss=0.41, and from metrics.csv,
    trainer_state.json and TensorBoard's events. Default: the latest job.
    """
    if as_csv and as_json:
        raise UsageError("--csv and --json cannot be combined: choose one")
    if (as_csv or as_json) and (log or smooth or sort or ignore_outliers is not None):
        raise UsageError("--csv and --json give the samples as they are: leave out the options for plots")
    if math.isnan(smooth):
        raise UsageError("--smooth takes a weight between 0 and 1, such as 0.9")
    reading = Reading(selection=select(task=task or None), on_note=_say, keeps_order=as_csv or as_json)
    context = click.get_current_context()
    given = dict.fromkeys(targets or piped_log() or [""])
    names_given = {context.with_resource(rereadable(name)): name for name in given}
    found = [resolve_runs([target], backend, attempt) for target in names_given]
    sources = [each if task else _with_own_files(each) for each in sources_of(found)]
    for source in sources:
        if name := names_given.get(source.name):
            source.name = "stdin" if name == "-" else printable(name)
    if as_csv or as_json:
        names: dict[str, None] = {}
        (write_csv if as_csv else write_json)(
            _narrowed(samples_of(sources, reading), wanted, names), sys.stdout
        )
        if wanted:
            _require(wanted, list(names))
        return
    with meter.allowed():
        runs = curves_of(sources, reading)
    columns, rows = shutil.get_terminal_size((100, 32))
    coloured = wants_colour(1, "auto")
    style = Style(
        columns=columns - 1,
        rows=rows,
        coloured=coloured,
        log=log,
        smoothing=smooth,
        ignores_outliers=ignore_outliers,
    )
    click.echo("\n".join(_screen(found, runs, wanted, sort, style)))


def _say(text: str) -> None:
    meter.make_way(2)
    click.echo(f"stepwire: {text}", err=True)


def _with_own_files(source: Source) -> Source:
    if source.job and (files := own_files(source.target)):
        _say(instead_note(source.target, files))
        return replace(source, logs=[log for each in sources_of([files]) for log in each.logs])
    return source


def _narrowed(
    samples: Iterable[tuple[str, Sample]], names: tuple[str, ...], seen: dict[str, None]
) -> Iterator[tuple[str, Sample]]:
    """`seen` gets those of `names` that occur, and a few of the others."""
    for job, sample in samples:
        if names:
            for name in sample.names:
                if name in names or len(seen) < _LISTED_NAMES:
                    seen[name] = None
            values = {name: value for name, value in sample.named().items() if name in names}
            sample = replace(sample, names=(*values,), values=(*values.values(),))
        if sample.names or not names:
            yield job, sample


def _require(wanted: tuple[str, ...], names: list[str], hint: str = "") -> None:
    if not names:
        raise NotFound(hint or "the output has nothing to plot: print a tqdm bar, or lines such as loss=0.41")
    if missing := [name for name in wanted if name not in names]:
        choice = ", ".join(names[:_LISTED_NAMES])
        raise NotFound(f"nothing is called {printable(missing[0])}: choose among {choice}")


def _screen(
    targets: Sequence[Target],
    runs: Sequence[RunCurves],
    wanted: tuple[str, ...],
    sort: str | None,
    style: Style,
) -> Iterator[str]:
    names = names_of(runs)
    _require(wanted, names, next((text for run in runs for text in run.warnings), ""))
    shown = [*wanted] or plotted_names(runs)
    height = max(7, min(20, (style.rows - len(runs) - 3) // max(1, len(shown)) - 2))
    for name in shown:
        yield from chart_lines(runs, name, replace(style, rows=height))
    if len(runs) > 1 or sort:
        from stepwire.srun.comparison.sweep import sorted_by, sweep_of

        sweep = sweep_of(targets, runs, (shown or names)[0])
        yield from table_lines(sorted_by(sweep, sort) if sort else sweep, runs, style.coloured)
    else:
        yield from position_lines(runs[0], style.coloured)
        yield from best_lines(runs[0], wanted)
    yield from warning_lines(runs, shown)
    if not shown:
        yield "no number changes from step to step, so there is no curve"
    if others := [name for name in names if name not in shown]:
        yield f"also, with -m NAME: {', '.join(others[:_LISTED_NAMES])}"
