"""stepwire forward"""

import os

import click

from stepwire.fabric.render.labels import SLURM_LABEL
from stepwire.schemas.errors import NotFound
from stepwire.schemas.specs import LoggerSpec
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.console.wiring import file_route
from stepwire.srun.options import parse_label_format
from stepwire.srun.options.invocation import current_directory
from stepwire.srun.options.process import current_umask
from stepwire.srun.reading.targets import resolve
from stepwire.srun.views.completion import complete_target


@click.command()
@click.argument("target", metavar="JOB[.STEP]", shell_complete=complete_target)
@click.option(
    "-o", "--output", required=True, metavar="PATTERN", help="As for srun -o, with %j, %s, %t, %N and so on."
)
@click.option("-e", "--error", metavar="PATTERN", help="Where stderr goes. Default: with stdout.")
@click.option("--open-mode", type=click.Choice(["truncate", "append"]), default="truncate", show_default=True)
@click.option("-l", "--label", is_flag=True, help="Put the task number before each line.")
@click.option("--label-format", help="A label made of {task}, {node} and {time}.")
@click.option("--attempt", type=click.IntRange(min=0), help="Of a requeued job; 0 is the first.")
@click.option("--wait", is_flag=True, help="Return only when the files are complete.")
@backend_option
def forward(
    target: str,
    output: str,
    error: str | None,
    open_mode: str,
    label: bool,
    label_format: str | None,
    attempt: int | None,
    wait: bool,
    backend: str | None,
) -> None:
    """Have a logger write all output of a step or job to files.

    For one that has ended, this returns when the files are complete. Otherwise the logger goes on by itself.
    """
    found = resolve(target, backend, attempt=attempt)
    found.require_one_job()
    if not (found.job.active or found.steps()):
        raise NotFound(f"job {found.job.display_id} has no output that is kept")
    stdout, stderr = (
        file_route(os.fsencode(path), current_directory(), open_mode == "append")
        for path in (output, error or output)
    )
    text = parse_label_format(label_format) if label_format else SLURM_LABEL if label else ""
    spec = LoggerSpec(stdout=stdout, stderr=stderr, label_format=text, umask=current_umask())
    if found.step is None:
        running = found.catalog.may_grow(found.job.id)
    else:
        running = found.catalog.state(found.single_step()).outcome is None
    ours = any(route.pattern.startswith(b"/proc/%d/" % os.getpid()) for route in (stdout, stderr))
    found.backend.forward(found.job.id, found.step, found.attempt, spec, wait=wait or ours or not running)
