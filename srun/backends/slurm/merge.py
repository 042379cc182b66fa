"""A step's output as srun shows it: each byte once, whether it came by the journal or by Slurm. No I/O."""

from collections.abc import Iterable

from stepwire.fabric.journal import ledger
from stepwire.fabric.subscriber import Gap, Item
from stepwire.schemas.frames import Batch, FileNamed, Notice, Output, SourceJoined, StreamEnded, WorkerChanged
from stepwire.schemas.ids import COLLECTOR
from stepwire.schemas.steps import StepState


class Merge:
    def __init__(self, state: StepState) -> None:
        self.state = state
        """Its sizes are those of what has been shown."""

    def is_ahead(self, batch: Batch) -> bool:
        """Whether bytes before this batch's have yet to be read from the journal."""
        firsts = {each.stream: each.offset for each in reversed(batch.frames) if isinstance(each, Output)}
        firsts |= {
            each.stream: each.size
            for each in batch.frames
            if isinstance(each, StreamEnded) and each.stream not in firsts
        }
        return any(offset > self._shown(stream) for stream, offset in firsts.items())

    def take(self, source: int, items: Iterable[Item]) -> list[Item]:
        """What is new among them. Output that srun itself has reported was shown as it came."""
        new: list[Item] = []
        for item in items:
            if isinstance(item, Output):
                skip = max(0, self._shown(item.stream) - item.offset)
                if source == COLLECTOR or skip >= len(item.data):
                    continue
                if skip:
                    item = Output(item.stream, item.offset + skip, item.time_ns, item.data[skip:], item.rank)
                ledger.stream_state(self.state, item.stream).size = item.offset + len(item.data)
            elif isinstance(item, Gap):
                if item.size is None or item.offset + item.size <= self._shown(item.stream):
                    continue
            elif isinstance(item, SourceJoined | FileNamed | WorkerChanged):
                ledger.apply_frame(self.state, source, item, 0, 0)
            elif not isinstance(item, StreamEnded | Notice):
                continue
            new.append(item)
        return new

    def _shown(self, stream: int) -> int:
        known = self.state.streams.get(stream)
        return known.size if known else 0
