"""Running a command by its name, and turning whatever goes wrong into one line and an exit code."""

import os
import signal
import sys
from collections.abc import Callable
from importlib import import_module

from stepwire.daemons.host.processes import undo_locale_coercion
from stepwire.schemas.errors import LeftToSlurm, StepwireError
from stepwire.schemas.text import printable

_ON_EITHER_BACKEND = ("srun", "sattach", "sbatch")
_ABOUT_SLURM = ("-V", "--version", "-h", "--help", "--usage")
"""Programs such as Open MPI's mpirun choose their flags by the answers."""


def dispatch(name: str | None, argv: list[str], by_slurms_name: bool = False) -> int:
    undo_locale_coercion()
    try:
        code = _run(name, argv, by_slurms_name)
        if sys.stdout:
            sys.stdout.flush()
        return code
    except SystemExit as leaving:
        if sys.stdout:
            sys.stdout.flush()
        return leaving.code if isinstance(leaving.code, int) else int(bool(leaving.code))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except LeftToSlurm as left:
        return left.exit_code
    except StepwireError as error:
        text, code = str(error), error.exit_code
    except OSError as error:
        subject = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        text, code = f"{subject}{error.strerror or error}", 1
    except MemoryError:
        text, code = "out of memory: raise the limit (ulimit -v)", 1
    try:
        os.write(2, f"{name or 'stepwire'}: error: {printable(text)}\n".encode())
    except OSError:
        pass
    return code


def _run(name: str | None, argv: list[str], by_slurms_name: bool) -> int:
    if name is None:
        from stepwire.srun.commands.cli import cli
        from stepwire.srun.commands.click_support import run_command

        if os.environ.get("_STEPWIRE_COMPLETE"):
            from stepwire.srun.commands.completion import answer_shell

            return answer_shell(cli)
        return run_command(cli, argv, "stepwire")
    if name not in _ON_EITHER_BACKEND or (by_slurms_name and len(argv) == 1 and argv[0] in _ABOUT_SLURM):
        from stepwire.srun.commands.slurm_names.delegation import pass_to_real_slurm

        argv = pass_to_real_slurm(name, argv, by_slurms_name)
    main: Callable[[list[str]], int] = import_module(f"stepwire.srun.commands.slurm_names.{name}").main
    return main(argv)
