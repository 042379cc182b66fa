"""A journal that lives in a viewer's memory, and whose step gains tasks as they are found."""

from msgspec.structs import replace

from stepwire.fabric.journal import ledger, records
from stepwire.fabric.journal.records import SEGMENT_FORMAT, Segment
from stepwire.schemas import limits, wire
from stepwire.schemas.frames import Batch, Frame
from stepwire.schemas.ids import COLLECTOR, StepKey
from stepwire.schemas.steps import Outcome, SourceState, StepInfo, StepState, TaskState

_SEGMENT_BYTES = 4 * limits.MIB


class MemoryJournal:
    """It is the `Files` of its readers. Beyond `kept_bytes`, its oldest part is dropped."""

    def __init__(self, key: StepKey, name: str, started_ns: int, kept_bytes: int) -> None:
        self.state = StepState(StepInfo(key=key, name=name, task_count=0, started_ns=started_ns), [])
        self.end = 0
        self._kept_bytes = kept_bytes
        self._segments: dict[str, bytearray] = {}
        self._newest = bytearray()
        self._sources: dict[str, int] = {}
        self._reshaped = True

    def names(self, folder: str) -> list[str]:
        names = list(self._segments)
        return names if Segment(0).name in names else [Segment(0, trimmed=True).name, *names]

    def read(self, path: str, offset: int, size: int) -> bytes:
        return bytes(self._segments.get(path.rpartition("/")[2], b"")[offset : offset + size])

    def place(self, task: int, node: str) -> None:
        """An empty node is one that is not known."""
        state = self.state
        if task in state.tasks and node in ("", state.node_of_task(task)):
            return
        if node not in self._sources:
            self._sources[node] = len(state.sources)
            state.sources.append(SourceState(node, joined_ns=state.info.started_ns))
        state.tasks[task] = TaskState(self._sources[node])
        state.info = replace(state.info, task_count=max(state.info.task_count, task + 1))
        self._reshaped = True

    def append(self, frames: list[Frame], time_ns: int) -> None:
        if self._reshaped or len(self._newest) > _SEGMENT_BYTES:
            self._start_segment(time_ns)
        batch, position = Batch(self.state.info.key, COLLECTOR, 0, frames), self.end
        self._write(ledger.back_links(self.state, batch), batch, time_ns)
        ledger.apply_batch(self.state, batch, position, time_ns)

    def finish(self, outcome: Outcome, time_ns: int) -> None:
        for source in self.state.sources:
            source.done = True
        for stream in self.state.streams.values():
            stream.ended = True
        self.state.outcome = outcome
        self._write([], self.state, time_ns)

    def _start_segment(self, time_ns: int) -> None:
        while len(self._segments) > 2 and sum(map(len, self._segments.values())) > self._kept_bytes:
            del self._segments[next(iter(self._segments))]
        self._newest = self._segments[Segment(self.end).name] = bytearray(SEGMENT_FORMAT.header)
        self._write([], self.state, time_ns)
        self._reshaped = False

    def _write(self, links: list[int], content: Batch | StepState, time_ns: int) -> None:
        body = wire.pack(content)
        record = records.record_head(self.end, time_ns, links, body) + body
        self._newest += record
        self.end += len(record)
