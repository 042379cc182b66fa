"""Judging ranks that still run, by comparing where they are. No I/O."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean as mean

from stepwire.schemas.text import age_text
from stepwire.srun.diagnosis import stacks
from stepwire.srun.diagnosis.blame import Blame, others, verb
from stepwire.srun.diagnosis.likeness import likenesses
from stepwire.srun.diagnosis.messages import (
    CHILD_WAIT,
    CHORE,
    FAREWELL,
    LOADER_WAIT,
    MEETING,
    ONE_PEER,
    POINT_TO_POINT,
    ROOTED,
)
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.stacks import Stack

_LEAST_SAMPLES = 3
_MOSTLY = 0.6
_SELDOM = 0.25
_BY_CHANCE = 0.02


def samples(rank: Rank) -> list[list[str]]:
    """Looks at its main process, oldest first."""
    probe = rank.probe
    if probe is None:
        return []
    return probe.samples or [stack for stack in probe.stacks if stack and not stacks.is_bystander(stack)][:1]


def moves(rank: Rank) -> bool:
    """One that polls for a file wakes too, so waking counts only inside a collective."""
    woke = rank.probe is not None and rank.probe.woke and waits(rank)
    return woke or len(set(map(stacks.place, samples(rank)))) > 1


def activity(rank: Rank) -> str:
    return rank.probe.activity if rank.probe else ""


def whereabouts(rank: Rank, peers: Sequence[Rank]) -> str:
    """Where it is, or the child process for which it waits. Empty without a stack."""
    if not (rank.probe and samples(rank)):
        return ""
    stack: Stack = samples(rank)[-1]
    if not stacks.collective(stack) and moves(rank):
        return stacks.describe(stacks.usual_frames(samples(rank), 1))
    if (loads := any(map(LOADER_WAIT.search, stack))) or CHILD_WAIT.search(" ".join(stack[:4])):
        usual = {
            stacks.place(each)
            for peer in peers
            if peer.probe and peer is not rank
            for each in peer.probe.stacks
        }
        rare = [each for each in rank.probe.stacks[1:] if each and stacks.place(each) not in usual]
        rare = [each for each in rare if loads or not stacks.in_library(each[0])]
        stack = min(rare, key=lambda each: stacks.in_library(each[0]), default=stack)
    return stacks.describe(stack)


def waits(rank: Rank) -> bool:
    return bool(samples(rank)) and all(map(stacks.collective, samples(rank)))


def computes(rank: Rank) -> bool:
    """Without a stack, that cannot be told from busy waiting."""
    return activity(rank) == "computing" and bool(samples(rank)) and not waits(rank)


def _last_place(rank: Rank) -> Hashable:
    return stacks.place(samples(rank)[-1])


def _call(rank: Rank) -> str:
    return stacks.collective(samples(rank)[-1])


def minority(ranks: Sequence[Rank], trait: Callable[[Rank], Hashable]) -> list[Rank]:
    """Those that differ, if most of the ranks agree and the rest does too."""
    traits = [trait(rank) for rank in ranks]
    counts = Counter(traits).most_common()
    if len(counts) != 2 or counts[0][1] == counts[1][1]:
        return []
    return [rank for rank, each in zip(ranks, traits, strict=True) if each == counts[1][0]]


def _how_they_wait(ranks: Sequence[Rank], seconds: float) -> str:
    places = Counter(stacks.describe(samples(rank)[-1]) for rank in ranks if samples(rank))
    where = "".join(f", {'mostly ' * (len(places) > 1)}in {text}" for text, _ in places.most_common(1))
    return f"{others(ranks)} {verb(ranks, 'has', 'have')} waited for {age_text(seconds)}{where}"


def find_hang(ranks: Sequence[Rank], seconds: float) -> Blame | None:
    """For a step that has written nothing for `seconds`. None if the ranks do not show who holds it up."""
    running = [rank for rank in ranks if rank.state == "running"]
    gone = [rank for rank in ranks if rank.state == "completed"]
    waiting = [rank for rank in running if waits(rank)]
    elsewhere = [rank for rank in running if not waits(rank)]
    seen = all(map(samples, running))
    still = not any(map(moves, running))

    def blame(guilty: list[Rank], words: str, cause: str) -> Blame:
        rest = [rank for rank in running if rank not in guilty]
        return Blame("hang", guilty, words, cause, [_how_they_wait(rest, seconds)] if rest else [])

    def hanging(guilty: list[Rank], state: str = "") -> Blame:
        where = whereabouts(guilty[0], running)
        if state:
            cause = f"{state} in {where}" if where else state
            return blame(guilty, f"{verb(guilty, 'is', 'are')} {cause}", cause)
        apart = [rank for rank in guilty if _last_place(rank) != _last_place(guilty[0])]
        words = f"hang, rank {guilty[0].number}" if apart else verb(guilty, "hangs", "hang")
        found = blame(guilty, f"{words} in {where}", where)
        found.evidence[:0] = [f"rank {rank.number} is in {whereabouts(rank, running)}" for rank in apart[:2]]
        return found

    for doing, state in (("stopped", "stopped"), ("disk", "waiting on disk")):
        held = [rank for rank in running if activity(rank) == doing]
        if 0 < len(held) < len(running) and (doing == "stopped" or (still and len(held) * 2 <= len(running))):
            return hanging(held, state)
    if gone and len(gone) <= len(running) and still:
        said = set(likenesses({i: rank.last_line for i, rank in enumerate(running)}, {}, False).values())
        in_step = len(said) == 1 and len(gone) < len(running) and bool(running[0].last_line)
        in_step = in_step and not any(FAREWELL.search(rank.last_line) for rank in gone)
        if not elsewhere or (in_step and all(activity(rank) == "sleeping" for rank in running)):
            return blame(gone, "left early, with exit code 0", "left early, with exit code 0")
    if not seen:
        return None
    if waiting and elsewhere:
        stuck = len(elsewhere) <= len(waiting) and not any(_at_work(rank, waiting) for rank in elsewhere)
        return hanging(elsewhere) if stuck and sum(map(moves, waiting)) * 2 < len(waiting) else None
    if not still:
        return None
    odd = _out_of_step(running) if waiting else minority(running, _last_place)
    idle = all(activity(rank) == "sleeping" for rank in running if rank not in odd)
    return hanging(odd) if odd and (waiting or idle) else None


def find_hang_without_stacks(ranks: Sequence[Rank], seconds: float) -> Blame | None:
    """Ranks that wait alike are all busy, as in MPI and NCCL, or all asleep."""
    blind = all(rank.probe and rank.probe.stack_error and not samples(rank) for rank in ranks)
    if not (blind and (odd := minority(ranks, activity)) and len(odd) * 4 <= len(ranks)):
        return None
    rest = [rank for rank in ranks if rank not in odd]
    cause = f"{activity(odd[0])}, while the others are {activity(rest[0])}"
    return Blame("hang", odd, f"{verb(odd, 'is', 'are')} {cause}", cause, [_how_they_wait(rest, seconds)])


def _at_work(rank: Rank, waiting: Sequence[Rank]) -> bool:
    """Whether it does what others rightly wait for: the last of the work, a checkpoint, an evaluation."""
    if computes(rank) and all(_call(each) == "MPI_Finalize" for each in waiting):
        return True
    looks = samples(rank)
    names = map(stacks.function, stacks.usual_frames(looks, 1))
    return moves(rank) and (any(map(stacks.collective, looks)) or any(map(CHORE.search, names)))


def _out_of_step(ranks: Sequence[Rank]) -> list[Rank]:
    """Of ranks that all wait for others, those that are in the wrong call."""
    paired = [rank for rank in ranks if POINT_TO_POINT.match(_call(rank))]
    together = [rank for rank in ranks if rank not in paired]
    if odd := minority(ranks, _last_place):
        # While most are held up by their neighbours, one that got through to the next collective is ahead.
        ahead = odd == together and not MEETING.search(_call(odd[0]))
        return [] if ahead else odd
    if len(set(map(_last_place, together))) > 1:
        # Only the root of a gathering has to wait in it.
        odd = minority(together, _last_place)
        return [] if odd and ROOTED.fullmatch(_call(odd[0])) else odd
    if len(together) == 1 and len(paired) > 1 and MEETING.search(_call(together[0])):
        return []
    # A call that names one peer, while the rest is in an exchange with all neighbours or in a collective.
    lone = [rank for rank in paired if ONE_PEER.fullmatch(_call(rank))]
    return lone if len(set(map(_last_place, lone))) == 1 and len(lone) * 2 <= len(ranks) else []


def all_wait(ranks: Sequence[Rank]) -> list[str]:
    """If every rank stands in a collective: a line for each place."""
    if not (ranks and all(waits(rank) and not moves(rank) for rank in ranks)):
        return []
    places = Counter(stacks.describe(samples(rank)[-1]) for rank in ranks)
    return [f"{count} in {text}" for text, count in places.most_common(3)]


def _chance(few: Sequence[bool], rest: Sequence[bool]) -> float:
    """That so few of some looks would find a rank waiting, if it were like the rest (Fisher's test)."""
    looks, hits, drawn = len(few) + len(rest), sum(few) + sum(rest), len(few)
    ways = sum(math.comb(hits, n) * math.comb(looks - hits, drawn - n) for n in range(sum(few) + 1))
    return ways / math.comb(looks, drawn)


def find_straggler(ranks: Sequence[Rank]) -> Blame | None:
    """A few ranks seldom wait, while the others mostly do."""
    if not ranks or any(len(samples(rank)) < _LEAST_SAMPLES for rank in ranks):
        return None
    waited = {rank: [bool(stacks.collective(stack)) for stack in samples(rank)] for rank in ranks}
    slow = [rank for rank in ranks if mean(waited[rank]) <= _SELDOM]
    rest = [rank for rank in ranks if mean(waited[rank]) > _SELDOM]
    usual = [each for rank in rest for each in waited[rank]]
    if not slow or len(slow) > len(rest) or mean(usual) < _MOSTLY:
        return None
    if any(_chance(waited[rank], usual) * len(ranks) > _BY_CHANCE for rank in slow):
        return None
    if len(rest) == 1 and POINT_TO_POINT.match(_call(rest[0])):
        return None  # a master waits for its worker
    cause = stacks.describe(stacks.usual_frames(samples(slow[0]), _MOSTLY))
    call = Counter(filter(None, (stacks.collective(each) for rank in rest for each in samples(rank))))
    evidence = [
        f"{others(rest)} waited in {call.most_common(1)[0][0]} in {mean(usual):.0%} of the samples",
        f"{verb(slow, 'it', 'they')} waited in {mean(each for rank in slow for each in waited[rank]):.0%}",
    ]
    return Blame(
        "straggler", slow, f"{verb(slow, 'holds', 'hold')} the others up in {cause}", cause, evidence
    )
