"""The commands that bear Slurm's names."""
