"""Running click commands so that every mistake is one line."""

from typing import Any

import click

from stepwire.schemas.errors import UnknownOption, UsageError
from stepwire.srun.backend_table import BACKENDS
from stepwire.srun.command_help import examples_text


class _Path(click.Path):
    """Any text, which the shell completes as a file. click's own would look at it, and that may hang."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value


PATH = _Path()
backend_option = click.option(
    "--backend", type=click.Choice(list(BACKENDS)), help="Whose jobs. Default: as `stepwire status` shows."
)


class _BadUsage(UsageError):
    exit_code = 2


def add_examples(command: click.Command, name: str) -> click.Command:
    command.epilog = f"\b\n{examples_text(name)}"
    if isinstance(command, click.Group):
        for word, each in command.commands.items():
            add_examples(each, f"{name} {word}")
    return command


def run_command(command: click.Command, argv: list[str], name: str) -> int:
    """A command's return value is its exit code."""
    try:
        return int(command.main(argv, name, standalone_mode=False, help_option_names=["-h", "--help"]) or 0)
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else name
        text = f"{' '.join(error.format_message().split())} See `{where} --help`."
        slurm_like = isinstance(error, click.NoSuchOption) and name != "stepwire"
        raise (UnknownOption if slurm_like else _BadUsage)(text) from None
