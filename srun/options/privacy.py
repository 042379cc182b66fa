"""What srun notes before a launch, so that reports and hooks leave out what is private."""

import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from stepwire.daemons.host.secrets import fingerprints
from stepwire.daemons.node.destination import reaches_log
from stepwire.schemas.ids import STDERR, STDOUT
from stepwire.schemas.privacy import Privacy
from stepwire.srun.options.parsed import Options

_OWN_DESCRIPTOR = re.compile(rb"/dev/std(?:out|err)|/(?:dev|proc/self)/fd/[0-9]+")


def _withheld(
    options: Options, environ: Mapping[str, str], attached: bool, srun: int
) -> dict[int, int | None]:
    withheld: dict[int, int | None] = {}
    for channel, fd, name in ((STDOUT, 1, options.output), (STDERR, 2, options.error or options.output)):
        name = name or b"all"
        if name.lower() == b"none" or name == b"/dev/null":
            withheld[channel] = None
        elif name.lower() in (b"all", b"-") or name.isdigit() or _OWN_DESCRIPTOR.fullmatch(name):
            path = os.path.basename(name).replace(b"stdout", b"1").replace(b"stderr", b"2")
            fd = int(path) if name.startswith(b"/") else fd
            if attached and not reaches_log(f"/proc/self/fd/{fd}", environ, srun):
                withheld[channel] = None
            elif name.isdigit():
                withheld[channel] = int(name[:9])
    return withheld


def privacy_of(options: Options, environ: Mapping[str, str], *, attached: bool, srun: int = 0) -> Privacy:
    """Call it with the caller's stdout and stderr, in srun's process or else with that as `srun`.

    `attached` says that the step's output goes to those two, unless -o or -e sends it elsewhere.
    """
    variables = {os.fsencode(name): os.fsencode(value) for name, value in environ.items()}
    words = [*options.argv, options.export or b""]
    secrets = fingerprints(variables | dict(options.set_env), words)
    return replace(secrets, withheld=_withheld(options, environ, attached, srun or os.getpid()))
