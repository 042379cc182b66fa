"""On the Slurm back end, the commands that carry no output are the real Slurm's own."""

import os
import re
import signal
from collections.abc import Sequence
from typing import NoReturn

from stepwire.daemons.host.home import Home
from stepwire.schemas.errors import StepwireError, UsageError
from stepwire.srun.backends.choice import backend_name, in_real_job, real_command, without_own_job

_JOB_ID = re.compile(r"(?:^|[=,]|^-j)([0-9]{4,18})(?=$|[_.,])")


def require_real(name: str) -> str:
    path = real_command(name)
    if path is None:
        raise StepwireError(
            f"the Slurm back end needs the real {name} on PATH: load it, or use --backend local"
        )
    return path


def exec_real(name: str, argv: Sequence[str | bytes]) -> NoReturn:
    path = require_real(name)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(path, [path, *argv], without_own_job(os.environ))


def _take_backend(argv: list[str]) -> tuple[str | None, list[str]]:
    for index, word in enumerate(argv):
        if word.startswith("--backend="):
            return word.partition("=")[2], argv[:index] + argv[index + 1 :]
        if word == "--backend" and index + 1 < len(argv):
            return argv[index + 1], argv[:index] + argv[index + 2 :]
    return None, argv


def pass_to_real_slurm(name: str, argv: list[str]) -> list[str]:
    """Returns the arguments for our own command, unless this process becomes the real one."""
    if name == "salloc":
        from stepwire.srun.options import backend_flag, parse_command_line

        if backend_name(backend_flag(name, argv)) == "slurm":
            options = parse_command_line(name, argv, os.environ, foreign=True)
            exec_real(name, [*options.passthrough, *options.argv])
        return argv
    requested, argv = _take_backend(argv)
    if backend_name(requested) == "local":
        return argv
    if not (requested or os.environ.get("STEPWIRE_BACKEND") or in_real_job()):
        jobs = Home.local().jobs
        ours = [job for word in argv for job in _JOB_ID.findall(word) if os.path.isdir(f"{jobs}/{job}")]
        if ours:
            raise UsageError(
                f"{ours[0]} is a job of the local fabric, and in Slurm may be another one: "
                "add --backend local or --backend slurm"
            )
    exec_real(name, argv)
