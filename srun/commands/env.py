"""stepwire env"""

import shlex

import click

from stepwire.daemons.home import Home
from stepwire.srun.entry import SLURM_COMMANDS
from stepwire.srun.shims import install_shims


@click.command()
def env() -> None:
    """Print the export that puts the Slurm-named commands on PATH.

    \b
    Use it as: eval "$(stepwire env)"
    """
    home = Home.local()
    folder = install_shims(f"{home.root}/bin", ["stepwire", *SLURM_COMMANDS])
    click.echo(f'export PATH={shlex.quote(folder)}:"$PATH"')
