"""The logs of a page, each with whose it is and when it grew, in bounded memory. No I/O."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal

from msgspec import Struct

from stepwire.fabric.render.states import StateCutter, last_state, last_states
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.srun.diagnosis.render.result import Culprit, Diagnosis
from stepwire.srun.report.excerpt import Excerpt, room_for
from stepwire.srun.report.quotes import Quotes, quotes_against

SLOTS = 120
"""Of the timeline."""
PAGE_BYTES = 9_800_000
_HELD_BYTES = 3 * PAGE_BYTES
_FAVOURED = 16
_LINKS = 256
_NAMELESS = ("unlabelled", "rest", "launcher")

Role = Literal["task", "worker", "launcher", "script", "mixed", "forwarded", "unlabelled", "rest"]
"""In a log file, `unlabelled` lines name no task, and the `rest` of a task's lines name none of its ranks."""
Owner = tuple[StepKey, int, int | None]
"""A step, a task's stdout or a forwarded file, and a worker."""


def span_of(first: int, stop: int) -> int:
    return (1 << stop) - (1 << first)


def runs_in(slots: int) -> Iterator[tuple[int, int]]:
    return (run.span() for run in re.finditer("1+", f"{slots:b}"[::-1]))


class Log(Struct, eq=False, kw_only=True):
    key: StepKey
    task: int | None
    worker: int | None
    text: Excerpt
    """Bars keep their last state only."""
    role: Role = "task"
    node: str = ""
    file: str = ""
    """The name of the forwarded file, or of the log file that it is from."""
    exit: Exit | None = None
    fate: str = ""
    """Where no exit is known: running, ended, or no exit."""
    size: int = 0
    is_withheld: bool = False
    slots: int = 0
    """A bit for each slot of the timeline in which it wrote."""
    span: tuple[float, float] = (0, 0)
    """The slots in which it ran."""
    cutters: dict[int, tuple[StateCutter, bytes]] = {}
    """For each stream, with the state that its bar was last drawn in."""

    @property
    def ending(self) -> tuple[str, str]:
        """A few words, and their tone."""
        if exit := self.exit:
            return str(exit) if exit.signal else f"exit {exit.code}", "bad" if exit.failed else "good"
        return self.fate, ""


class Link(Struct, frozen=True):
    """From the verdict to a log."""

    log: Log
    offset: int | None
    """Of the line to show. None stands for the log's end."""


class Logs:
    def __init__(self, diagnosis: Diagnosis | None) -> None:
        self.by_owner: dict[Owner, Log] = {}
        self._quotes = diagnosis and Quotes(diagnosis)
        self._culprits = diagnosis.culprits if diagnosis else ()
        self._has_failed = bool(diagnosis and diagnosis.verdict.kind in ("error", "killed"))
        self._room = 2 * PAGE_BYTES
        self._added_bytes = 0

    def __iter__(self) -> Iterator[Log]:
        return iter(self.by_owner.values())

    def of(self, key: StepKey, stream: int, task: int | None, worker: int | None) -> Log:
        if (owner := (key, stream, worker)) not in self.by_owner:
            text = Excerpt(self._quotes.of_task(key, task) if self._quotes else ())
            text.is_favoured = any(
                task is not None and (each.step, each.task) == (key, task) and worker in (None, each.rank)
                for each in self._culprits[:_FAVOURED]
            )
            self.by_owner[owner] = Log(key=key, task=task, worker=worker, text=text)
        return self.by_owner[owner]

    def add(self, log: Log, stream: int, data: bytes, slot: int) -> None:
        log.size += len(data)
        cutter, drawn = log.cutters.get(stream) or (StateCutter(), b"")
        whole, newline, rest = (drawn + cutter.feed(data)).rpartition(b"\n")
        if newline:
            log.text.add(last_states(whole + newline), slot)
        log.cutters[stream] = cutter, last_state(rest) + b"\r" if rest else b""
        self._added_bytes += len(data)
        if self._added_bytes > _HELD_BYTES:
            self._added_bytes = 0
            self._thin([*self], PAGE_BYTES)

    def close(self) -> None:
        for log in self:
            for cutter, drawn in log.cutters.values():
                if rest := last_state(drawn + cutter.finish()):
                    log.text.add(rest + b"\n", max(0, log.slots.bit_length() - 1))
            log.cutters = {}
            log.text.search()

    def masked(self, shown: list[Log], total_bytes: int, mask: Callable[[bytes], bytes]) -> int:
        """Only what may go on the page is masked. Returns the room that each log can have at most."""
        self._thin(shown, total_bytes)
        for log in shown:
            log.text.mask(mask)
        return self._room

    def _thin(self, logs: list[Log], total_bytes: int) -> None:
        self._room = room_for([log.text for log in logs], total_bytes, self._room)
        for log in logs:
            log.text.thin(self._room)

    def _owners(self) -> Iterator[tuple[Culprit, Log | None]]:
        by_task = {(log.key, log.task, log.worker): log for log in self}
        mixed = {log.key: log for log in self if log.role == "mixed"}
        for each in self._culprits:
            log = by_task.get((each.step, each.task, each.rank)) or by_task.get((each.step, each.task, None))
            yield each, None if each.task is None else log or mixed.get(each.step)

    def blamed(self) -> set[Log]:
        return {log for _, log in self._owners() if log}

    def links(self) -> list[Link]:
        """In the verdict's order. A rank's error may be among lines that name no rank."""
        links: dict[Log, Link] = {}
        by_job: dict[int, list[Log]] = defaultdict(list)
        for each in self:
            by_job[each.key.job] += [each] if each.text.quoted else []
        for culprit, log in islice(self._owners(), _LINKS):
            others = [
                e for e in by_job[culprit.step.job] if not log or (e.role in _NAMELESS and e.file == log.file)
            ]
            places = [log] if log and log.text.errors else [log, *others] if log else others
            quoted = (
                # An error's last time is the fatal one, and the first NaN tells most.
                Link(each, each.text.quoted[quote][bool(log) or quote.decode() in culprit.cause])
                for quote in quotes_against(culprit)[: 2 if log else None]
                for each in places
                if quote in each.text.quoted
            )
            last_error = max(log.text.errors, default=None) if log and self._has_failed else None
            if link := next(quoted, log and Link(log, last_error)):
                links.setdefault(link.log, link)
        return [*links.values()]
