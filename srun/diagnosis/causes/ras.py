"""NCCL's RAS counts the collectives that each rank has launched. That needs no stacks."""

from collections.abc import Iterator

from msgspec.structs import replace

from stepwire.schemas.ras import Lag, Standing
from stepwire.schemas.text import counted, printable
from stepwire.srun.diagnosis.causes.finding import Finding, Findings, verb
from stepwire.srun.diagnosis.causes.stuck import hanging, how_they_wait, is_at_work
from stepwire.srun.diagnosis.causes.whose import CHECK_COLLECTIVES
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.look import Look
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.ras import RasFacts
from stepwire.srun.diagnosis.read.whereabouts import activity, samples, waits, whereabouts

_LONG_SECONDS = 30
"""For one rank to compute, where nothing tells how long a step takes."""


def _missed(lag: Lag) -> str:
    waiting = f"{counted(lag.waiting, 'other rank')} {'waits' if lag.waiting == 1 else 'wait'}"
    return f"{printable(lag.operation)} {lag.launched + 1}, in which {waiting}"


def _answers(facts: Facts) -> Iterator[tuple[Look, RasFacts, Standing]]:
    if (look := facts.look) and look.stalled and (ras := RasFacts(look.running)).standing:
        yield look, ras, ras.standing


def _suspects(ras: RasFacts, standing: Standing) -> dict[Rank, Lag]:
    """RAS counts no send or receive, and its text hides some who wait. Those spin, as all waiters do."""
    lags = {rank: lag for lag in standing.lags if (rank := ras.rank_of(lag.process))}
    if swapped := {rank: lag for rank, lag in lags.items() if lag.instead}:
        return swapped
    free = {rank: lag for rank, lag in lags.items() if not waits(rank)}
    asleep = {rank: lag for rank, lag in free.items() if activity(rank) != "computing"}
    sure = {rank: lag for rank, lag in free.items() if not lag.may_wait}
    return asleep or (sure if standing.lag_count == len(lags) else {})


def _behind(look: Look, suspects: dict[Rank, Lag]) -> Finding:
    guilty, lag = list(suspects), next(iter(suspects.values()))
    if lag.instead:
        cause = f"launched {printable(lag.instead)} in place of {_missed(lag)}"
        evidence = ["NCCL's RAS shows that the collectives do not match"]
        evidence += [f"it is in {where}" for where in [whereabouts(guilty[0], look.running)] if where]
        evidence += how_they_wait(look, guilty)
        return Finding("hang", guilty, cause, cause, evidence, fault="code", advice=[CHECK_COLLECTIVES])
    if all(map(samples, guilty)):
        found = hanging(look, guilty)
        told = f"NCCL's RAS: rank {guilty[0].number} has not launched {_missed(lag)}"
        return replace(found, evidence=[told, *found.evidence])
    cause = f"{verb(guilty, 'has', 'have')} not launched {_missed(lag)}"
    evidence = [f"NCCL's RAS tells this, and rank {guilty[0].number} is {activity(guilty[0])}"]
    evidence += how_they_wait(look, guilty)
    evidence += ["it uses a CPU, so this may also be long work"] * (activity(guilty[0]) == "computing")
    return Finding("hang", guilty, cause, cause, evidence)


def _may_work(rank: Rank, look: Look) -> bool:
    is_early = not look.pause_seconds and look.waited_seconds < _LONG_SECONDS
    rest = [each for each in look.running if each is not rank and samples(each)]
    return (is_early and activity(rank) == "computing") or bool(
        rest and samples(rank) and is_at_work(rank, rest)
    )


def find(facts: Facts) -> Findings:
    for look, ras, standing in _answers(facts):
        mute = [rank for process in standing.unresponsive if (rank := ras.rank_of(process))]
        suspects = _suspects(ras, standing) if standing.frozen_seconds else {}
        if 0 < len(mute) * 2 <= len(look.running):
            cause = f"{verb(mute, 'does', 'do')} not answer NCCL's RAS"
            evidence = [*how_they_wait(look, mute), "suspect its node, or the network to it"]
            yield Finding("hang", mute, cause, cause, evidence, basis=look, source=__name__)
        elif 0 < len(suspects) * 2 <= len(look.running) and not any(
            _may_work(each, look) for each in suspects
        ):
            yield replace(_behind(look, suspects), basis=look, source=__name__)


def remark(facts: Facts) -> Findings:
    for _, ras, standing in _answers(facts):
        if not standing.frozen_seconds:
            continue
        known = [(rank, lag) for lag in standing.lags if (rank := ras.rank_of(lag.process))]
        if standing.is_even:
            said = "no rank has launched fewer collectives than another"
        elif len(known) == 1 or (known and not known[0][1].may_wait):
            said = f"rank {known[0][0].number} has not launched {_missed(known[0][1])}"
            said += f", and {standing.lag_count - 1} more are behind" * (standing.lag_count > 1)
        else:
            said = "the ranks' counts of collectives differ, and stand still"
        yield Finding("unknown", [], "", remark=f"NCCL's RAS: {said}", source=__name__)
