"""stepwire why"""

import json
import shutil

import click
from msgspec.structs import replace

from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.diagnosis.findings import examine
from stepwire.srun.diagnosis.report import as_data, screen
from stepwire.srun.reading.targets import resolve
from stepwire.srun.views.completion import complete_target

_SMALLEST_SCREEN = (80, 24)
_WITHOUT_A_TERMINAL = (200, 40)


@click.command()
@click.argument("target", metavar="[JOB[.STEP] | FILE...]", nargs=-1, shell_complete=complete_target)
@click.option("--stacks", is_flag=True, help="Add the stacks of Python processes. Needs py-spy.")
@click.option("--json", "as_json", is_flag=True, help="Every group and every frame, for programs.")
@click.option("--attempt", type=click.IntRange(min=0), help="Of a requeued job; 0 is the first.")
@backend_option
def why(
    target: tuple[str, ...], stacks: bool, as_json: bool, attempt: int | None, backend: str | None
) -> None:
    """Show which tasks are silent, failed first or differ from the rest.

    Tasks that behave alike are folded, and the odd ones come first, marked *. Default: the latest job.
    """
    found = resolve(target, backend, attempt=attempt)
    keys = found.steps()
    for other in found.jobs(known=[found.job.id]):
        keys += replace(found, job=other, attempt=other.attempt if attempt is None else attempt).steps()
    findings = examine(found.backend, found.catalog, keys, stacks=stacks)
    # Why a job waits is not stored: only its scheduler knows.
    job = found.backend.job(found.job.id) if found.job.state == "PENDING" else found.job
    if as_json:
        click.echo(json.dumps(as_data(job, findings)))
    else:
        columns, rows = map(max, shutil.get_terminal_size(_WITHOUT_A_TERMINAL), _SMALLEST_SCREEN)
        click.echo("\n".join(screen(job, findings, rows - 2, columns)))
