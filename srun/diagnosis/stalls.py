"""Judging ranks that still run, by comparing where they are. No I/O."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from stepwire.schemas.text import age_text
from stepwire.srun.diagnosis import stacks
from stepwire.srun.diagnosis.blame import Blame, others, verb
from stepwire.srun.diagnosis.likeness import likenesses
from stepwire.srun.diagnosis.messages import LOADER_WAIT, POINT_TO_POINT
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.stacks import Stack

_LEAST_SAMPLES = 3
_MOSTLY = 0.6
_SELDOM = 0.25


def samples(rank: Rank) -> list[list[str]]:
    """Looks at its main process, oldest first."""
    probe = rank.probe
    if probe is None:
        return []
    return probe.samples or [stack for stack in probe.stacks if stack and not stacks.is_bystander(stack)][:1]


def moves(rank: Rank) -> bool:
    return len(set(map(stacks.place, samples(rank)))) > 1


def activity(rank: Rank) -> str:
    return rank.probe.activity if rank.probe else ""


def whereabouts(rank: Rank, peers: Sequence[Rank]) -> str:
    """Where it is, or the data loader's process for which it waits. Empty without a stack."""
    if not (rank.probe and samples(rank)):
        return ""
    stack: Stack = samples(rank)[-1]
    if any(map(LOADER_WAIT.search, stack)):
        usual = {
            stacks.place(each)
            for peer in peers
            if peer.probe and peer is not rank
            for each in peer.probe.stacks
        }
        rare = [each for each in rank.probe.stacks[1:] if each and stacks.place(each) not in usual]
        stack = min(rare, key=lambda each: stacks.in_library(each[0]), default=stack)
    return stacks.describe(stack)


def _waits(rank: Rank) -> bool:
    return bool(samples(rank)) and all(map(stacks.collective, samples(rank)))


def _last_place(rank: Rank) -> Hashable:
    return stacks.place(samples(rank)[-1])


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
    waiting = [rank for rank in running if _waits(rank)]
    elsewhere = [rank for rank in running if not _waits(rank)]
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
        return blame(guilty, f"{verb(guilty, 'hangs', 'hang')} in {where}", where)

    for doing, state in (("stopped", "stopped"), ("disk", "waiting on disk")):
        held = [rank for rank in running if activity(rank) == doing]
        if 0 < len(held) < len(running) and (doing == "stopped" or (still and len(held) * 2 <= len(running))):
            return hanging(held, state)
    if gone and len(gone) <= len(running) and still:
        said = set(likenesses({i: rank.last_line for i, rank in enumerate(running)}, {}, False).values())
        in_step = len(said) == 1 and len(gone) < len(running) and running[0].last_line
        if not elsewhere or (in_step and all(activity(rank) == "sleeping" for rank in running)):
            return blame(gone, "left early, with exit code 0", "left early, with exit code 0")
    if not seen:
        return None
    if waiting and elsewhere:
        # A rank that keeps moving between places is at work, as on a checkpoint or an evaluation.
        stuck = len(elsewhere) <= len(waiting) and not any(map(moves, elsewhere))
        return hanging(elsewhere) if stuck else None
    together = [rank for rank in running if not POINT_TO_POINT.match(stacks.collective(samples(rank)[-1]))]
    odd = minority(running, _last_place) or minority(together, _last_place) if still else []
    idle = all(activity(rank) == "sleeping" for rank in running if rank not in odd)
    return hanging(odd) if odd and (waiting or idle) else None


def all_wait(ranks: Sequence[Rank]) -> list[str]:
    """If every rank stands in a collective: a line for each place."""
    if not (ranks and all(_waits(rank) and not moves(rank) for rank in ranks)):
        return []
    places = Counter(stacks.describe(samples(rank)[-1]) for rank in ranks)
    return [f"{count} in {text}" for text, count in places.most_common(3)]


def find_straggler(ranks: Sequence[Rank]) -> Blame | None:
    """A few ranks are mostly where the others seldom are, while those mostly wait."""
    if not ranks or any(len(samples(rank)) < _LEAST_SAMPLES for rank in ranks):
        return None

    def share(group: Sequence[Rank], test: Callable[[Stack], object]) -> float:
        looks = [stack for rank in group for stack in samples(rank)]
        return sum(bool(test(stack)) for stack in looks) / len(looks)

    slow = [rank for rank in ranks if share([rank], stacks.collective) <= _SELDOM]
    rest = [rank for rank in ranks if rank not in slow]
    if not slow or len(slow) > len(rest) or (waited := share(rest, stacks.collective)) < _MOSTLY:
        return None
    spot = Counter(stacks.place(stack) for rank in slow for stack in samples(rank)).most_common(1)[0][0]

    def there(stack: Stack) -> bool:
        return stacks.place(stack) == spot

    if share(rest, there) > _SELDOM or any(share([rank], there) < _MOSTLY for rank in slow):
        return None
    cause = stacks.describe(next(filter(there, samples(slow[0]))))
    call = Counter(filter(None, (stacks.collective(each) for rank in rest for each in samples(rank))))
    evidence = [
        f"{others(rest)} waited in {call.most_common(1)[0][0]} in {waited:.0%} of the samples",
        f"{verb(slow, 'it was', 'they were')} there in {share(slow, there):.0%} of them",
    ]
    return Blame(
        "straggler", slow, f"{verb(slow, 'holds', 'hold')} the others up in {cause}", cause, evidence
    )
