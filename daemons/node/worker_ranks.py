"""Which rank a process is, where a task launches its own."""

from stepwire.daemons.host import processes

_WORKER_VARIABLES = {
    b"TORCHELASTIC_RUN_ID": b"RANK",
    b"CROSS_RANK": b"RANK",
    b"OMPI_COMM_WORLD_RANK": b"OMPI_COMM_WORLD_RANK",
    b"MPI_LOCALRANKID": b"PMI_RANK",
}
"""What torchrun, DeepSpeed, mpirun and Hydra give their workers, and where each puts the global rank."""


def worker_rank(pid: int) -> int | None:
    environment = processes.first_environment(pid)
    ranks = (environment.get(name, b"") for mark, name in _WORKER_VARIABLES.items() if mark in environment)
    return next((int(rank) for rank in ranks if rank.isdigit() and len(rank) < 9), None)
