"""stepwire report"""

import os

import click

from stepwire.schemas.errors import UsageError
from stepwire.schemas.text import printable, size_text
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.diagnosis.findings import diagnose
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.targets import resolve
from stepwire.srun.report.page import ReportPage
from stepwire.srun.report.survey import Survey
from stepwire.srun.views.completion import complete_target


@click.command()
@click.argument("target", metavar="[JOB[.STEP] | FILE...]", nargs=-1, shell_complete=complete_target)
@click.option("-o", "--output", metavar="PATH", help="Default: stepwire-JOB.html. With -, stdout.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Of a requeued job; 0 is the first.")
@backend_option
def report(target: tuple[str, ...], output: str | None, attempt: int | None, backend: str | None) -> None:
    """Write one HTML file that explains a run, and needs no server.

    It has the verdict, a timeline, plots, errors, stacks, and the ends of each log. Default: the latest job.
    """
    found = resolve(target, backend, attempt=attempt)
    of_files = found.job.kind == "file"
    path = output or f"stepwire-{'report' if of_files else found}.html"
    if (
        of_files
        and os.path.exists(path)
        and any(log != "-" and os.path.samefile(log, path) for log in target)
    ):
        raise UsageError(f"{printable(path)} is a log that the report reads: give -o another name")
    job, findings = diagnose(found)
    page = ReportPage(job, findings, Survey(Following(found, Selection(), follow=False))).html().encode()
    with click.open_file(path, "wb") as file:
        file.write(page)
    if path != "-":
        click.echo(f"{printable(path)} ({size_text(len(page))})")
