"""stepwire forward"""

import os
import re
import time
from collections.abc import Iterator

import click
from msgspec.structs import replace

from stepwire.fabric.render.labels import SLURM_LABEL
from stepwire.schemas.errors import NotFound, UsageError
from stepwire.schemas.specs import LoggerSpec
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.console.wiring import file_route
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.options import parse_label_format
from stepwire.srun.options.invocation import current_directory
from stepwire.srun.options.process import current_umask
from stepwire.srun.reading.arrays import indexes_text
from stepwire.srun.reading.targets import Target, resolve
from stepwire.srun.views.completion import complete_target

_PER_MEMBER = re.compile(r"%[0-9]*[ajJ]")
_QUEUE_PAUSE_SECONDS = 1.0


def _as_they_start(found: Target, attempt: int | None) -> Iterator[Target]:
    """A logger needs its job's id, which the members of a Slurm array get only when they start."""
    served: set[int] = set()
    told = False
    while True:
        members = found.members() if found.whole_array else [found.current()]
        for job in members:
            if job.id not in served and not found.lacks_id(job):
                served.add(job.id)
                same = job.id == found.job.id or attempt is not None
                member = replace(found, job=job, attempt=found.attempt if same else job.attempt)
                if job.active or member.steps():
                    yield member
        if not (waiting := [job for job in members if job.active and found.lacks_id(job)]):
            return
        if not told:
            told = True
            click.echo(f"stepwire: waiting for {waiting[0].id}_[{indexes_text(waiting)}] to start", err=True)
        time.sleep(_QUEUE_PAUSE_SECONDS)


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
    An array needs %a or %j in the pattern. On Slurm, this returns only when all of its tasks have started.
    """
    found = resolve(target, backend, attempt=attempt)
    array = found.job.array if found.whole_array else None
    if array and array.count > 1 and not all(map(_PER_MEMBER.search, (output, error or output))):
        raise UsageError(
            f"job {array.job} is an array: put %a in the file name, or name one of its tasks, "
            f"as in {array.job}_{array.lowest}"
        )
    if files_of(found.catalog, found.job.id):
        raise UsageError(f"{found} has no journal, only its file: use `stepwire logs {found} >FILE`")
    if not (array or found.job.active or found.steps()):
        raise NotFound(f"job {found.job.display_id} has no output that is kept")
    stdout, stderr = (
        file_route(os.fsencode(path), current_directory(), open_mode == "append")
        for path in (output, error or output)
    )
    text = parse_label_format(label_format) if label_format else SLURM_LABEL if label else ""
    spec = LoggerSpec(stdout=stdout, stderr=stderr, label_format=text, umask=current_umask())
    ours = any(route.pattern.startswith(b"/proc/%d/" % os.getpid()) for route in (stdout, stderr))
    for each in _as_they_start(found, attempt):
        if each.step is None:
            running = each.catalog.may_grow(each.job.id)
        else:
            running = each.catalog.state(each.single_step()).outcome is None
        each.backend.forward(each.job.id, each.step, each.attempt, spec, wait=wait or ours or not running)
