"""stepwire forward"""

import os
import re
import time

import click
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.fabric.render.labels import SLURM_LABEL
from stepwire.schemas.errors import NotFound, UsageError
from stepwire.schemas.jobs import Job
from stepwire.schemas.specs import LoggerSpec
from stepwire.srun.commands.click_support import PATH, backend_option
from stepwire.srun.console.wiring import file_route
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.options.invocation import current_directory
from stepwire.srun.options.process import current_umask
from stepwire.srun.options.values import parse_label_format
from stepwire.srun.reading.arrays import indexes_text
from stepwire.srun.reading.targets import Target, resolve
from stepwire.srun.views.completion import complete_target

_PER_MEMBER = re.compile(r"%[0-9]*[ajJ]")
_QUEUE_PAUSE_SECONDS = 1.0


class _Forwarding:
    """A logger needs its job's id, which the members of a Slurm array get only when they start."""

    def __init__(self, found: Target, spec: LoggerSpec, *, wait: bool) -> None:
        self._found, self._spec, self._wait = found, spec, wait
        self._served: set[int] = set()

    def serve_started(self) -> list[Job]:
        """Returns the members that are still queued."""
        found = self._found
        members = found.members() if found.whole_array else [found.current()]
        for job in members:
            if job.id not in self._served and not found.lacks_id(job):
                self._served.add(job.id)
                same = job.id == found.job.id or found.one_attempt
                member = replace(found, job=job, attempt=found.attempt if same else job.attempt)
                if job.active or member.steps():
                    self._serve(member)
        return [job for job in members if job.active and found.lacks_id(job)]

    def serve_rest(self) -> None:
        while self.serve_started():
            processes.reap()
            time.sleep(_QUEUE_PAUSE_SECONDS)

    def serve_rest_unattended(self) -> None:
        processes.log_to(self._found.backend.home().log)
        self._found = replace(self._found, catalog=self._found.backend.catalog())  # sockets do not fork
        self.serve_rest()

    def _serve(self, member: Target) -> None:
        if member.step is None:
            running = member.catalog.may_grow(member.job.id)
        else:
            running = member.catalog.state(member.single_step()).outcome is None
        wait = self._wait or not running
        member.backend.forward(member.job.id, member.step, member.attempt, self._spec, wait=wait)


@click.command()
@click.argument("target", metavar="JOB[.STEP]", shell_complete=complete_target)
@click.option(
    "-o",
    "--output",
    required=True,
    type=PATH,
    metavar="PATTERN",
    help="As for srun -o, with %j, %s, %t, %N and so on.",
)
@click.option("-e", "--error", type=PATH, metavar="PATTERN", help="Where stderr goes. Default: with stdout.")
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
    An array needs %a or %j in the pattern. On Slurm, the job must have been started with Stepwire.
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
    forwarding = _Forwarding(found, spec, wait=wait or ours)
    if queued := forwarding.serve_started():
        names = f"{queued[0].id}_[{indexes_text(queued)}]"
        if wait or ours:
            click.echo(f"stepwire: waiting for {names} to start", err=True)
            forwarding.serve_rest()
        else:
            click.echo(f"stepwire: {names} will be forwarded from this host as they start", err=True)
            processes.fork("forward", forwarding.serve_rest_unattended)
