"""The watchdog's options."""

import zlib

from stepwire.schemas.errors import UsageError
from stepwire.schemas.specs import Guard
from stepwire.srun.options.parsed import Options


def guard_of(options: Options) -> Guard:
    asked_here = "on_hang" not in options.inherited and options.on_hang != "report"
    # A script's steps may set the limit themselves.
    if asked_here and options.hang_after is None and options.command == "srun":
        raise UsageError(f"--on-hang={options.on_hang} needs to know what a hang is: add --hang-after")
    acts = options.on_failure != "report" and options.command == "srun"
    return Guard(
        hang_seconds=options.hang_after or None,
        on_hang=options.on_hang,
        on_failure=options.on_failure,
        max_requeues=options.max_requeues,
        notify=options.notify,
        program=zlib.crc32(b"\0".join(options.argv).translate(None, b"0123456789")) if acts else 0,
    )
