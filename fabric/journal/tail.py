"""Finding the last lines of each task by following back links, at a cost that ignores the journal's size."""

from collections.abc import Callable

from msgspec import Struct

from stepwire.fabric.journal.reader import END, Hole, JournalReader
from stepwire.fabric.journal.walk import BackWalk, HoleVisit
from stepwire.schemas import limits
from stepwire.schemas.frames import Output
from stepwire.schemas.ids import is_file
from stepwire.schemas.steps import StepState


class Tail(Struct):
    state: StepState
    end: int
    """The position that `state` belongs to, and from which a follower goes on."""
    positions: list[int]
    """The records to read, oldest first."""
    starts: dict[int, int]
    """For each stream, the offset of its first byte to show."""
    holes: dict[int, Hole]
    """For each stream, a hole that interrupts what is shown of it."""

    @property
    def partial(self) -> bool:
        """Whether earlier output was left out."""
        return any(self.starts.values())


class _Budget(Struct):
    """What a task, or a forwarded file, may still add."""

    lines: int
    size: int


class _StreamTail:
    """One stream, read backwards. A line is chosen when its end is met, and then followed to its start."""

    def __init__(self, budget: _Budget, size: int) -> None:
        self.budget = budget
        self.start = size
        self.in_line = False

    @property
    def wants_more(self) -> bool:
        return self.in_line or self.budget.lines > 0

    def take(self, frame: Output) -> bool:
        """Moves `start` back over the frame. False once the stream has given all that it may."""
        data, budget = bytes(frame.data), self.budget
        stop = len(data)
        if not self.in_line:
            if not budget.lines:
                return False
            budget.lines -= 1
            self.in_line = True
            stop -= 1
        line_ends = data.count(b"\n", 0, stop)
        first = 0
        if line_ends > budget.lines:
            for _ in range(budget.lines + 1):
                stop = data.rfind(b"\n", 0, stop)
            first = stop + 1
        budget.lines = max(0, budget.lines - line_ends)
        first = max(first, len(data) - budget.size)
        budget.size -= len(data) - first
        self.start = frame.offset + first
        return first == 0 and budget.size > 0


def find_tail(
    reader: JournalReader,
    lines: int,
    *,
    wanted: Callable[[StepState, int], bool] | None = None,
    before: int = END,
    max_bytes: int | None = None,
) -> Tail:
    """Plans the last `lines` lines of each task and forwarded file, among the records before a position.

    `max_bytes` bounds what one task contributes; by default that is `lines` of the longest whole lines.
    """
    state, end = reader.state_at(before)
    size_limit = lines * limits.LINE_BYTES if max_bytes is None else max_bytes
    budgets: dict[int, _Budget] = {}
    tails: dict[int, _StreamTail] = {}
    for stream, known in state.streams.items():
        if wanted is None or wanted(state, stream):
            budget = budgets.setdefault(
                stream if is_file(stream) else stream >> 1, _Budget(lines, size_limit)
            )
            tails[stream] = _StreamTail(budget, known.size)

    positions: list[int] = []
    holes: dict[int, Hole] = {}
    walk = BackWalk(reader, {stream: state.streams[stream].last_record for stream in tails if lines})
    for visit in walk:
        if isinstance(visit, HoleVisit):
            for stream, size in visit.sizes.items():
                if tails[stream].wants_more:
                    holes[stream] = visit.hole
                    tails[stream].in_line, tails[stream].start = False, size
                else:
                    walk.streams.remove(stream)
        else:
            if any(tails[frame.stream].wants_more for frame in visit.frames):
                positions.append(visit.record.position)
            for frame in visit.frames:
                if frame.stream in walk.streams and not tails[frame.stream].take(frame):
                    walk.streams.remove(frame.stream)
    return Tail(state, end, positions[::-1], {stream: tail.start for stream, tail in tails.items()}, holes)
