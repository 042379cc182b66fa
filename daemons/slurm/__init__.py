"""What runs beside a real Slurm: a collector for each job, and a publisher on each node."""
