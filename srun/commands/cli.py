"""The `stepwire` command. Each subcommand's module is loaded only when it is needed."""

from importlib import import_module

import click

from stepwire import __version__
from stepwire.srun.command_names import SLURM_COMMANDS

_OWN = (
    "up down status doctor env jobs logs forward dashboard why wait usage diff metrics report verify "
    "tap agent key"
).split()
_MODULES = {"up": "lifecycle", "down": "lifecycle"}
"""Every other command has a module of its own name."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*SLURM_COMMANDS, *_OWN]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in SLURM_COMMANDS:  # for the help and for completion: `entry` runs these itself
            return click.Command(cmd_name, help=SLURM_COMMANDS[cmd_name])
        if cmd_name not in _OWN:
            return None
        module = import_module(f"stepwire.srun.commands.{_MODULES.get(cmd_name, cmd_name)}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Commands, invoke_without_command=True)
@click.version_option(__version__, message="stepwire %(version)s")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Live, lossless output for cluster jobs.

    \b
    Try: stepwire srun -N4 -l hostname
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())
