"""Which of the Flight Recorder's dumps are a step's own, and what they say of each process group."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from stepwire.srun.diagnosis.case import Case
from stepwire.srun.diagnosis.dumps import Call, Dump, Dumps
from stepwire.srun.diagnosis.read.look import stall_seconds
from stepwire.srun.diagnosis.read.nccl import Wait
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.timeline import SECOND_NS, Timeline
from stepwire.srun.error_lines import Meaning

_CLOCKS_NS = 2 * SECOND_NS
"""By which nodes may differ."""
_DUMPING_NS = 120 * SECOND_NS
"""Between a timeout and its dump."""


class Meeting(Struct, eq=False):
    """The first collective of a group that some rank has not got through."""

    group: str
    """Empty for the default one."""
    calls: dict[int, Call]
    """By rank, of those that wait in it."""
    behind: dict[int, Call | None]
    """The last call of each rank that did not."""
    undumped: list[int]
    """Members without a dump."""

    @property
    def call(self) -> Call:
        return next(iter(self.calls.values()))


class Flight:
    def __init__(self, case: Case, ranks: Sequence[Rank], waits: Sequence[Wait], timeline: Timeline) -> None:
        self._case, self._waits, self._timeline = case, waits, timeline
        self._numbers = {rank.number for rank in ranks if rank.number is not None and not rank.is_script}
        self._knows_all = case.has_all_ranks and len(self._numbers) == len(ranks) > 1
        errors = [(rank, each) for rank in ranks for each in rank.errors if each.meaning == Meaning.TIMED_OUT]
        self._timeouts_ns = [each.time_ns for _, each in errors]
        self.timed_out = {rank.number for rank, _ in errors if rank.number is not None and not rank.is_script}
        self.prefix = ""
        self.dumps: dict[int, Dump] = {}
        self._unread: set[int] = set()
        for found in case.dumps:
            if own := self._own(found):
                self.prefix, self.dumps = found.prefix, own
                self._unread = {each.rank for each in found.dumps} - own.keys()
                break
        self.waiting = self.timed_out | {rank for rank, dump in self.dumps.items() if dump.transfers}
        """In any group. Such a rank is a victim."""
        self.meetings = sorted(self._meetings(), key=lambda each: (len(each.behind), each.call.created_ns))
        """The fewer are behind, the nearer it is to the cause."""

    def _own(self, found: Dumps) -> dict[int, Dump]:
        """No job id is in a dump or its name, so its times and numbers must fit."""
        case = self._case
        own = {
            dump.rank: dump
            for dump in found.dumps
            if dump.first_ns and case.began_ns - _CLOCKS_NS <= dump.first_ns
            if dump.last_ns <= case.now_ns + _CLOCKS_NS
        }
        if self._timeline.timed:
            own = {
                rank: each
                for rank, each in own.items()
                if not self._timeline.steps_after(each.written_ns + _CLOCKS_NS)
            }
        if found.is_shared:
            own = {rank: each for rank, each in own.items() if self._is_near_a_timeout(each)}
        has_strangers = self._knows_all and not self._numbers.issuperset(own)
        programs = {
            call.stack[-1].rpartition(":")[0]
            for each in own.values()
            for call in _last_calls(each)[:1]
            if call.stack
        }
        is_mixed = found.is_shared and len(programs) > 1
        return {} if has_strangers or is_mixed or not self._agree_with_the_log(own) else own

    def _is_near_a_timeout(self, dump: Dump) -> bool:
        if not (self._timeouts_ns and self._timeline.timed):
            return bool(self._timeouts_ns)  # a log file does not tell when
        return min(self._timeouts_ns) - _DUMPING_NS <= dump.written_ns <= max(self._timeouts_ns) + _DUMPING_NS

    def _agree_with_the_log(self, dumps: dict[int, Dump]) -> bool:
        """The watchdog names the collective in which a rank timed out."""
        numbers = defaultdict(set)
        for wait in self._waits:
            if (
                wait.number
                and wait.rank.number in dumps
                and not wait.rank.is_script
                and wait.operation not in ("SEND", "RECV", "COALESCED")
            ):
                numbers[wait.rank.number].add(wait.number)
        return all(
            any(
                group.calls[0].number <= number <= group.calls[-1].number
                for group in dumps[rank].groups
                for number in own
            )
            for rank, own in numbers.items()
        )

    def _awaited(self, dump: Dump, calls: Sequence[Call]) -> Call | None:
        """A job at work has open collectives too, but young ones. Gloo closes one that times out."""
        patience_ns = stall_seconds(0) * SECOND_NS
        for call in calls:
            if call.is_open and (self._timeouts_ns or dump.written_ns - call.created_ns >= patience_ns):
                return call
        has_open = any(call.is_open for call in _last_calls(dump)) or dump.transfers
        is_last = calls[-1].created_ns == dump.last_ns
        return calls[-1] if dump.rank in self.timed_out and is_last and not has_open else None

    def _meetings(self) -> list[Meeting]:
        calls: dict[str, dict[int, list[Call]]] = defaultdict(dict)
        members: dict[str, set[int]] = defaultdict(set)
        for rank, dump in self.dumps.items():
            for group in dump.groups:
                name = "" if group.is_default else group.name
                calls[name][rank] = group.calls
                members[name] |= {rank, *group.members}
        members[""] |= self._numbers | self.dumps.keys()
        meetings = []
        for name, by_rank in calls.items():
            awaited = {
                rank: call for rank, own in by_rank.items() if (call := self._awaited(self.dumps[rank], own))
            }
            if not awaited:
                continue
            self.waiting |= awaited.keys()
            number = min(call.number for call in awaited.values())
            entered = {rank: call for rank, call in awaited.items() if call.number == number}
            since_ns = min(call.created_ns for call in entered.values())
            behind = {
                rank: by_rank[rank][-1] if rank in by_rank else None
                for rank in sorted(members[name] & self.dumps.keys())
                if rank not in by_rank or by_rank[rank][-1].number < number
                if self.dumps[rank].written_ns >= since_ns - _CLOCKS_NS  # or it may have entered it since
            }
            undumped = [] if self._unread else sorted(members[name] - self.dumps.keys())
            meetings.append(Meeting(name, entered, behind, undumped))
        return meetings


def _last_calls(dump: Dump) -> list[Call]:
    return [group.calls[-1] for group in dump.groups]
