"""The flags of sbatch that fit what a job has used."""

from collections.abc import Sequence
from math import ceil

from msgspec import Struct

from stepwire.schemas.times import time_option
from stepwire.schemas.usage import Request

_MEMORY_MARGIN, _SPARE_KIB = 1.2, 100 * 1024
"""The spare part is for the file cache, and for our own processes."""
_TIME_MARGIN, _SPARE_SECONDS = 1.2, 60


class Need(Struct, kw_only=True):
    """Of the node that needed most. 0 and None are not known."""

    given: Request = Request()
    memory_kib: int = 0
    ran_out_of_memory: bool = False
    cpus_per_task: int = 0
    had_cpus_per_task: float = 0
    """With or without a flag, as on a node of its own."""
    gpus: int | None = None
    seconds: float = 0
    is_whole: bool = False
    """The job has completed. Otherwise its busiest part may not have come, and nothing is lowered."""


def greatest(needs: Sequence[Need]) -> Need:
    """For the members of an array, which share one request."""
    gpus = [each.gpus for each in needs if each.gpus is not None]
    cpus = [each.cpus_per_task for each in needs]
    return Need(
        given=max((each.given for each in needs), key=lambda each: (each.cpus, each.memory_kib)),
        memory_kib=max(each.memory_kib for each in needs),
        ran_out_of_memory=any(each.ran_out_of_memory for each in needs),
        cpus_per_task=max(cpus) if all(cpus) else 0,
        had_cpus_per_task=max(each.had_cpus_per_task for each in needs),
        gpus=max(gpus) if len(gpus) == len(needs) else None,
        seconds=max(each.seconds for each in needs),
        is_whole=all(each.is_whole for each in needs),
    )


def _rounded_size(kib: float) -> str:
    mib = ceil(kib / 1024)
    return f"{ceil(mib / 1024)}G" if mib > 4000 else f"{ceil(mib / 100) * 100}M"


def memory_flag(need: Need, cpus_per_task: int = 0) -> str:
    """In the form of the request, since Slurm refuses the two together."""
    given = need.given
    kib = need.memory_kib * _MEMORY_MARGIN + _SPARE_KIB
    if need.ran_out_of_memory:
        kib = 2 * max(need.memory_kib, given.memory_kib)
    elif not need.is_whole and kib <= given.memory_kib:
        if not given.memory_per_cpu_kib:  # rounded up, it would read as advice to ask for more
            mib = ceil(given.memory_kib / 1024)
            return f"--mem={mib}M" if mib % 1024 else f"--mem={mib // 1024}G"
        kib = given.memory_kib
    if given.memory_per_cpu_kib and given.cpus:
        cpus = given.cpus * (cpus_per_task / max(1, given.cpus_per_task) if cpus_per_task else 1)
        return f"--mem-per-cpu={_rounded_size(kib / cpus)}"
    return f"--mem={_rounded_size(kib)}"


def flags_for(need: Need) -> list[str]:
    given = need.given
    cpus = need.cpus_per_task
    if not need.is_whole and cpus <= max(1, given.cpus_per_task, need.had_cpus_per_task):
        cpus = given.cpus_per_task
    if need.ran_out_of_memory:
        knows_memory = need.memory_kib or given.memory_kib
    else:
        knows_memory = need.memory_kib and (need.is_whole or given.memory_kib)
    flags = [memory_flag(need, cpus)] if knows_memory else []
    flags += [f"--cpus-per-task={cpus}"] * bool(cpus)
    if need.is_whole and need.gpus is not None and need.gpus < given.gpus:
        flags.append(f"--gpus-per-node={need.gpus}")
    if need.is_whole and need.seconds:
        seconds = need.seconds * _TIME_MARGIN + _SPARE_SECONDS
        unit = 60 if seconds < 1800 else 900
        flags.append(time_option(ceil(seconds / unit) * unit))
    return flags
