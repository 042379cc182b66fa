"""The srun of a job counts against that job's memory, so a copy of it loads what the preparation needs."""

import marshal
import os

from stepwire.srun.backends.slurm.launch import Launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stepwire.srun.backends.base import Summarize


def _prepare(argv: list[str], answer: int) -> None:
    """Says nothing of a mistake, which the caller meets again."""
    try:
        from stepwire.daemons.startup import speed_up_imports

        speed_up_imports()
        from stepwire.srun.backends.slurm.preparation import prepare_if_plain

        if prepared := prepare_if_plain(argv):
            with open(answer, "wb") as pipe:
                marshal.dump(prepared, pipe)
    finally:
        os._exit(0)


def run_if_plain(argv: list[str], summarize: "Summarize") -> None:
    """Returns, with nothing launched, unless this is a step for which srun has nothing to add or copy."""
    if os.isatty(0):
        return
    ours, theirs = os.pipe()
    try:
        if not (pid := os.fork()):
            _prepare(argv, theirs)
    except OSError:
        return
    finally:
        os.close(theirs)
    try:
        with open(ours, "rb") as pipe:
            launch = Launch(*marshal.load(pipe))
    except (OSError, EOFError):
        return
    finally:
        os.waitpid(pid, 0)
    code = launch.run()
    launch.close(summarize)
    os._exit(code)
