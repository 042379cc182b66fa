"""The dumps of PyTorch's Flight Recorder tell which rank is behind, in which collective and at which line."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.schemas.text import counted, printable
from stepwire.srun.diagnosis.causes.collectives import UNEVEN
from stepwire.srun.diagnosis.causes.finding import Finding, Findings, verb
from stepwire.srun.diagnosis.causes.whose import CHECK_COLLECTIVES
from stepwire.srun.diagnosis.dumps import Call
from stepwire.srun.diagnosis.read import stacks
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.flight import Meeting
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.whereabouts import whereabouts


def _meetings(facts: Facts) -> list[Meeting]:
    is_troubled = not facts.completed and (facts.now is None or facts.now.stalled)
    return facts.flight.meetings if facts.case.dumps and is_troubled else []


def _line(call: Call) -> str:
    return "".join(f" at {stacks.short_frame(frame)}" for frame in stacks.own_frames(call.stack)[:1])


def _of(group: str) -> str:
    return f" of group {printable(group)}" * bool(group)


def _named(call: Call, group: str = "") -> str:
    return f"{printable(call.operation)} {call.number}{_of(group)}{_line(call)}"


def _kind(call: Call) -> str:
    has_sizes = call.sizes and not UNEVEN.search(call.operation.replace("_", "").upper())
    return printable(call.operation + f" (size {call.sizes})" * bool(has_sizes))


def _hang(facts: Facts, numbers: Sequence[int], cause: str, evidence: list[str]) -> Finding:
    """The watchdog aborts every rank afterwards."""
    known = {rank.number: rank for rank in facts.ranks if not rank.is_script}
    guilty = [known.get(each) or Rank(number=each, task=-1, node="", state="ended") for each in numbers]
    time_ns = facts.complaints.first.time_ns if facts.complaints else facts.case.now_ns
    later = [each for each in facts.faults + facts.kills if not each.error and each.time_ns > time_ns]
    evidence = [*evidence, f"from the Flight Recorder's dumps, {printable(facts.flight.prefix)}*"]
    basis = facts.complaints.first if facts.complaints else facts.look
    return Finding(
        "hang", guilty, cause, cause, evidence, time_ns, basis=basis, explains=later, source=__name__
    )


def _absent(facts: Facts, meeting: Meeting, numbers: Sequence[int], evidence: list[str]) -> Finding:
    missed = f"never entered {_named(meeting.call, meeting.group)}"
    waited = f"{counted(len(meeting.calls), 'other rank')} waited in it"
    return _placed(facts, _hang(facts, numbers, missed, [waited, *evidence]))


def _placed(facts: Facts, found: Finding) -> Finding:
    """Where the rank is says more, if a look has seen that."""
    seen = [rank for rank in facts.seen.ranks if rank.number == found.guilty[0].number]
    if where := seen and whereabouts(seen[0], facts.seen.ranks):
        words = f"{verb(found.guilty, 'hangs', 'hang')} in {where}"
        return replace(found, words=words, cause=where, evidence=[f"it {found.cause}", *found.evidence])
    return found


def _mismatch(facts: Facts, meeting: Meeting) -> Findings:
    kinds = Counter(map(_kind, meeting.calls.values())).most_common()
    if len(kinds) > 1:
        examples = {_kind(call): call for call in meeting.calls.values()}
        listed = [f"{counted(count, 'rank')} in {kind}{_line(examples[kind])}" for kind, count in kinds[:3]]
        (usual, count), which = kinds[0], f"collective {meeting.call.number}{_of(meeting.group)}"
        odd = [rank for rank, call in sorted(meeting.calls.items()) if _kind(call) != usual]
        odd = odd if len(odd) < count else []
        cause = f"the ranks called {which} in ways that do not match"
        if odd:
            call = meeting.calls[odd[0]]
            cause = f"called {_kind(call)}{_line(call)} as {which}, unlike the others"
        found = _hang(facts, odd, cause, [f"the collectives do not match: {', '.join(listed)}"])
        yield replace(found, fault="code", advice=[CHECK_COLLECTIVES])


def _behind(facts: Facts, meeting: Meeting) -> Findings:
    if numbers := [rank for rank in meeting.behind if rank not in facts.flight.waiting]:
        last = meeting.behind[numbers[0]]
        evidence = [f"the last that rank {numbers[0]} entered was {_named(last)}"] if last else []
        yield _absent(facts, meeting, numbers, evidence)


def find(facts: Facts) -> Findings:
    for cause in (_mismatch, _behind):
        for meeting in _meetings(facts):
            for finding in cause(facts, meeting):
                yield finding
                return


def undumped(facts: Facts) -> Findings:
    """A rank that is frozen writes none. But each node has a /tmp of its own, and a launcher may be quick."""
    nodes = {rank.node for rank in facts.ranks}
    for meeting in _meetings(facts):
        numbers = [rank for rank in meeting.undumped if rank not in facts.flight.waiting]
        is_visible = (
            len(nodes) == 1
            or len({rank.node for rank in facts.ranks if rank.number in facts.flight.dumps}) > 1
        )
        if numbers and is_visible and (len(numbers) == 1 or len(numbers) * 4 <= len(facts.flight.dumps)):
            cause = f"wrote no dump, while the others waited in {_named(meeting.call, meeting.group)}"
            yield _placed(facts, _hang(facts, numbers, cause, []))
            return


def remark(facts: Facts) -> Findings:
    for meeting in _meetings(facts)[:1]:
        said = f"{counted(len(meeting.calls), 'rank')} waited in {_named(meeting.call, meeting.group)}"
        said += "".join(f", which rank {rank} never entered" for rank in list(meeting.behind)[:1])
        yield Finding("unknown", [], "", remark=f"the Flight Recorder: {said}", source=__name__)
