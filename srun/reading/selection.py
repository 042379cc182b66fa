"""Which part of a job's output a reader wants, from what users write."""

import re
import time
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from stepwire.schemas import hostlist
from stepwire.schemas.errors import NotFound, UsageError
from stepwire.schemas.ids import stream_kind, task_of
from stepwire.schemas.parsing import quoted
from stepwire.schemas.ranks import format_ranks, parse_ranks
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable

STREAMS = ("stdout", "stderr", "file")
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SPAN = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|[smhdw])"
_MOST_LINES = 2**40

Tasks = int | str | Iterable[int | str]
Names = str | Iterable[str]
Moment = str | datetime | timedelta


class Selection(Struct, frozen=True, kw_only=True):
    """None leaves nothing out."""

    tasks: frozenset[int] | None = None
    ranks: frozenset[int] | None = None
    nodes: frozenset[str] | None = None
    streams: frozenset[str] | None = None
    tail: int | None = None
    since_ns: int = 0
    pattern: re.Pattern[str] | None = None
    needs_offsets: bool = True
    """Otherwise a log file is only read where the pattern may match."""

    def covers(self, state: StepState, stream: int) -> bool:
        return (self.streams is None or stream_kind(stream) in self.streams) and (
            state.is_mixed(stream)
            or (self.tasks is None or task_of(stream) in self.tasks)
            and (self.nodes is None or state.node_of(stream) in self.nodes)
        )

    def covers_rank(self, rank: int | None) -> bool:
        return self.ranks is None or rank in self.ranks

    def covers_task(self, state: StepState, task: int) -> bool:
        if self.ranks is not None:
            own = {rank for rank, worker in state.workers.items() if worker.task == task}
            if self.ranks.isdisjoint(own or {task}):
                return False
        return (self.tasks is None or task in self.tasks) and (
            self.nodes is None or state.node_of_task(task) in self.nodes
        )

    def check(self, subject: str, states: Sequence[StepState]) -> None:
        """Raises NotFound for a task or node that none of these steps has."""
        count = max(state.info.task_count for state in states)
        if missing := [task for task in self.tasks or () if task >= count]:
            known = format_ranks(range(count))
            raise NotFound(f"{subject} has no task {format_ranks(missing)}: choose among {known}")
        count = max(count, 1 + max((rank for state in states for rank in state.workers), default=0))
        # While a step runs, more workers may come.
        if all(state.outcome for state in states) and (
            missing := [r for r in self.ranks or () if r >= count]
        ):
            known = format_ranks(range(count))
            raise NotFound(f"{subject} has no rank {format_ranks(missing)}: choose among {known}")
        nodes = {source.node for state in states for source in state.sources}
        # A source without a name has not joined yet, and could be on any node.
        if self.nodes and "" not in nodes and (unknown := self.nodes - nodes):
            raise NotFound(f"{subject} has no node {_listed(unknown)}: choose among {_listed(nodes)}")


def _listed(nodes: Iterable[str]) -> str:
    return printable(hostlist.compress(sorted(nodes, key=hostlist.natural_key)))


def select(
    *,
    task: Tasks | None = None,
    rank: Tasks | None = None,
    node: Names | None = None,
    stream: Names | None = None,
    tail: int | None = None,
    since: Moment | None = None,
    grep: str | re.Pattern[str] | None = None,
) -> Selection:
    if tail is not None and (type(tail) is not int or tail < 0):
        raise UsageError(f"tail cannot be {tail!r}: give a number of lines, 0 or more")
    return Selection(
        tasks=None if task is None else frozenset(parse_ranks(_joined("task", task, int))),
        ranks=None if rank is None else frozenset(parse_ranks(_joined("rank", rank, int))),
        nodes=None if node is None else frozenset(hostlist.expand(_joined("node", node, str))),
        streams=None if stream is None else _streams(_joined("stream", stream, str)),
        tail=None if tail is None else min(tail, _MOST_LINES),
        since_ns=0 if since is None else min(max(0, parse_since(since, time.time_ns())), 2**62),
        pattern=None if grep is None else _pattern(grep),
    )


def _joined(name: str, value: object, kind: type) -> str:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    items = list(value) if several and isinstance(value, Iterable) else [value]
    for item in items:
        if not isinstance(item, str | kind):
            raise UsageError(f"{name} cannot be of type {type(item).__name__}: pass {kind.__name__}")
    if text := ",".join(map(str, items)):
        return text
    raise UsageError(f"the {name} to show is empty: name one, or leave the option out")


def _streams(text: str) -> frozenset[str]:
    for name in text.split(","):
        if name not in STREAMS:
            raise UsageError(f"there is no stream {quoted(name)}: choose among {', '.join(STREAMS)}")
    return frozenset(text.split(","))


def _pattern(grep: object) -> re.Pattern[str]:
    if isinstance(grep, re.Pattern) and isinstance(grep.pattern, str):
        return grep
    if not isinstance(grep, str):
        raise UsageError("grep must be a regular expression on text: pass a str")
    try:
        return re.compile(grep)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{quoted(grep)} is not a regular expression ({error}): put \\ before special characters"
        ) from None


def parse_since(since: object, now_ns: int) -> int:
    """A duration counts back from now. Times without a zone are local."""
    if isinstance(since, timedelta):
        return now_ns - int(since.total_seconds() * 1e9)
    if isinstance(since, datetime):
        return round(since.timestamp() * 1e6) * 1000
    if not isinstance(since, str):
        raise UsageError(f"since cannot be of type {type(since).__name__}: pass a timedelta or a datetime")
    if re.fullmatch(f"(?:{_SPAN})+", since):
        spans = re.findall(_SPAN, since)
        return now_ns - int(sum(float(count) * _UNIT_SECONDS[unit] for count, unit in spans) * 1e9)
    from stepwire.srun.options.moments import parse_moment

    try:
        if re.match(r"[0-9]{4}-", since):
            return parse_since(datetime.fromisoformat(re.sub("Z$", "+00:00", since)), now_ns)
        if not since.isdigit():  # a forgotten unit, which would be read as a month and a day
            return parse_moment(since, now_ns)
    except (ValueError, OverflowError):
        pass
    raise UsageError(
        f"{quoted(since)} is neither a duration nor a time: write 30s, 1h30m, 14:05 or 2030-01-31T14:05:00"
    )
