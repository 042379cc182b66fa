"""--help, drawn from the table, for the back end in use."""

from textwrap import fill

from stepwire.srun.command_help import examples_text
from stepwire.srun.options.table import Option, options_of

USAGE = {
    "srun": "srun [OPTIONS] COMMAND [ARGUMENTS]\n\nRuns tasks, and shows their output as it is written.",
    "sbatch": "sbatch [OPTIONS] [SCRIPT [ARGUMENTS]]\n\nSubmits a batch script, from a file or from stdin.",
    "salloc": "salloc [OPTIONS] [COMMAND [ARGUMENTS]]\n\nHolds nodes while a command, or your shell, runs.",
}
_ON_SLURM = {
    "srun": "Slurm's srun runs the tasks, and Stepwire keeps a copy of their output.",
    "sbatch": "Slurm's sbatch gets the script, and Stepwire keeps a copy of its output and its steps'.",
    "salloc": "Slurm's salloc holds the nodes. In the allocation, write `stepwire srun` for srun.",
}
_IN_SCRIPTS = "In a script, give them in lines such as `#STEPWIRE --hang-after 10m`."


def _described(title: str, options: list[Option]) -> str:
    return "\n".join([title, *map(Option.help_line, options)])


def local_lists(command: str) -> dict[str, list[str]]:
    """The options on which the local back end does not act, by what becomes of them."""
    runner = " or STEPWIRE_CONTAINER_COMMAND" * (command == "srun")
    titles = {
        "notice": "Accepted with a notice, and not enforced (STEPWIRE_QUIET_FLAGS=1 hides the notice)",
        "container": f"Refused unless STEPWIRE_CONTAINERS=host{runner} is set",
        "refuse": "Refused, except on top of a real Slurm",
    }
    return {
        title: sorted(
            "--mpi=none" if option.flag == "--mpi" else option.flag  # any other is refused
            for option in options_of(command)
            if option.treatment == treatment
        )
        for treatment, title in titles.items()
    }


def _own(command: str) -> list[str]:
    own = [option for option in options_of(command) if option.own]
    return [_described("Stepwire's own options:", own), *[_IN_SCRIPTS] * (command == "sbatch")]


def _for_slurm(command: str) -> list[str]:
    return [
        f"Back end: slurm. {_ON_SLURM[command]}\n"
        f"Slurm's options work as they do without Stepwire: `{command} --help` lists them.",
        *_own(command),
    ]


def _for_local(command: str) -> list[str]:
    options = options_of(command)
    sections = [
        "Back end: local. Jobs run on Stepwire's own nodes. For Slurm, add --backend slurm.",
        _described("Options:", [each for each in options if each.treatment == "act" and not each.own]),
        *_own(command),
        _described("Passed on to the job:", [each for each in options if each.treatment == "export"]),
    ]
    for title, flags in local_lists(command).items():
        lines = fill(
            " ".join(flags), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )
        sections.append(f"{title}:\n{lines}")
    return sections


def help_text(command: str, backend: str) -> str:
    sections = _for_slurm(command) if backend == "slurm" else _for_local(command)
    return "\n\n".join([f"Usage: {USAGE[command]}", *sections, examples_text(command)])
