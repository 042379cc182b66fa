"""The back end on which a real Slurm launches, and Stepwire carries the output."""

from stepwire.srun.backends.slurm.backend import SlurmBackend

__all__ = ["SlurmBackend"]
