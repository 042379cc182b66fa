"""Spoilt journals and frames: a clear error or an exact gap, never a traceback or a wrong byte."""

import contextlib
import random
from types import SimpleNamespace

import pytest

from stepwire.fabric.collector import Collector
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Segment
from stepwire.fabric.journal.tail import find_tail
from stepwire.fabric.journal.writer import JournalWriter
from stepwire.fabric.render.remarks import remark_on
from stepwire.fabric.subscriber import Gap, Unfinished
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import Malformed, StepwireError
from stepwire.schemas.frames import (
    Batch,
    Exit,
    FileNamed,
    Notice,
    Output,
    Poll,
    SourceDone,
    SourceJoined,
    SourceLost,
    StreamEnded,
    TaskExited,
)
from stepwire.schemas.ids import file_stream
from stepwire.schemas.steps import Outcome, Placement
from tests.fabric.journals import INFO, KEY, RandomJournal, items
from tests.fabric.mutation import spoil_bytes, spoil_value
from tests.simulation.fakes import MemoryDisk

FRAMES = [
    SourceJoined("n1", [0], 1),
    Output(0, 0, 1, memoryview(b"one\n")),
    FileNamed(file_stream(0, 0), b"/log", "log"),
    Output(file_stream(0, 0), 0, 1, memoryview(b"two")),
    Notice("files", "text", 1, [0]),
    StreamEnded(0, 4),
    TaskExited(0, Exit(signal=9), 1),
    SourceDone(),
]


def accounted(journal, found):
    """How far bytes and gaps reach in each stream. They must fit together, and the bytes be right."""
    reached = dict.fromkeys(journal.streams, 0)
    for item in found:
        if isinstance(item, Output | Gap):
            assert item.offset == reached[item.stream]
            reached[item.stream] += len(item.data) if isinstance(item, Output) else item.size or 0
        if isinstance(item, Output):
            assert item.data == journal.streams[item.stream][item.offset : reached[item.stream]]
    return reached


def test_a_flipped_bit_costs_its_own_record_at_most():
    for seed in range(500):
        rng = random.Random(seed)
        journal = RandomJournal(rng, 20)
        path = rng.choice(journal.records)[0]
        segment, file = Segment(int(path[-20:-4], 16)), journal.disk.files[path]
        offset = rng.randrange(
            segment.offset(segment.start), min(len(file), segment.offset(journal.end_of_output))
        )
        file[offset] ^= 1 << rng.randrange(8)
        hit = [
            frame
            for where, start, end, frames in journal.records
            if where == path and segment.offset(start) <= offset < segment.offset(end)
            for frame in frames
        ]
        found = items(JournalReader(journal.disk, KEY))
        assert accounted(journal, found) == {stream: len(data) for stream, data in journal.streams.items()}
        assert sum(each.size for each in found if isinstance(each, Gap)) == sum(
            len(each.data) for each in hit
        )
        assert isinstance(found[-1], Outcome), seed


def test_a_mangled_journal_gives_no_wrong_byte_and_hides_no_loss():
    read = 0
    for seed in range(600):
        rng = random.Random(seed)
        journal = RandomJournal(rng, rng.randint(1, 25))
        files = journal.disk.files
        for path in rng.sample(list(files), min(len(files), 2)):
            files[path] = bytearray(spoil_bytes(rng, files[path]))
            if rng.random() < 0.2:
                del files[path]
        with contextlib.suppress(StepwireError):
            reader = JournalReader(journal.disk, KEY)
            found = items(reader)
            whole = accounted(journal, found) == {
                stream: len(data) for stream, data in journal.streams.items()
            }
            assert whole or isinstance(found[-1], Unfinished), seed
            read += 1
            items(reader, find_tail(reader, 5))
            items(reader, rng.randrange(journal.end_of_output))
            JournalWriter.recover(journal.disk, KEY, 600)
    assert read > 400


def two_nodes():
    disk = MemoryDisk()
    outlet = SimpleNamespace(**dict.fromkeys(("reply", "publish", "recorded", "polled"), lambda *_: None))
    collector = Collector(disk, outlet)
    return disk, collector, collector.open(INFO, [Placement("n1", (0,)), Placement("n2", (1,))])


def test_a_spoilt_batch_is_refused_or_harms_only_its_sender():
    taken = 0
    for seed in range(1500):
        rng = random.Random(seed)
        disk, collector, step = two_nodes()
        packed = wire.pack(Batch(KEY, 0, 1, FRAMES) if seed % 8 else Poll(KEY, 0, 0, 1, 1, 0))
        with contextlib.suppress(Malformed):
            collector.receive(wire.PREFIX + rng.choice((spoil_bytes, spoil_value))(rng, packed), 1, "n1")
        taken += step.state.sources[0].done
        assert not step.state.streams.keys() & {2, 3} and not step.state.tasks[1].exit, seed
        assert step.state.sources[1].open and step.state.tasks.keys() == {0, 1}, seed
        assert collector.seal(step, Outcome(state="FAILED", exit=step.state.worst_exit(), ended_ns=2))
        reader = JournalReader(disk, KEY)
        for item in items(reader) + items(reader, find_tail(reader, 1)):
            assert (remark_on(step.state, item) or "").isprintable(), seed
    assert taken > 100


@pytest.mark.parametrize(
    "frames",
    [
        [Output(2, 0, 1, memoryview(b"another node's task"))],
        [Output(file_stream(1, 0), 0, 1, memoryview(b"another node's file"))],
        [Output(0, 0, 1, memoryview(b"twice"))] * 2,
        [Output(0, 0, 1, memoryview(b"taken back")), StreamEnded(0, 0)],
        [TaskExited(1, Exit(), 1)],
        [SourceJoined("n2", [0], 1)],
        [SourceJoined("n1", [0, 1], 1)],
        [SourceLost(1, "so I say")],
        [Notice("files", "x" * limits.NOTICE_CHARACTERS, 1)],
        [FileNamed(file_stream(0, 0), b"x" * limits.FILE_NAME_BYTES, "long")],
        [FileNamed(file_stream(0, limits.FILES_PER_NODE), b"/one/too/many", "")],
    ],
)
def test_a_node_speaks_only_for_itself_and_within_bounds(frames):
    _, collector, step = two_nodes()
    end = step.writer.end
    with pytest.raises(Malformed):
        collector.receive(wire.encode(Batch(KEY, 0, 1, frames)), 1, "n1")
    assert step.writer.end == end
