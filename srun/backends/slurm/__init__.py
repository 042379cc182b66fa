"""The back end on which a real Slurm launches and carries the output, of which Stepwire takes a copy."""
