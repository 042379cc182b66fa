"""Printing equal lines of several tasks once."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable

from stepwire.schemas import limits
from stepwire.schemas.hostlist import compress, natural_key
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import printable
from stepwire.srun.reading.events import Line

WAIT_SECONDS = 1.0
WINDOW_BYTES = 16 * limits.MIB
# Roughly what Python spends, beyond the text.
_GROUP_BYTES = 900
_MEMBER_BYTES = 70

_CLOCK_OR_PROCESS = re.compile(
    rb"\d{4}[-/]\d\d[-/]\d\dT?|\b[IWEF]\d{3,4} [\d:.]{8,}(?: +\d+(?= ))?|(?<!\d)\d?\d:\d\d:\d\d(?:[.,]\d+)?"
    rb"|\b1\d{9}\.\d+|(?i:\b(?:pid|process id|local[_ ]rank))[ =:(]{0,3}\d+|(?<=\[\0:)\d+(?=\])"
)
_RANK = re.compile(
    rb"(?i)((?:(?<![a-z])(?:rank|task|proc(?:ess|id)?|worker|pe|from|i am)[ _=:#(\[-]{0,3}|^ *|\[) *)"
    rb"(\d{1,9})(?!\.?\d)"
)

Author = tuple[StepKey, int | None, str, str | None]
"""A step with a task and its node, or with a node and a forwarded file."""


class EqualLines:
    """A line, and who wrote it."""

    __slots__ = ("line", "text", "authors", "earlier", "opened", "printed")

    def __init__(self, line: Line, text: tuple[str, bytes], now: float) -> None:
        self.line = line
        self.text = text
        """Its stream, and the bytes by which lines are compared."""
        self.authors: set[Author] = set()
        self.earlier: list[EqualLines] = []
        """What its authors wrote just before."""
        self.opened = now
        self.printed = False


def without_writer(line: Line) -> bytes:
    """The line without its writer's own rank, host and process id, and without the time of day."""
    data = line.data
    if line.node and (node := line.node.encode(errors="surrogateescape")) in data:
        data = re.sub(rb"(?<![\w-])%b(?![A-Za-z0-9])" % re.escape(node), b"\0", data)
    data = _CLOCK_OR_PROCESS.sub(b"\0", data)
    return _RANK.sub(
        lambda match: match[1].rstrip() + b"\0" if int(match[2]) == line.rank else match[0], data
    )


class Folder:
    """The n-th time that a task writes a line joins the n-th time of the others, so repeats stay visible.

    Each task's lines keep their order, unless two tasks wrote the same lines in different orders.
    """

    def __init__(
        self, emit: Callable[[EqualLines], None], window_bytes: int = WINDOW_BYTES, *, similar: bool = False
    ) -> None:
        """With `similar`, lines may differ in what tells of their writer, and the authors are ranks."""
        self._similar = similar
        self._emit = emit
        self._window_bytes = window_bytes
        self._size = 0
        self._waiting: deque[EqualLines] = deque()
        self._by_text: dict[tuple[str, bytes], list[EqualLines]] = {}
        self._latest: dict[Author, EqualLines] = {}
        self._authors: dict[Author, Author] = {}

    def add(self, line: Line, now: float) -> None:
        by_rank = self._similar and line.rank is not None
        author = (line.step, line.rank if by_rank else line.task, line.node, line.file)
        text = line.stream, without_writer(line) if self._similar else line.data
        author = self._authors.setdefault(author, author)  # one tuple for all of its lines
        groups = self._by_text.setdefault(text, [])
        index = bisect_left(groups, True, key=lambda group: author not in group.authors) if groups else 0
        if index == len(groups):
            groups.append(EqualLines(line, text, now))
            self._waiting.append(groups[index])
            self._size += _GROUP_BYTES + len(line.data)
        group = groups[index]
        group.authors.add(author)
        self._size += _MEMBER_BYTES
        if before := self._latest.get(author):
            group.earlier.append(before)
        self._latest[author] = group
        while self._size > self._window_bytes:
            self._print(self._waiting.popleft())

    def flush(self, now: float = float("inf")) -> None:
        """Prints the lines that have waited long enough for others; by default, all."""
        while self._waiting and self._waiting[0].opened <= now - WAIT_SECONDS:
            self._print(self._waiting.popleft())

    def _print(self, first: EqualLines) -> None:
        self._size -= _GROUP_BYTES + len(first.line.data)
        stack = [] if first.printed else [first]
        first.printed = True
        while stack:
            if stack[-1].earlier:
                if not (before := stack[-1].earlier.pop()).printed:
                    before.printed = True
                    stack.append(before)
                continue
            group = stack.pop()
            self._emit(group)
            text = group.text
            self._by_text[text].remove(group)
            if not self._by_text[text]:
                del self._by_text[text]
            for author in group.authors:
                if self._latest.get(author) is group:
                    del self._latest[author]
            self._size -= _MEMBER_BYTES * len(group.authors)
            group.authors.clear()


def authors_text(authors: Iterable[Author], step_name: Callable[[StepKey], str] | None) -> str:
    """`0-6,8-63`; with the names of steps `12.0-15:0`; for forwarded files `n[1-4]:raylet.err`."""
    tasks: dict[StepKey, list[int]] = {}
    files: dict[str, set[str]] = {}
    for step, task, node, file in authors:
        if task is None:
            files.setdefault(file or "", set()).add(node)
        else:
            tasks.setdefault(step, []).append(task)
    parts = [
        printable(f"{compress(sorted(nodes, key=natural_key))}:{file}")
        for file, nodes in sorted(files.items())
    ]
    if step_name is None:
        return " ".join([*map(format_ranks, tasks.values()), *parts])
    alike: dict[tuple[str, bool, str], list[int]] = {}
    for step in sorted(tasks):
        job = step_name(step).partition(".")[0]
        alike.setdefault((job, step.step == BATCH, format_ranks(tasks[step])), []).append(step.step)
    named = [
        f"{job}.{'batch' if batch else format_ranks(steps)}:{ranks}"
        for (job, batch, ranks), steps in alike.items()
    ]
    return " ".join(named + parts)
