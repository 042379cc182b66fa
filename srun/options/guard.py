"""The watchdog's options."""

import os

from stepwire.schemas.errors import UsageError
from stepwire.schemas.specs import Guard
from stepwire.srun.options.parsed import Options


def guard_of(options: Options) -> Guard:
    asked_here = "on_hang" not in options.inherited and options.on_hang != "report"
    # A script's steps may set the limit themselves.
    if asked_here and options.hang_after is None and options.command == "srun":
        raise UsageError(f"--on-hang={options.on_hang} needs to know what a hang is: add --hang-after")
    return Guard(hang_seconds=options.hang_after or None, on_hang=options.on_hang, notify=options.notify)


def guard_variables(options: Options) -> dict[bytes, bytes]:
    """How sbatch's options reach the script's srun calls."""
    given = {
        b"STEPWIRE_WARN_SILENT": options.warn_silent and f"{options.warn_silent:f}",
        b"STEPWIRE_HANG_AFTER": options.hang_after is not None and f"{options.hang_after:f}",
        b"STEPWIRE_ON_HANG": options.on_hang != "report" and options.on_hang,
        b"STEPWIRE_NOTIFY": os.fsdecode(options.notify),
    }
    return {name: os.fsencode(text) for name, text in given.items() if text}
