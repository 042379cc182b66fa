"""Where every command starts. It imports nothing heavy until it knows which command is meant."""

import os
import sys

SLURM_COMMANDS = {
    "srun": "Run tasks, with their output live.",
    "sattach": "Attach to a step.",
    "salloc": "Hold an allocation for a command or a shell.",
    "sbatch": "Submit a batch script.",
    "scancel": "Cancel or signal jobs and steps.",
    "squeue": "List jobs and steps.",
    "sinfo": "List nodes.",
    "scontrol": "Show jobs, steps, nodes and host lists; requeue.",
    "sacct": "List jobs, also those that have ended.",
}


def main(name: str | None = None) -> None:
    """`name` is given where the executable itself bears a Slurm name."""
    argv = sys.argv[1:]
    if name is None and argv and argv[0] in SLURM_COMMANDS:
        name, argv = argv[0], argv[1:]
    _open_standard_descriptors()
    code = None
    if name == "srun":
        from stepwire.srun.front import hand_over

        code = hand_over(argv)
    if code is None:
        from stepwire.daemons.startup import quicken

        quicken()
        from stepwire.srun.dispatch import dispatch

        code = dispatch(name, argv)
    os._exit(code)  # tearing down the interpreter would only cost time


def _open_standard_descriptors() -> None:
    """If the caller closed one, a socket of ours would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
