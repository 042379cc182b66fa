"""stepwire report"""

import os
from contextlib import ExitStack

import click

from stepwire.schemas.errors import StepwireError, UsageError
from stepwire.schemas.text import printable, size_text
from stepwire.srun.commands.click_support import PATH, backend_option
from stepwire.srun.meter import meter
from stepwire.srun.progress.following import resolve_runs
from stepwire.srun.reading.piped import piped_log, rereadable
from stepwire.srun.reading.sendable import masker_of
from stepwire.srun.report.contents import gather, paths_of, short_paths
from stepwire.srun.report.page import ReportPage
from stepwire.srun.views.completion import complete_target


@click.command()
@click.argument("target", metavar="[JOB[.STEP] | FILE...]", nargs=-1, shell_complete=complete_target)
@click.option("-o", "--output", type=PATH, metavar="PATH", help="Default: stepwire-JOB.html. With -, stdout.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Of a requeued job; 0 is the first.")
@backend_option
def report(target: tuple[str, ...], output: str | None, attempt: int | None, backend: str | None) -> None:
    """Write one HTML file that explains a run, and needs no server.

    It has the verdict, a timeline, plots, errors, stacks, usage, and each rank's log.
    FILE may be a log, or a trainer's metrics.csv, trainer_state.json, events or folder.
    Default: the latest job.
    """
    target = target or piped_log()
    with ExitStack() as copies:
        names = [copies.enter_context(rereadable(name)) for name in target]
        found = resolve_runs(names, backend, attempt)
        of_files = found.job.kind == "file"
        path = output or f"stepwire-{'report' if of_files else found}.html"
        if (
            of_files
            and os.path.exists(path)
            and any(os.path.samefile(name, path) for name in paths_of(found))
        ):
            raise UsageError(f"{printable(path)} is a log that the report reads: give -o another name")
        if path != "-":
            _check_place(path)
        masker = masker_of(found)
        with meter.allowed():
            contents = gather(found, masker)
        aliases = {
            copy: "stdin" if name == "-" else "a pipe"
            for name, copy in zip(target, names, strict=True)
            if copy != name
        }
        page = ReportPage(contents, masker, short_paths(found, contents, aliases)).html().encode()
    if path == "-":
        click.echo(page, nl=False)
        return
    try:
        with open(path, "wb") as file:
            file.write(page)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    click.echo(f"{printable(path)} ({size_text(len(page))})")


def _unwritable(path: str, cause: str | None) -> StepwireError:
    return StepwireError(f"cannot write {printable(path)} ({cause}): give -o another path")


def _check_place(path: str) -> None:
    """Before a large log is read. Nothing is opened, so that a report that fails leaves the last one."""
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path):
        raise _unwritable(path, "it is a folder")
    if not os.path.isdir(folder):
        raise _unwritable(path, "there is no such folder")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise _unwritable(path, "no permission")
