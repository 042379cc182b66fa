"""stepwire env"""

import shlex

import click

from stepwire.srun.shims import own_commands


@click.command()
def env() -> None:
    """Print the export that puts the Slurm-named commands on PATH.

    \b
    Use it as: eval "$(stepwire env)"
    """
    click.echo(f'export PATH={shlex.quote(own_commands())}:"$PATH"')
