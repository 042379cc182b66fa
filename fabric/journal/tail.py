"""Finding the last lines of each task by following back links, at a cost that ignores the journal's size."""

import heapq
from collections.abc import Callable

from msgspec import Struct

from stepwire.fabric.journal.reader import END, Hole, JournalReader
from stepwire.schemas import limits
from stepwire.schemas.frames import Batch, Output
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


class _Walk:
    """One stream, read backwards. A line is chosen when its end is met, and then followed to its start."""

    def __init__(self, budget: _Budget, size: int) -> None:
        self.budget = budget
        self.start = size
        self.in_line = False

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
    walks: dict[int, _Walk] = {}
    waiting: dict[int, set[int]] = {}
    heap: list[int] = []

    def visit(position: int, stream: int) -> None:
        if position >= 0:
            if position not in waiting:
                heapq.heappush(heap, -position)
            waiting.setdefault(position, set()).add(stream)

    for stream, known in state.streams.items():
        if wanted is None or wanted(state, stream):
            budget = budgets.setdefault(
                stream if is_file(stream) else stream >> 1, _Budget(lines, size_limit)
            )
            walks[stream] = _Walk(budget, known.size)
            visit(known.last_record if lines else -1, stream)

    positions: list[int] = []
    holes: dict[int, Hole] = {}
    while heap:
        position = -heapq.heappop(heap)
        streams = {each for each in waiting.pop(position) if walks[each].in_line or walks[each].budget.lines}
        found = reader.read(position, backwards=True) if streams else None
        if isinstance(found, Hole):
            earlier = reader.state_at(position)[0].streams
            for stream in streams:
                holes[stream] = found
                walks[stream].in_line = False
                walks[stream].start = earlier[stream].size if stream in earlier else 0
                if stream in earlier and earlier[stream].last_record < position:
                    visit(earlier[stream].last_record, stream)
        elif found and isinstance(batch := found.content(), Batch):
            positions.append(position)
            outputs = [frame for frame in batch.frames if isinstance(frame, Output)]
            links: dict[int, int] = {}
            for frame, link in reversed(list(zip(outputs, found.links(), strict=False))):
                if frame.stream in streams:
                    links[frame.stream] = link
                    if not walks[frame.stream].take(frame):
                        streams.remove(frame.stream)
            for stream in streams & links.keys():
                if links[stream] < position:
                    visit(links[stream], stream)
    return Tail(state, end, positions[::-1], {stream: walk.start for stream, walk in walks.items()}, holes)
