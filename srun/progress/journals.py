"""Reading a step's samples from its journal."""

from collections.abc import Iterator

from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.fabric.journal.tail import find_tail
from stepwire.schemas import limits
from stepwire.schemas.frames import Batch, Output
from stepwire.srun.progress.samples import Sample
from stepwire.srun.progress.scanning import SampleScanner
from stepwire.srun.progress.series import RunProgress

_GLIMPSES = 64
_RECENT_BYTES = limits.MIB
_TASK_BYTES = 256 * limits.KIB
_LEAST_TASK_BYTES = 2 * limits.KIB


def frames_between(reader: JournalReader, start: int, end: int) -> Iterator[Output]:
    while start < end and (found := reader.read(start)):
        start = found.end
        if isinstance(found, Record) and isinstance(batch := found.content(), Batch):
            yield from (frame for frame in batch.frames if isinstance(frame, Output))


def _glimpses(reader: JournalReader, end: int, size_bytes: int) -> Iterator[Output]:
    """The start of segments all over the journal."""
    starts = [segment.start for segment in reader.segments() if not segment.trimmed]
    starts = starts[:: len(starts) // _GLIMPSES + 1]
    share = size_bytes // max(1, len(starts))
    for start, stop in zip(starts, [*starts[1:], end], strict=False):
        # A segment starts with a checkpoint, which may be larger than the share.
        if checkpoint := reader.read(start):
            left = share
            for frame in frames_between(reader, checkpoint.end, min(stop, checkpoint.end + share)):
                frame.data = frame.data[:left]
                yield frame
                if not (left := left - len(frame.data)):
                    break


def recent_samples(reader: JournalReader, size_bytes: int = _RECENT_BYTES) -> Iterator[list[Sample]]:
    """From the end of each task's output, after a few from earlier on. Tasks share `size_bytes`."""
    state, end = reader.state_at()
    talkers = sum(stream.size > _LEAST_TASK_BYTES for stream in state.streams.values())
    share = min(_TASK_BYTES, max(_LEAST_TASK_BYTES, size_bytes // max(1, talkers)))
    tail, scanner = find_tail(reader, share, before=end, max_bytes=share), SampleScanner()
    for frame in _glimpses(reader, end, size_bytes // 4) if tail.partial else ():
        if frame.offset + len(frame.data) <= tail.starts.get(frame.stream, 0):
            yield scanner.feed(reader.key, frame)
    for position in tail.positions:
        for frame in frames_between(reader, position, position + 1):
            if (start := tail.starts.get(frame.stream)) is not None:
                skipped = max(0, start - frame.offset)
                frame.offset, frame.data = frame.offset + skipped, frame.data[skipped:]
                yield scanner.feed(reader.key, frame)
    yield scanner.finish(has_ended=bool(state.outcome))


def recent_progress(reader: JournalReader, size_bytes: int = _RECENT_BYTES) -> RunProgress:
    return RunProgress(recent_samples(reader, size_bytes))
