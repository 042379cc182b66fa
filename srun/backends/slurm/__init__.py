"""The back end on which a real Slurm launches, and Stepwire carries the output."""
