"""Ranks wait for a file lock. Its holder is to blame, unless that waits for another."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import clip, printable
from stepwire.srun.diagnosis.causes.finding import Finding, Findings, verb
from stepwire.srun.diagnosis.causes.stuck import how_they_wait
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.locks import LockWait, lock_waits
from stepwire.srun.diagnosis.read.look import Look
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.whereabouts import activity, moves, spins, waits, whereabouts

_TOLD_LOCKS = 3


def _names(ranks: Iterable[Rank]) -> str:
    distinct = list(dict.fromkeys(ranks))
    if distinct[0].is_script:
        return "the batch script"
    numbers = [rank.number for rank in distinct if rank.number is not None]
    if not numbers:
        return f"the launcher of task {distinct[0].task}"
    return f"{verb(numbers, 'rank', 'ranks')} {clip(format_ranks(numbers), 32)}"


def _waiters(found: Sequence[LockWait], like: LockWait) -> list[Rank]:
    return [
        *dict.fromkeys(
            each.waiter for each in found if (each.path, each.holders) == (like.path, like.holders)
        )
    ]


def _holders(wait: LockWait) -> list[Rank]:
    return [*dict.fromkeys(rank for rank, _ in wait.holders)]


def _the_lock(wait: LockWait) -> str:
    """The path is not cut short, or a secret in it would no longer be recognised."""
    return f"the lock on {printable(wait.path)}"


def _held_by(wait: LockWait) -> str:
    if holders := _holders(wait):
        return (
            ("it holds itself" if wait.is_own_process else f"its process {wait.holders[0][1].pid} holds")
            if holders == [wait.waiter]
            else f"{_names(holders)} {verb(holders, 'holds', 'hold')}"
        )
    if not (lock := wait.stranger):
        return "none of the ranks holds"
    who = f"process {lock.pid} ({printable(lock.program)})" if lock.program else "a process"
    where = f" on {printable(wait.waiter.node)}" * bool(wait.waiter.node)
    return f"{who}{f' of job {lock.job}' * bool(lock.job)} holds{where}, outside this step"


def _told(found: Sequence[LockWait], wait: LockWait) -> str:
    waiters = _waiters(found, wait)
    return f"{_names(waiters)} {verb(waiters, 'waits', 'wait')} for {_the_lock(wait)}, which {_held_by(wait)}"


def _all_told(found: Sequence[LockWait]) -> list[str]:
    return [_told(found, each) for each in [*{each.path: each for each in found}.values()][:_TOLD_LOCKS]]


def _works(holder: Rank, look: Look) -> bool:
    """As when it builds the cache for which the others rightly wait."""
    if waits(holder) or spins(holder):
        return False
    return moves(holder) or (activity(holder) == "computing" and not look.pause_seconds)


def _takes_turns(wait: LockWait) -> bool:
    """The processes of one rank may queue behind one of them that is at work."""
    return _holders(wait) == [wait.waiter] and not wait.is_own_process


def _places(look: Look, ranks: Iterable[Rank]) -> list[str]:
    return [f"{_names([rank])} is in {where}" for rank in ranks if (where := whereabouts(rank, look.running))]


def _of_holder(look: Look, found: Sequence[LockWait], wait: LockWait, guilty: list[Rank]) -> Finding:
    waiters, first = _waiters(found, wait), guilty[0]
    cause = f"{_the_lock(wait)}, for which {_names(waiters)} {verb(waiters, 'waits', 'wait')}"
    lock = next(lock for rank, lock in wait.holders if rank is first)
    evidence = [f"the lock is held by {_names([first])}, in process {lock.pid} ({printable(lock.program)})"]
    evidence += _places(look, [first, waiters[0]])
    evidence += ["it uses a CPU, so this may also be long work"] * (
        activity(first) == "computing" and not waits(first)
    )
    words = f"{verb(guilty, 'holds', 'hold')} {cause}"
    return Finding("hang", guilty, words, cause, evidence, fault="code" if waits(first) else "unknown")


def _of_outsider(look: Look, found: Sequence[LockWait], wait: LockWait) -> Finding:
    waiters, cause = _waiters(found, wait), f"{_the_lock(wait)}, which {_held_by(wait)}"
    evidence = _places(look, waiters[:1])
    evidence += ["look for another job or host that uses the file"] * (wait.stranger is None)
    if len(waiters) == len(look.running) > 1:
        return Finding("hang", [], f"all ranks wait for {cause}", cause, evidence)
    return Finding("hang", waiters, f"{verb(waiters, 'waits', 'wait')} for {cause}", cause, evidence)


def _of_circle(look: Look, found: Sequence[LockWait]) -> Finding:
    """Those that only queue behind it are left out."""
    circle = list(found)
    while (held := {rank for each in circle for rank in _holders(each)}) and len(
        inner := [each for each in circle if each.waiter in held]
    ) < len(circle):
        circle = inner
    guilty = [*dict.fromkeys(each.waiter for each in circle)]
    if len(guilty) == 1:
        words, evidence = f"waits for {_the_lock(circle[0])}, which it holds itself", _places(look, guilty)
    else:
        words, evidence = "wait for each other's file locks", _all_told(circle)
    return Finding("hang", guilty, words, words, evidence, fault="code")


def find(facts: Facts) -> Findings:
    if not ((look := facts.look) and look.stalled and (found := lock_waits(facts.seen.ranks))):
        return
    if found[0].waiter.is_script and not facts.case.holds_steps:
        return  # it is silent while its steps work, and may run them in turns
    blocked = {each.waiter for each in found}
    roots = [each for each in found if not each.holders or not blocked.issuperset(_holders(each))]
    wait = min(roots or found, key=lambda each: (not each.holders, each.is_guess))
    if not roots:
        if any(_takes_turns(each) for each in found):
            return
        finding = _of_circle(look, found)
    elif guilty := [rank for rank in _holders(wait) if rank not in blocked]:
        if any(_works(rank, look) for rank in guilty):
            return
        finding = _of_holder(look, found, wait, guilty)
    else:
        finding = _of_outsider(look, found, wait)
    more = _all_told([each for each in found if roots and each.path != wait.path])
    more += [
        "it tries again and again, and the file is inferred from the locks that are held"
    ] * wait.is_guess
    finding.evidence = [*finding.evidence, *more, *how_they_wait(look, [*finding.guilty, *blocked])]
    yield replace(finding, basis=look, source=__name__)


def remark(facts: Facts) -> Findings:
    """For a verdict that rests on something else, such as a holder that is stopped or at work."""
    if (look := facts.look) and look.stalled:
        for line in _all_told(lock_waits(facts.seen.ranks)):
            yield Finding("unknown", [], "", remark=line, source=__name__)
