"""For a process that a launcher takes for the task: becoming a command, or ending as one has."""

import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from stepwire.schemas.frames import Exit
from stepwire.schemas.text import printable


def become(argv: Sequence[bytes], environment: Mapping[bytes, bytes], program: bytes = b"") -> NoReturn:
    """Replaces this process with the command, or ends it as a shell would."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(program or argv[0], list(argv), environment)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        os.write(2, f"stepwire: error: cannot run {printable(argv[0])}: {cause}\n".encode())
        os._exit(126 if isinstance(error, PermissionError) else 127)


def end_like(exit: Exit) -> NoReturn:
    if exit.signal:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if exit.signal != signal.SIGKILL:
            signal.signal(exit.signal, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [exit.signal])
        os.kill(os.getpid(), exit.signal)
    os._exit(exit.shell_code)
