"""Who launches the tasks: this package's agents, or a real Slurm."""
