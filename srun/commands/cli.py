"""The `stepwire` command. Each subcommand's module is loaded only when it is needed."""

from importlib import import_module
from typing import TYPE_CHECKING

import click

from stepwire import __version__
from stepwire.srun.command_help import GROUPS, SUMMARIES
from stepwire.srun.command_names import SLURM_COMMANDS
from stepwire.srun.commands.click_support import add_examples

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_MODULES = {"up": "lifecycle", "down": "lifecycle"}
"""Every other command has a module of its own name."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in SLURM_COMMANDS:  # `entry` runs these itself
            from stepwire.srun.commands.slurm_names.outlines import outline

            return outline(cmd_name)
        if cmd_name not in SUMMARIES:
            return None
        module = import_module(f"stepwire.srun.commands.{_MODULES.get(cmd_name, cmd_name)}")
        return add_examples(getattr(module, cmd_name), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, SUMMARIES))
        for title, group in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in group.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        names = [
            CompletionItem(name, help=text) for name, text in SUMMARIES.items() if name.startswith(incomplete)
        ]
        return names + click.Command.shell_complete(self, ctx, incomplete)


@click.group(
    cls=_Commands, invoke_without_command=True, epilog="`stepwire COMMAND --help` has options and examples."
)
@click.version_option(__version__, message="stepwire %(version)s")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Live, lossless output for cluster jobs, and the cause when one fails or hangs.

    \b
    Try it on a log that you already have: stepwire why slurm-4711.out
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())
