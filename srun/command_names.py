"""The commands that bear Slurm's names, each with its line in the help."""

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
