"""stepwire tap"""

import os

import click

from stepwire.daemons.host.stand_in import become, end_like
from stepwire.daemons.node.bypass import warn
from stepwire.daemons.node.wrapped import WrappedTask
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.text import printable
from stepwire.srun.backends.choice import backend_called
from stepwire.srun.backends.rank_variables import find_rank
from stepwire.srun.commands.click_support import PATH
from stepwire.srun.site import in_real_job


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-J", "--job-name", help="The name to find the run by. Default: the command's.")
@click.option(
    "--size",
    type=click.IntRange(1, limits.TASKS),
    envvar="STEPWIRE_TAP_SIZE",
    help="The number of ranks, if the launcher does not say.",
)
@click.option(
    "--run",
    envvar="STEPWIRE_TAP_RUN",
    help="A name that all ranks of this run share, if the launcher gives none.",
)
@click.argument("command", nargs=-1, required=True, type=PATH)
def tap(job_name: str | None, size: int | None, run: str | None, command: tuple[str, ...]) -> None:
    """Publish a task that mpirun, torchrun or another launcher starts. All its ranks form one step."""
    argv = [os.fsencode(word) for word in command]
    environment = dict(os.environb)
    name = printable(job_name or os.path.basename(command[0]))[: limits.NAME_CHARACTERS]
    on_slurm = (
        in_real_job() and not os.environ.get("STEPWIRE_KEY") and os.environ.get("STEPWIRE_BACKEND") != "local"
    )
    try:
        me = find_rank(os.environ, size, run)
        tapped = backend_called("slurm" if on_slurm else "local").tap(me, name)
    except (StepwireError, OSError) as error:
        warn(f"running without the fabric: {printable(str(error))}")
        tapped = None
    if tapped is None:
        become(argv, environment)
    exit = WrappedTask(me.rank).run(argv, environment, tapped.join)
    tapped.leave(exit)
    end_like(exit.code, exit.signal)
