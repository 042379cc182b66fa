"""On the Slurm back end, the commands that carry no output are the real Slurm's own."""

import os
import re

from stepwire.daemons.host.home import Home
from stepwire.schemas.errors import UsageError
from stepwire.srun.backends.choice import backend_name
from stepwire.srun.site import exec_real, in_real_job

_JOB_ID = re.compile(r"(?:^|[=,]|^-j)([0-9]{4,18})(?=$|[_.,])")


def _take_backend(argv: list[str]) -> tuple[str | None, list[str]]:
    for index, word in enumerate(argv):
        if word.startswith("--backend="):
            return word.partition("=")[2], argv[:index] + argv[index + 1 :]
        if word == "--backend" and index + 1 < len(argv):
            return argv[index + 1], argv[:index] + argv[index + 2 :]
    return None, argv


def pass_to_real_slurm(name: str, argv: list[str], by_slurms_name: bool) -> list[str]:
    """Returns the arguments for our own command, unless this process becomes the real one."""
    if name == "salloc":
        from stepwire.srun.options.invocation import answer_help
        from stepwire.srun.options.parse import backend_flag, parse_command_line

        if backend_name(backend_flag(name, argv)) == "slurm":
            options = parse_command_line(name, argv, os.environ, foreign=True)
            if by_slurms_name and (options.help or options.version):
                exec_real(name, _take_backend(argv)[1])
            if answer_help(options, "slurm"):
                raise SystemExit(0)
            os.environb.update(options.set_env)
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
    if argv == ["--help"] and not by_slurms_name:
        from stepwire.srun.command_help import examples_text

        print(f"Back end: slurm. This runs Slurm's own {name}, whose help follows.\n")
        print(f"{examples_text(name)}\n", flush=True)
    exec_real(name, argv)
