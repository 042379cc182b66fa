"""What the Slurm-named commands share."""

import os
import sys

from stepwire.schemas.errors import UsageError
from stepwire.srun.options.parsed import Options


def say(command: str, text: str) -> None:
    print(f"{command}: {text}", file=sys.stderr, flush=True)


def current_directory() -> bytes:
    try:
        return os.getcwdb()
    except OSError as error:
        raise UsageError(
            f"the current directory cannot be used ({error.strerror}): change to another"
        ) from None


def answer_help(options: Options, backend: str) -> bool:
    if options.version:
        from stepwire import __version__

        print(f"stepwire {__version__}")
    elif options.help:
        from stepwire.srun.options.help import help_text

        print(help_text(options.command, backend))
    return options.version or options.help
