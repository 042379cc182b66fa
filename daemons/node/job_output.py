"""How an srun inside a batch script learns that its output is headed for the job's own file.

It then has a logger append to that file, instead of passing every byte through the script's pipe and a
second journal. The step's lines stay apart from the script's, and outlive a killed srun.
"""

import os
from collections.abc import Mapping, Sequence

from stepwire.daemons.processes import boot_id

_VARIABLES = ("STEPWIRE_JOB_STDOUT", "STEPWIRE_JOB_STDERR")


def _name(fd: int) -> str:
    status = os.fstat(fd)
    return f"{boot_id()}.{status.st_dev}.{status.st_ino}"


def job_output_variables(fds: Sequence[int], paths: Sequence[bytes]) -> dict[bytes, bytes]:
    """For the script's stdout and stderr pipes, and the files that they lead to."""
    triples = zip(_VARIABLES, fds, paths, strict=True)
    return {variable.encode(): f"{_name(fd)}:".encode() + path for variable, fd, path in triples}


def job_output_path(fd: int, environ: Mapping[str, str]) -> bytes | None:
    """The job's file, if the descriptor is one of the script's own two pipes."""
    for variable in _VARIABLES:
        name, _, path = environ.get(variable, "").partition(":")
        if path and name == _name(fd):
            return os.fsencode(path)
    return None
