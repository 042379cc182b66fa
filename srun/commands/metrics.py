"""stepwire metrics"""

import shutil
import sys
from collections.abc import Iterable, Iterator

import click

from stepwire.schemas.errors import NotFound, UsageError
from stepwire.schemas.text import printable
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.progress.following import samples_of
from stepwire.srun.progress.plot import Chart
from stepwire.srun.progress.scanning import Sample
from stepwire.srun.progress.series import RunProgress
from stepwire.srun.progress.tables import write_csv, write_json
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.missing import instead_note, own_files
from stepwire.srun.reading.selection import select
from stepwire.srun.reading.targets import resolve
from stepwire.srun.views.colours import wants_colour
from stepwire.srun.views.completion import complete_target
from stepwire.srun.views.plots import legend, plot_lines

_PLOTS = 2
_LISTED_NAMES = 20


@click.command()
@click.argument("targets", metavar="[JOB[.STEP] | FILE]...", nargs=-1, shell_complete=complete_target)
@click.option(
    "-m", "--metric", "wanted", multiple=True, metavar="NAME", help="Default: the loss and the rate."
)
@click.option("--task", multiple=True, metavar="TASKS", help="Only these tasks, such as 0,2-3.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Of a requeued job; 0 is the first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every sample, with a column for each name.")
@click.option("--json", "as_json", is_flag=True, help="Print every sample, as a list of objects.")
@backend_option
def metrics(
    targets: tuple[str, ...],
    wanted: tuple[str, ...],
    task: tuple[str, ...],
    attempt: int | None,
    as_csv: bool,
    as_json: bool,
    backend: str | None,
) -> None:
    """Plot the loss, the rate and other numbers that jobs have printed.

    They are read from progress bars and from lines such as loss=0.41. Default: the latest job.
    """
    if as_csv and as_json:
        raise UsageError("--csv and --json cannot be combined: choose one")
    selection = select(task=task or None)
    found = [resolve(target, backend, attempt=attempt) for target in dict.fromkeys(targets) or [None]]
    running: set[str] = set()

    def samples() -> Iterator[tuple[str, Sample]]:
        for target in found:
            if files := None if task else own_files(target):
                click.echo(f"stepwire: {instead_note(target, files)}", err=True)
            following = Following(files or target, selection, follow=False)
            for sample in samples_of(following, lambda text: click.echo(f"stepwire: {text}", err=True)):
                job = following.jobs[sample.key.job]
                name = job.display_id if target.step is None else following.step_name(sample.key)
                name = target.job.display_id if files else job.name if job.kind == "file" else name
                running.update([name] * (job.active and sample.key.attempt >= job.attempt))
                yield name, sample

    if as_csv or as_json:
        names: dict[str, None] = {}
        (write_csv if as_csv else write_json)(_narrowed(samples(), wanted, names), sys.stdout)
        if wanted:
            _require(wanted, list(names))
        return
    runs: dict[str, RunProgress] = {}
    for name, sample in samples():
        (runs.get(name) or runs.setdefault(name, RunProgress())).add(sample)
    _show(runs, wanted, running)


def _narrowed(
    samples: Iterable[tuple[str, Sample]], names: tuple[str, ...], seen: dict[str, None]
) -> Iterator[tuple[str, Sample]]:
    """`seen` gets those of `names` that occur, and a few of the others."""
    for job, sample in samples:
        if names:
            for name in sample.numbers.values:
                if name in names or len(seen) < _LISTED_NAMES:
                    seen[name] = None
            sample.numbers.values = {name: v for name, v in sample.numbers.values.items() if name in names}
        if sample.numbers.values or not names:
            yield job, sample


def _require(wanted: tuple[str, ...], names: list[str]) -> None:
    if not names:
        raise NotFound("there are no numbers in the output: print a tqdm bar, or lines such as loss=0.41")
    if missing := [name for name in wanted if name not in names]:
        choice = ", ".join(names[:_LISTED_NAMES])
        raise NotFound(f"nothing is called {printable(missing[0])}: choose among {choice}")


def _show(runs: dict[str, RunProgress], wanted: tuple[str, ...], running: set[str]) -> None:
    names = list(dict.fromkeys(name for run in runs.values() for name in run.names()))
    _require(wanted, names)
    curves = [name for name in names[:_LISTED_NAMES] if any(run.is_curve(name) for run in runs.values())]
    shown, coloured = wanted or (curves or names)[:_PLOTS], wants_colour(1, "auto")
    columns, rows = shutil.get_terminal_size((100, 32))
    height = max(7, min(20, (rows - len(runs) - 3) // len(shown) - 2))
    for name in shown:
        chart = Chart.of(name, [run.series(name) for run in runs.values()])
        click.echo("\n".join([name, *plot_lines(chart, columns - 1, height, coloured), ""]))
    for number, (job, run) in enumerate(runs.items()):
        words = ", ".join(run.position().words(job in running))
        click.echo(f"{legend(printable(job), number, coloured)}  {words}".rstrip())
        for remark in filter(None, (run.divergence_text(), run.slowdown())):
            click.echo(f"    {remark}")
    if others := [name for name in names if name not in shown]:
        click.echo(f"also, with -m NAME: {', '.join(others[:_LISTED_NAMES])}")
