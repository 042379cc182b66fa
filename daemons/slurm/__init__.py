"""What runs beside a real Slurm: a hub for each step, and a publisher on each node."""
