"""How an srun inside a batch script learns that its output is headed for the job's own file.

It then has a logger append to that file, so that the step's lines outlive a killed srun. A script has
the file itself, or else a pipe to its logger: on another host, or where the file is not its alone.
"""

import os
from collections.abc import Mapping, Sequence

from stepwire.daemons.host.processes import boot_id
from stepwire.daemons.node.echo import is_followed

_VARIABLES = ("STEPWIRE_JOB_STDOUT", "STEPWIRE_JOB_STDERR")


def _name(fd: int) -> str:
    status = os.fstat(fd)
    return f"{boot_id()}.{status.st_dev}.{status.st_ino}"


def job_output_variables(fds: Sequence[int], paths: Sequence[bytes]) -> dict[bytes, bytes]:
    """For the script's stdout and stderr, and the files that they lead to."""
    triples = zip(_VARIABLES, fds, paths, strict=True)
    return {variable.encode(): f"{_name(fd)}:".encode() + path for variable, fd, path in triples}


def knows_job_output(environ: Mapping[str, str]) -> bool:
    return _VARIABLES[0] in environ


def is_job_output(status: os.stat_result, environ: Mapping[str, str]) -> bool:
    """Whether this is one of the script's own two."""
    name = f"{boot_id()}.{status.st_dev}.{status.st_ino}:"
    return any(environ.get(variable, "").startswith(name) for variable in _VARIABLES)


def job_output_path(fd: int, environ: Mapping[str, str]) -> bytes | None:
    """The job's file, if the descriptor is one of the script's own two."""
    if is_followed(status := os.fstat(fd), environ):
        current = os.readlink(b"/proc/self/fd/%d" % fd)  # the script may have renamed it
        return current if os.path.exists(current) and os.path.samestat(os.stat(current), status) else None
    for variable in _VARIABLES:
        name, _, path = environ.get(variable, "").partition(":")
        if path and name == _name(fd):
            return os.fsencode(path)
    return None
