"""A few ranks are not where the others wait."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.schemas.text import age_text
from stepwire.srun.diagnosis.causes.finding import Finding, Findings, others, verb
from stepwire.srun.diagnosis.causes.whose import whose
from stepwire.srun.diagnosis.read import stacks
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.look import Look
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.whereabouts import (
    activity,
    computes,
    last_call,
    last_place,
    minority,
    moves,
    samples,
    spins,
    whereabouts,
)
from stepwire.srun.error_lines import Meaning

_CHORE = re.compile(r"(?i)checkpoint|save|eval|validat|compile|download|prep|score|predict|infer|generate")
"""A function in which one rank may work for long while the others wait."""


def how_they_wait(look: Look, guilty: Sequence[Rank]) -> list[str]:
    rest = [rank for rank in look.running if rank not in guilty]
    places = Counter(stacks.describe(samples(rank)[-1]) for rank in rest if samples(rank))
    where = "".join(f", {'mostly ' * (len(places) > 1)}in {text}" for text, _ in places.most_common(1))
    waited = f"{verb(rest, 'has', 'have')} waited for {age_text(look.waited_seconds)}"
    return [f"{others(rest)} {waited}{where}"] if rest else []


def hanging(look: Look, guilty: list[Rank], state: str = "") -> Finding:
    """One that has reported an error, and stands still since, has failed of that."""
    cause = where = whereabouts(guilty[0], look.running)
    apart = [] if state else [rank for rank in guilty if last_place(rank) != last_place(guilty[0])]
    if state:
        cause = f"{state} in {where}" if where else state
        words = f"{verb(guilty, 'is', 'are')} {cause}"
    else:
        words = (
            f"hang, rank {guilty[0].number} in {where}"
            if apart
            else f"{verb(guilty, 'hangs', 'hang')} in {where}"
        )
    evidence = [f"rank {rank.number} is in {whereabouts(rank, look.running)}" for rank in apart[:2]]
    evidence += how_they_wait(look, guilty)
    evidence += ["it uses a CPU, so this may also be long work"] * computes(guilty[0])
    error = look.errors.get(guilty[0])
    if error and error.certain and error.meaning == Meaning.ERROR and len(guilty) == 1:
        evidence.insert(0, f"then it {words}")
        party, advice = whose(error.text)
        found = Finding("error", guilty, f"failed: {error.text}", error.text, evidence, 0, error.record)
        return replace(found, basis=look, fault=party, advice=advice)
    return Finding("hang", guilty, words, cause, evidence, basis=look)


def is_at_work(rank: Rank, waiting: Sequence[Rank]) -> bool:
    """Whether it does what others rightly wait for: the last of the work, a checkpoint, an evaluation."""
    if computes(rank) and all(last_call(each) == "MPI_Finalize" for each in waiting):
        return True
    # Rank 0 is the one that does such work, and any that reads or writes as it goes gets through something.
    if moves(rank) and computes(rank) and (rank.number == 0 or (rank.probe and rank.probe.woke)):
        return True
    looks = samples(rank)
    names = map(stacks.function, stacks.usual_frames(looks, 1))
    is_busy = moves(rank) or (computes(rank) and not spins(rank))
    return is_busy and (any(map(stacks.collective, looks)) or any(map(_CHORE.search, names)))


def held(facts: Facts) -> Findings:
    """By a signal, a debugger or a disk."""
    if look := facts.look:
        stopped, on_disk = (
            [rank for rank in look.running if activity(rank) == how] for how in ("stopped", "disk")
        )
        if 0 < len(stopped) < len(look.running):
            yield hanging(look, stopped, "stopped")
        elif look.stalled and look.still and 0 < len(on_disk) * 2 <= len(look.running):
            yield hanging(look, on_disk, "waiting on disk")


def find(facts: Facts) -> Findings:
    if not ((look := facts.look) and look.stalled and look.seen):
        return
    waiting, elsewhere = look.waiting, look.elsewhere
    if len(look.spinning) > len(waiting):
        waiting, elsewhere = (
            waiting + look.spinning,
            [rank for rank in elsewhere if rank not in look.spinning],
        )
    if 0 < len(elsewhere) <= len(waiting) and sum(map(moves, waiting)) * 2 < len(waiting):
        if not any(is_at_work(rank, waiting) for rank in elsewhere):
            yield hanging(look, elsewhere)
    elif not waiting and look.still and (odd := minority(look.running, last_place)):
        if all(activity(rank) == "sleeping" for rank in look.running if rank not in odd):
            yield hanging(look, odd)


def without_stacks(facts: Facts) -> Findings:
    """Ranks that wait alike are all busy, as in MPI and NCCL, or all asleep."""
    if not ((look := facts.look) and look.silent and look.pause_seconds):
        return
    blind = all(rank.probe and rank.probe.stack_error and not samples(rank) for rank in look.running)
    if blind and (odd := minority(look.running, activity)) and len(odd) * 4 <= len(look.running):
        usual = next(activity(rank) for rank in look.running if rank not in odd)
        cause = f"{activity(odd[0])}, while the others are {usual}"
        yield Finding(
            "hang", odd, f"{verb(odd, 'is', 'are')} {cause}", cause, how_they_wait(look, odd), basis=look
        )
