"""All that exists because there is no Slurm: the controller, its scheduler, the agents and the stepd."""
