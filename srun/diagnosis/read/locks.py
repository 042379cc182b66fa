"""Which rank waits for a file lock, and who holds it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from stepwire.schemas.locks import LOCKS, Lock, Locks
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.whereabouts import activity

Holding = tuple[Rank, Lock]


class LockWait(Struct, eq=False):
    waiter: Rank
    path: bytes
    holders: list[Holding] = []
    stranger: Lock | None = None
    """Held on the waiter's node, by no rank."""
    is_guess: bool = False
    """That it waits is known, and for which file is inferred."""
    is_own_process: bool = False
    """The very process that waits holds it, through another descriptor."""


class _Holdings:
    def __init__(self, readings: dict[Rank, Locks]) -> None:
        self.all = [(rank, lock) for rank, found in readings.items() for lock in found.held]
        self._by_key: dict[int | bytes, list[Holding]] = defaultdict(list)
        for holding in self.all:
            for key in (holding[1].inode, holding[1].path):
                self._by_key[key].append(holding)

    def wait_for(self, rank: Rank, wanted: Lock, strangers: Sequence[Lock], *, is_guess: bool) -> LockWait:
        near = dict.fromkeys([*self._by_key[wanted.inode], *self._by_key[wanted.path]])
        holders = [(holder, held) for holder, held in near if wanted.is_kept_out_by(held)]
        # A process may hold one part of a file and want another, or want more of the lock that it has.
        others = [each for each in holders if each[0] is not rank or each[1].pid != wanted.pid]
        own = {held.pid for holder, held in holders if holder is rank}
        stranger = next(
            (each for each in strangers if wanted.is_kept_out_by(each) and each.pid not in own), None
        )
        # The kernel lists a flock under the process that took it, which may have passed it on and ended.
        is_own = not (is_guess or (stranger and stranger.program))
        holders = others or [each for each in holders if is_own and each[1].is_flock]
        return LockWait(
            rank, wanted.path, holders, None if holders else stranger, is_guess, bool(holders and not others)
        )


def _of_rank(rank: Rank, found: Locks, holdings: _Holdings) -> Iterator[LockWait]:
    if found.wanted:
        yield from (holdings.wait_for(rank, each, found.strangers, is_guess=False) for each in found.wanted)
        return
    guesses = [holdings.wait_for(rank, each, found.strangers, is_guess=True) for each in found.perhaps_wanted]
    guesses = [each for each in guesses if each.holders or each.stranger]
    if found.polls and not guesses:
        guesses = [
            LockWait(rank, lock.path, [(holder, lock)], is_guess=True)
            for holder, lock in holdings.all
            if holder is not rank and lock.is_flock and lock.exclusive and lock.path.endswith(b"lock")
            if lock.is_shared_volume or holder.node == rank.node
        ]
    if len({each.path for each in guesses}) == 1:
        yield guesses[0]


def lock_waits(ranks: Sequence[Rank]) -> list[LockWait]:
    """Of a rank that computes, only a helper can be waiting."""
    readings = {rank: found for rank in ranks if rank.probe and (found := LOCKS.of(rank.probe))}
    holdings = _Holdings(readings)
    return [
        wait
        for rank, found in readings.items()
        if activity(rank) != "computing"
        for wait in _of_rank(rank, found, holdings)
    ]
