"""What a copy of a job's keeper runs for a thin srun: a step on Slurm, and nothing else."""

import os
from contextlib import suppress

from stepwire.daemons.host.forks import Line
from stepwire.schemas.errors import StepwireError
from stepwire.srun.backends.choice import backend_name
from stepwire.srun.backends.slurm.served_srun import attend
from stepwire.srun.commands.slurm_names.srun import summarize
from stepwire.srun.options import backend_flag, parse_command_line
from stepwire.srun.options.table import scanner_of

scanner_of("srun")  # built once in the keeper, for all of its copies


def serve(line: Line, argv: list[str], *, successor: bool = False) -> None:
    """Says nothing of a mistake: the thin srun goes on by itself, and meets it too."""
    with suppress(StepwireError, OSError):
        if backend_name(backend_flag("srun", argv)) == "slurm":
            options = parse_command_line("srun", argv, os.environ, foreign=True)
            if not (options.help or options.version):
                attend(line, options, summarize, successor=successor)
