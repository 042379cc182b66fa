"""When NCCL's RAS may be asked, and its answer in terms of the step's ranks."""

import re
from collections import defaultdict
from collections.abc import Sequence

from stepwire.schemas.ras import RAS, Process, Ras
from stepwire.srun.diagnosis.read.look import Look
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.whereabouts import activity, moves, samples

_SETTLED_SECONDS = 3.0
_CHANGES_COMMUNICATORS = re.compile(
    r"\b((init|destroy|_abort)_process_group|new_group|split_group|init_device_mesh"
    r"|ncclComm(Init|Split|Destroy|Abort)\w*) \("
)


def _readings(ranks: Sequence[Rank]) -> dict[Rank, Ras]:
    return {rank: found for rank in ranks if rank.probe and (found := RAS.of(rank.probe))}


def task_to_ask(ranks: Sequence[Rank], look: Look) -> int | None:
    """Only in a stall, and not where a question is known to crash the job.

    Until 2.26 that is so while a communicator is being set up, and from 2.26 to 2.28 while one lacks a rank.
    """
    listening = {rank: found for rank, found in _readings(look.running).items() if found.listens}
    if any(found.is_fragile for found in listening.values()):
        return None
    is_whole = all(
        rank.state == "running" and activity(rank) in ("computing", "sleeping", "disk")
        for rank in ranks
        if rank.number is not None
    )
    frames = (frame for rank in look.running for stack in samples(rank) for frame in stack)
    is_settled = all(found.newest_thread_seconds >= _SETTLED_SECONDS for found in listening.values())
    is_settled = is_settled and not any(map(_CHANGES_COMMUNICATORS.search, frames))
    is_still = look.stalled and sum(map(moves, look.running)) * 2 <= len(look.running)
    return next((rank.task for rank in listening if is_still and is_whole and is_settled), None)


class RasFacts:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        readings = _readings(ranks)
        self.standing = next((each.standing for each in readings.values() if each.standing), None)
        self._by_pid: dict[int, list[tuple[Rank, Ras]]] = defaultdict(list)
        for rank, found in readings.items():
            for pid in found.pids:
                self._by_pid[pid].append((rank, found))

    def rank_of(self, process: Process) -> Rank | None:
        """RAS numbers ranks within a communicator. Processes of several nodes may have one pid."""
        alike = self._by_pid.get(process.pid, [])
        ranks = [rank for rank, found in alike if process.host in found.addresses]
        ranks = ranks or [rank for rank, found in alike if not found.addresses]
        return ranks[0] if len(ranks) == 1 else None
