"""Reading a step's samples from its journal."""

from collections.abc import Iterator

from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.fabric.journal.tail import find_tail
from stepwire.schemas import limits
from stepwire.schemas.frames import Batch, Output
from stepwire.srun.progress.scanning import Sample, SampleScanner
from stepwire.srun.progress.series import RunProgress

_RECENT_BYTES = 2 * limits.MIB
_TASK_BYTES = 512 * limits.KIB
_LEAST_TASK_BYTES = 2 * limits.KIB


def frames_between(reader: JournalReader, start: int, end: int) -> Iterator[Output]:
    while start < end and (found := reader.read(start)):
        start = found.end
        if isinstance(found, Record) and isinstance(batch := found.content(), Batch):
            yield from (frame for frame in batch.frames if isinstance(frame, Output))


def recent_samples(reader: JournalReader, size_bytes: int = _RECENT_BYTES) -> Iterator[Sample]:
    """From the end of each task's output. The tasks that have written much share `size_bytes`."""
    state, end = reader.state_at()
    talkers = sum(stream.size > _LEAST_TASK_BYTES for stream in state.streams.values())
    share = min(_TASK_BYTES, max(_LEAST_TASK_BYTES, size_bytes // max(1, talkers)))
    tail, scanner = find_tail(reader, share, before=end, max_bytes=share), SampleScanner()
    for position in tail.positions:
        for frame in frames_between(reader, position, position + 1):
            if (start := tail.starts.get(frame.stream)) is not None:
                frame.data = frame.data[max(0, start - frame.offset) :]
                yield from scanner.feed(reader.key, frame)
    if state.outcome:
        yield from scanner.finish()


def recent_progress(reader: JournalReader, size_bytes: int = _RECENT_BYTES) -> RunProgress:
    progress = RunProgress()
    for sample in recent_samples(reader, size_bytes):
        progress.add(sample)
    return progress
