"""NCCL's counters tell which ranks never entered a collective, entered another, or that all did."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from stepwire.srun.diagnosis.causes.finding import Finding, Findings, others, verb
from stepwire.srun.diagnosis.causes.whose import CHECK_COLLECTIVES, NCCL_LOG
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.nccl import DEFAULT_GROUP, Wait
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.whereabouts import (
    whereabouts,
)
from stepwire.srun.error_lines import Meaning

UNEVEN = re.compile(r"ALLTOALL|SEND|RECV|COALESCED|^GATHER|^SCATTER")
"""Sizes may differ between the ranks."""


def _hang(facts: Facts, guilty: Sequence[Rank], words: str, cause: str, evidence: list[str]) -> Finding:
    """The watchdog aborts every rank afterwards."""
    time_ns = min((each.time_ns for each in facts.nccl.waits), default=0)
    later = [each for each in facts.faults + facts.kills if not each.error and each.time_ns > time_ns]
    basis = facts.complaints.first if facts.complaints else None
    return Finding("hang", guilty, words, cause, evidence, time_ns, basis=basis, explains=later)


def _in_default_group(facts: Facts) -> list[Wait]:
    """The earliest collective that timed out there. An old PyTorch names no group."""
    waits = facts.nccl.waits
    alone = all(each.group is None and each.rank.number in (None, each.member) for each in waits)
    waits = [each for each in waits if each.group == DEFAULT_GROUP or alone]
    lowest = min((each.number for each in waits), default=0)
    return [each for each in waits if each.number == lowest]


def _named(wait: Wait) -> str:
    return " ".join(filter(None, [wait.operation or "collective", str(wait.number or "")]))


def absent(facts: Facts) -> Findings:
    nccl, first = facts.nccl, _in_default_group(facts)
    waiting = {each.rank for each in nccl.waits} | {
        rank for rank, each in nccl.counters.items() if each.timed_out
    }
    told = {rank: each for rank, each in nccl.counters.items() if rank not in waiting}
    if nccl.named:
        known = {rank.number: rank for rank in facts.ranks}
        guilty = [
            known.get(each) or Rank(number=each, task=-1, node="", state="ended")
            for each in sorted(nccl.named)
        ]
        evidence = ["PyTorch names the ranks that did not join"]
    elif first:
        guilty = [rank for rank, each in told.items() if each.enqueued < first[0].number]
        evidence = [f"rank {rank.number} last enqueued {told[rank].enqueued}" for rank in guilty[:2]]
    else:  # in another group, of which these counters say nothing
        guilty = [
            rank
            for rank, each in told.items()
            if each.enqueued == each.completed and len(told) < len(waiting)
        ]
        evidence = [f"{others(waiting)} timed out, in other groups than the default one"]
    if guilty:
        where = whereabouts(guilty[0], facts.ranks)
        missed = (
            f"never entered {_named(first[0]) if first else 'the collective'}, in which the others timed out"
        )
        words = f"{verb(guilty, 'hangs', 'hang')} in {where}" if where else missed
        found = _hang(facts, guilty, words, where or missed, [f"it {missed}"] * bool(where) + evidence)
        yield replace(found, advice=["export TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1"])


def _call(wait: Wait) -> str:
    return wait.operation + f" ({wait.sizes})" * bool(wait.sizes and not UNEVEN.search(wait.operation))


def mismatch(facts: Facts) -> Findings:
    """Only the same number in the same group is the same collective."""
    same: dict[Hashable, list[Wait]] = defaultdict(list)
    for wait in facts.nccl.waits:
        is_placed = (
            wait.group
            or wait.member is None
            or wait.rank.is_script
            or wait.rank.number in (None, wait.member)
        )
        if is_placed and wait.operation and not re.search("SEND|RECV", wait.operation):
            same[wait.group, wait.number].append(wait)
    for waits in same.values():
        calls, members = (
            Counter(map(_call, waits)),
            [each.member for each in waits if each.member is not None],
        )
        if len(calls) > 1 and len(set(members)) == len(members):
            (usual, count), (_, fewer) = calls.most_common(2)
            odd = [each for each in waits if _call(each) != usual and count > len(waits) - count >= fewer]
            guilty = [each.rank for each in odd if each.rank.number is not None]
            listed = ", ".join(f"{count} in {call}" for call, count in calls.most_common(3))
            cause = (
                f"timed out in {_call(odd[0])}, unlike the others"
                if guilty
                else f"ranks timed out in mismatched collectives: {listed}"
            )
            found = _hang(
                facts, guilty, cause, cause, [f"the collectives do not match: {listed}"] * bool(guilty)
            )
            yield replace(found, fault="code", advice=[CHECK_COLLECTIVES])
            return
    # Whoever notices that the ranks disagree need not be the one that is wrong.
    for error in [each for each in facts.errors.values() if each.meaning == Meaning.DISAGREED][:1]:
        words = f"the ranks called collectives that do not match: {error.text}"
        yield Finding("error", [], words, error.text, basis=error, fault="code", advice=[CHECK_COLLECTIVES])


def all_entered(facts: Facts) -> Findings:
    nccl, first = facts.nccl, _in_default_group(facts)
    if not first or any(each.group not in (None, DEFAULT_GROUP) for each in nccl.waits):
        return
    entered = {each.member if each.rank.number is None else each.rank.number for each in nccl.waits}
    entered |= {rank.number for rank, each in nccl.counters.items() if each.enqueued >= first[0].number}
    highest = max(number or 0 for number in entered | {rank.number for rank in facts.ranks})
    if len(entered - {None}) > max(1, highest):
        who = "all ranks" if facts.case.has_all_ranks else f"ranks 0-{highest}"
        cause = f"{_named(first[0])} timed out, though {who} had entered it"
        evidence = ["no rank is behind: suspect a GPU, or the network between them"]
        evidence += [f"the log does not show whether there are ranks above {highest}"] * (
            not facts.case.has_all_ranks
        )
        yield replace(_hang(facts, [], cause, cause, evidence), advice=[NCCL_LOG])
