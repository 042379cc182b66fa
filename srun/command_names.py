"""The commands that bear Slurm's names."""

SLURM_COMMANDS = ("srun", "sattach", "salloc", "sbatch", "scancel", "squeue", "sinfo", "scontrol", "sacct")
