"""The Slurm-named commands as click sees them, for completion. They read their command lines themselves."""

from collections.abc import Sequence
from importlib import import_module

import click

from stepwire.srun.options.scanner import Flag
from stepwire.srun.options.table import ALL, Option, options_of
from stepwire.srun.options.values import OneOf
from stepwire.srun.views.completion import complete_file, complete_job

_PATHS = ("FILE", "PATTERN", "DIR", "GLOB")


def _option(flag: Flag) -> click.Option:
    parse = flag.parse if isinstance(flag, Option) else None
    spellings = [flag.flag, *(f"-{name}" for name in flag.names if len(name) == 1)]
    completers = {"ID": complete_job, "IDS": complete_job} | dict.fromkeys(_PATHS, complete_file)
    return click.Option(
        [f"option_{'_'.join(flag.names).replace('-', '_')}", *spellings],
        is_flag=flag.takes != "value" or None,
        type=click.Choice(parse.choices) if isinstance(parse, OneOf) else None,
        help=flag.help if flag.own else None,  # what Slurm's options do depends on the back end
        shell_complete=completers.get(flag.placeholder.removeprefix("=")),
    )


def outline(name: str) -> click.Command:
    module = f"{__package__}.{name}"
    if name == "sattach":
        sattach: click.Command = import_module(module).command
        return sattach
    flags: Sequence[Flag] = options_of(name) if name in ALL else import_module(module).COMMAND_LINE.flags
    complete = complete_file if name in ALL else complete_job if name in ("scancel", "scontrol") else None
    return click.Command(
        name,
        params=[*map(_option, flags), click.Argument(["words"], nargs=-1, shell_complete=complete)],
        add_help_option=False,
        context_settings={"ignore_unknown_options": True, "allow_interspersed_args": name not in ALL},
    )
