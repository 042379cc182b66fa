"""stepwire wait"""

import json
import os

import click

from stepwire.schemas.errors import StepwireError
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.views.completion import complete_target

_HANG_DEFAULT = "without --hang-after, a hang counts after the job's own limit, or else after 30 minutes"


class _CannotWait(StepwireError):
    exit_code = 2  # 1 would say that the job has failed


@click.command()
@click.argument("target", metavar="[JOB[.STEP]]", required=False, shell_complete=complete_target)
@click.option(
    "--for",
    "events",
    metavar="EVENT,...",
    multiple=True,
    help="Among end, failure, hang, divergence, limit and line. Default: all. The end always ends the wait.",
)
@click.option("--grep", metavar="REGEX", help="Also return on a line that matches, be it written already.")
@click.option(
    "--hang-after",
    metavar="DURATION",
    help="The time without progress that counts, as in 10m; 0 for never. Default: the job's own, or 30m.",
)
@click.option("--timeout", metavar="DURATION", help="Give up after this long.")
@click.option("--json", "as_json", is_flag=True, help="The object that a --notify command gets.")
@backend_option
def wait(
    target: str | None,
    events: tuple[str, ...],
    grep: str | None,
    hang_after: str | None,
    timeout: str | None,
    as_json: bool,
    backend: str | None,
) -> int:
    """Wait until a job ends, fails, hangs, diverges or will miss a limit.

    It prints the verdict, and never changes the job. Default: the latest job.

    \b
    Exit codes:
      0    the job completed, or the line came
      1    it ended badly
      2    it cannot be waited for
      3    trouble in a job that still runs
      124  the timeout
    """
    from stepwire.srun.waiting.bounded import wait_for
    from stepwire.srun.waiting.request import request_of

    try:
        request = request_of(events or None, grep, hang_after, timeout)
        if os.isatty(2) and not (events or hang_after):
            click.echo(f"stepwire: waiting; {_HANG_DEFAULT}", err=True)
        waited = wait_for(target, backend, request, fork=True)
    except (StepwireError, OSError) as error:
        raise _CannotWait(str(error)) from None
    click.echo((json.dumps(waited.data) if as_json else waited.text).encode())
    return waited.exit_code
