"""stepwire diff"""

import json
import shutil

import click
import msgspec

from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.comparison.choosing import choose_runs
from stepwire.srun.comparison.compare import compare
from stepwire.srun.comparison.screen import screen
from stepwire.srun.views.completion import complete_target


@click.command()
@click.argument("a", required=False, shell_complete=complete_target)
@click.argument("b", required=False, shell_complete=complete_target)
@click.option("--all", "everything", is_flag=True, help="Leave no row out, and cut none short.")
@click.option("--json", "as_json", is_flag=True, help="Every difference, for programs.")
@backend_option
def diff(a: str | None, b: str | None, everything: bool, as_json: bool, backend: str | None) -> None:
    """Show what changed between two runs.

    Each is a job, JOB.STEP, an attempt as JOB@0, or a log file. One job alone is compared with the last good
    run of the same name. Default: the latest job.
    """
    found = compare(*choose_runs(a, b, backend))
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(found)))
    else:
        columns = max(80, shutil.get_terminal_size((200, 40)).columns)
        click.echo("\n".join(screen(found, columns, everything=everything)))
