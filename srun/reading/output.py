"""Reading a job's output as events."""

import re
import time
from collections.abc import Generator, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Generic, Literal, TypedDict, TypeVar, cast, overload

from msgspec.structs import replace

from stepwire.fabric.net.watch import LinkChange
from stepwire.fabric.subscriber import Subscriber
from stepwire.schemas import limits
from stepwire.schemas.errors import UnknownOption, UsageError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.steps import StepState
from stepwire.srun.reading.cursors import CursorWriter, parse_cursor
from stepwire.srun.reading.events import Event, Frame, Gap, Line, Notice, OfStream, TaskExit
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.missing import missing_notes
from stepwire.srun.reading.selection import Moment, Names, Selection, Tasks, select
from stepwire.srun.reading.splitting import Splitter
from stepwire.srun.reading.targets import Attempt, Name, Target, resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack

E = TypeVar("E", covariant=True)
_AGE_CHECK_SECONDS = 0.1


class LogOptions(TypedDict, total=False):
    """The keywords of `logs`."""

    step: int | str | None
    attempt: Attempt
    task: Tasks | None
    rank: Tasks | None
    node: Names | None
    stream: Names | None
    tail: int | None
    since: Moment | None
    grep: str | re.Pattern[str] | None
    follow: bool
    cursor: str | None
    backend: str | None


class Reading:
    """All events of a target. Iterating gives None before each wait, and now and then in between."""

    def __init__(
        self,
        target: Target,
        selection: Selection,
        *,
        follow: bool,
        frames: bool = False,
        cursor: str | None = None,
        cursors: bool = True,
    ) -> None:
        """Without `cursors`, events have empty ones, which saves time."""
        self._splitters: dict[StepKey, Splitter] = {}
        self._held_bytes = 0
        self.waits_for_line_ends = selection.pattern is not None
        """Half a line might hide a match, so a search waits for the rest."""
        self._writer: CursorWriter | None = None
        resumed = None if cursor is None else parse_cursor(cursor)
        self.following = Following(
            target, selection, follow=follow, frames=frames, cursor=resumed, on_step=self._add
        )
        if cursors:
            self._writer = CursorWriter(self.following.scope, self.following.marks)

    def __iter__(self) -> Generator[Event | None, None, None]:
        following, check_at = self.following, 0.0
        try:
            for note in missing_notes(following.target):
                yield Notice(None, "missing", note, self._cursor(None))
            for news in following:
                if isinstance(news, LinkChange):
                    yield Notice(None, "link", news.text, self._cursor(None))
                elif news:
                    key = news.state.info.key
                    yield from self._advance(key, self._splitters[key].split(news))
                    if following.marks[key].done:
                        del self._splitters[key]
                    yield from self._make_room()
                if following.follow and following.caught_up:
                    if (now := time.monotonic()) >= check_at and not self.waits_for_line_ends:
                        check_at = now + _AGE_CHECK_SECONDS
                        yield from self._release_older(now - limits.UNFINISHED_LINE_SECONDS)
                    yield None
                elif news and not isinstance(news, LinkChange) and time.monotonic() >= check_at:
                    check_at = time.monotonic() + _AGE_CHECK_SECONDS
                    yield None  # a long search without a match can be given up here
            yield from self._release_older(float("inf"))
        finally:
            following.close()

    def current_stream(self, line: Line) -> tuple[StepState, int]:
        """The state and the stream number behind the line that was yielded last."""
        splitter = self._splitters[line.step]
        return splitter.state, splitter.current_stream

    def _add(self, following: Following, subscriber: Subscriber) -> None:
        splitter = Splitter(
            subscriber, following.marks[subscriber.key], following.scope, following.selection, self._cursor
        )
        self._splitters[subscriber.key] = splitter
        self._held_bytes += splitter.held_bytes

    def _cursor(self, key: StepKey | None) -> str:
        return self._writer.write(key) if self._writer and not self.following.from_files else ""

    def _advance(self, key: StepKey, events: Iterator[Event]) -> Iterator[Event]:
        """Every change to a splitter goes through here."""
        splitter = self._splitters[key]
        before = splitter.held_bytes
        if self._writer:
            self._writer.moved(key)
        yield from (
            map(_without_time, events) if self._writer and key.job in self.following.from_files else events
        )
        self._held_bytes += splitter.held_bytes - before

    def _unfinished(self) -> list[tuple[StepKey, int]]:
        ready = (each for each in self._splitters.items() if not each[1].replaying)
        return [(key, stream) for key, splitter in ready for stream in splitter.unfinished]

    def _make_room(self) -> Iterator[Event]:
        if self._held_bytes > limits.UNFINISHED_LINES_BYTES:
            lines = self._unfinished()
            lines.sort(key=lambda each: len(self._splitters[each[0]].unfinished[each[1]].data))
            while lines and self._held_bytes > limits.UNFINISHED_LINES_BYTES:
                key, stream = lines.pop()
                yield from self._advance(key, self._splitters[key].release(stream))

    def _release_older(self, moment: float) -> Iterator[Event]:
        for key, stream in self._unfinished():
            if self._splitters[key].unfinished[stream].held_since <= moment:
                yield from self._advance(key, self._splitters[key].release(stream))


def _without_time(event: Event) -> Event:
    """For programs. The times in a log file's journal only keep its lines in order."""
    return replace(event, time_ns=0) if isinstance(event, Line | Frame | TaskExit) else event


class Logs(Generic[E]):
    """An iterator of events. If you leave it before its end, close it or use it in a `with` statement."""

    def __init__(self, reading: Reading, everything: bool) -> None:
        self._reading = reading
        self._events = iter(reading)
        self._everything = everything

    def __iter__(self) -> "Logs[E]":
        return self

    def __next__(self) -> E:
        while (event := self.poll()) is None:
            pass
        return event

    def poll(self) -> E | None:
        """The next event, or None after at most a moment without one. Raises StopIteration at the end."""
        while event := next(self._events):
            if self._everything or isinstance(event, OfStream):
                return cast(E, event)
        return None

    def close(self) -> None:
        self._events.close()
        self._reading.following.close()

    def __enter__(self) -> "Logs[E]":
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()


def open_logs(job: Name, frames: bool, events: bool, options: LogOptions) -> Logs[Event]:
    known = [*LogOptions.__annotations__, "frames", "events"]
    for name in options:
        if name not in known:
            from stepwire.srun.options.scanner import suggestion

            raise UnknownOption(f"logs has no option {name!r}{suggestion(name, known)}")
    selection = select(
        task=options.get("task"),
        rank=options.get("rank"),
        node=options.get("node"),
        stream=options.get("stream"),
        tail=options.get("tail"),
        since=options.get("since"),
        grep=options.get("grep"),
    )
    if frames and selection.pattern:
        raise UsageError("grep works on lines: leave out frames=True")
    follow = options.get("follow", False)
    target = resolve(
        job, options.get("backend"), step=options.get("step"), attempt=options.get("attempt"), to_come=follow
    )
    return Logs(
        Reading(target, selection, follow=follow, frames=frames, cursor=options.get("cursor")), events
    )


@overload
def logs(
    job: Name = None,
    *,
    frames: Literal[False] = False,
    events: Literal[False] = False,
    **options: "Unpack[LogOptions]",
) -> Logs[Line | Gap]: ...
@overload
def logs(
    job: Name = None,
    *,
    frames: Literal[True],
    events: Literal[False] = False,
    **options: "Unpack[LogOptions]",
) -> Logs[Frame | Gap]: ...
@overload
def logs(
    job: Name = None, *, frames: bool = False, events: bool, **options: "Unpack[LogOptions]"
) -> Logs[Event]: ...
def logs(
    job: Name = None,
    *,
    frames: bool = False,
    events: bool = False,
    **options: "Unpack[LogOptions]",
) -> Logs[Event]:
    """The output of a job, during or after it: a Line for each line, and a Gap where bytes are missing.

    job: an id, "12.0", "7_3" or a name. None is the latest job, and an array's id means all of its tasks.
         A path, or a list of paths, names log files; their events have 0 for a time, and no cursor.
    step, attempt: one step (a number or "batch"); one attempt of a requeued job, 0 being the first, or "all".
    task, rank, node, stream: one, a list, or text such as "0,2-3", "n[1-4]" and "stdout,file".
    tail: start with the last so many lines of each task.
    since: start at a datetime, or a timedelta ago.
    grep: keep only the lines that this regular expression finds something in.
    follow: go on until the step or job has ended.
    cursor: go on behind the event that had this cursor. It overrides `tail` and `since`.
    frames: yield each Frame of raw bytes instead of lines, which is much faster.
    events: also yield Notice, TaskExit and StepEnd.
    """
    return open_logs(job, frames, events, options)
