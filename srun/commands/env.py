"""stepwire env"""

import shlex

import click

from stepwire.srun.shims import own_commands


@click.command()
def env() -> None:
    """Print the line that makes plain srun, sbatch and the rest mean Stepwire's.

    It is for bash and zsh, and puts one folder on PATH, which has those commands and no Python.
    """
    click.echo(f'export PATH={shlex.quote(own_commands())}:"$PATH"')
