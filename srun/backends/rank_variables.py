"""What other launchers tell a task about its rank and its run."""

import os
import re
from collections.abc import Mapping

from msgspec import Struct

from stepwire.daemons.host.home import host_name
from stepwire.schemas import limits
from stepwire.schemas.errors import UsageError


class _Launcher(Struct, frozen=True):
    rank: str
    size: str
    run: tuple[str, ...]
    """The variables that, together, name one run."""


# Inner launchers come first, because they inherit the variables of outer ones.
_LAUNCHERS = (
    _Launcher(
        "RANK",
        "WORLD_SIZE",
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    ),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
    _Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", ("FLUX_JOB_ID",)),
    _Launcher(
        "PMI_RANK", "PMI_SIZE", ("PMI_KVSNAME", "PMI_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID")
    ),
    _Launcher(
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    ),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")),
    _Launcher("PALS_RANKID", "", ("PALS_APID", "PBS_JOBID")),
    _Launcher("PBS_VNODENUM", "PBS_NP", ("PBS_JOBID",)),
    _Launcher("JOB_COMPLETION_INDEX", "", ()),
)


class LaunchedRank(Struct, frozen=True):
    rank: int
    size: int
    run: str
    node: str
    by_slurm: bool = False


def _number(environ: Mapping[str, str], variable: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", environ[variable]):
        raise UsageError(f"{variable}={environ[variable][:40]!r} is not a number")
    return int(environ[variable])


def _launcher(environ: Mapping[str, str], size_given: bool) -> _Launcher | None:
    present = [each for each in _LAUNCHERS if each.rank in environ]
    if environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environ:
        present = [each for each in present if each.rank != "SLURM_PROCID"]  # a batch script runs once
    # A lone RANK is too common a name to mean torchrun.
    usable = (each for each in present if each.size in environ or size_given or each.rank != "RANK")
    first = next(usable, None)
    return next(
        (each for each in present if first and each.rank == first.rank and each.size in environ), first
    )


def find_rank(environ: Mapping[str, str], size: int | None, run: str | None) -> LaunchedRank:
    """Outside any launcher, the task is a run of its own."""
    node = environ.get("SLURMD_NODENAME") or host_name()
    launcher = _launcher(environ, size is not None)
    if launcher is None:
        return LaunchedRank(0, 1, os.urandom(8).hex(), node)
    if size is None and launcher.size not in environ:
        raise UsageError(f"{launcher.rank} is set, but not the number of ranks: give --size")
    rank, size = _number(environ, launcher.rank), size or _number(environ, launcher.size)
    if not rank < size <= limits.TASKS:
        raise UsageError(f"rank {rank} of {size} is not possible, or beyond {limits.TASKS} ranks")
    name = run or " ".join(environ.get(variable, "") for variable in launcher.run)
    if launcher.rank == "JOB_COMPLETION_INDEX" and not run:
        name = node.rpartition("-")[0]
    return LaunchedRank(
        rank,
        size,
        ascii(f"{launcher.rank} {name}")[: limits.NAME_CHARACTERS],
        node,
        launcher.rank == "SLURM_PROCID",
    )
