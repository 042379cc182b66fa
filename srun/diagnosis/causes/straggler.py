"""A few ranks seldom wait, while the others mostly do."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean as mean

from stepwire.srun.diagnosis.causes.finding import Finding, Findings, others, verb
from stepwire.srun.diagnosis.read import stacks
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.whereabouts import (
    last_call,
    samples,
)

_LEAST_SAMPLES = 3
_MOSTLY = 0.6
_SELDOM = 0.25
_BY_CHANCE = 0.02


def _chance(few: Sequence[bool], rest: Sequence[bool]) -> float:
    """That so few of some looks would find a rank waiting, if it were like the rest (Fisher's test)."""
    looks, hits, drawn = len(few) + len(rest), sum(few) + sum(rest), len(few)
    ways = sum(math.comb(hits, n) * math.comb(looks - hits, drawn - n) for n in range(sum(few) + 1))
    return ways / math.comb(looks, drawn)


def find(facts: Facts) -> Findings:
    ranks = facts.now.running if facts.now and not facts.now.saving else []
    if not ranks or any(len(samples(rank)) < _LEAST_SAMPLES for rank in ranks):
        return
    waited = {rank: [bool(stacks.collective(stack)) for stack in samples(rank)] for rank in ranks}
    slow = [rank for rank in ranks if mean(waited[rank]) <= _SELDOM]
    rest = [rank for rank in ranks if mean(waited[rank]) > _SELDOM]
    usual = [each for rank in rest for each in waited[rank]]
    if not slow or len(slow) > len(rest) or mean(usual) < _MOSTLY:
        return
    if any(_chance(waited[rank], usual) * len(ranks) > _BY_CHANCE for rank in slow):
        return
    if len(rest) == 1 and stacks.POINT_TO_POINT.match(last_call(rest[0])):
        return  # a master waits for its worker
    cause = stacks.describe(stacks.usual_frames(samples(slow[0]), _MOSTLY))
    call = Counter(filter(None, (stacks.collective(each) for rank in rest for each in samples(rank))))
    seldom = mean(each for rank in slow for each in waited[rank])
    evidence = [
        f"{others(rest)} waited in {call.most_common(1)[0][0]} in {mean(usual):.0%} of the samples",
        f"{verb(slow, 'it', 'they')} waited in {seldom:.0%} of them",
    ]
    yield Finding(
        "straggler", slow, f"{verb(slow, 'holds', 'hold')} the others up in {cause}", cause, evidence
    )
