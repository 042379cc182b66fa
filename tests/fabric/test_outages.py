"""What viewers make of announced cuts and outages, and of a file system that lags."""

import errno
import os

import pytest

from stepwire.fabric.journal import ledger
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.tail import find_tail
from stepwire.fabric.journal.writer import JournalWriter
from stepwire.fabric.subscriber import Gap, Subscriber
from stepwire.schemas import wire
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Batch, Exit, Notice, Output, StreamEnded
from stepwire.schemas.ids import COLLECTOR
from stepwire.schemas.steps import Outcome
from tests.fabric.journals import INFO, KEY, PLACEMENTS, items


def journal(disk, *frames):
    """With a checkpoint after every few records."""
    writer = JournalWriter(disk, ledger.first_state(INFO, PLACEMENTS), 1)
    writer.begin(1)
    for time_ns, frame in enumerate(frames, 1):
        source = COLLECTOR if isinstance(frame, Notice) else 0
        batch = Batch(KEY, source, writer.state.sources[0].batches + 1, [frame])
        writer.append(batch, wire.pack(batch), time_ns)
    writer.seal(Outcome(state="COMPLETED", exit=Exit(), ended_ns=99))
    writer.close()
    return JournalReader(disk, KEY)


def line(stream, offset):
    return Output(stream, offset, 1, memoryview(b"x" * 999 + b"\n"))


def gaps(reader, start=0):
    return [item for item in items(reader, start) if isinstance(item, Gap)]


def test_a_cut_names_each_open_stream_of_its_tasks_and_they_go_on(tmp_path):
    frames = line(0, 0), StreamEnded(1, 0), line(2, 0), Notice("cut", "why", 4, [0, 1]), line(0, 1000)
    reader = journal(LocalDisk(tmp_path), *frames)
    cuts = [Gap(stream, size, None, "cut", "why") for stream, size in ((0, 1000), (2, 1000), (3, 0))]
    assert gaps(reader) == cuts
    assert gaps(reader, find_tail(reader, 1)) == cuts[1:]
    sources = [each.source for each in iter(Subscriber(reader).take, None) if each.items]
    assert sources == [0, 0, 0, COLLECTOR, 0, COLLECTOR]


def test_jumps_after_an_outage_have_its_cause_from_any_start(tmp_path):
    between = [line(2, number * 1000) for number in range(5)]
    reader = journal(LocalDisk(tmp_path), line(0, 0), Notice("outage", "why", 2), *between, line(0, 5000))
    assert len(reader.segments()) > 2
    for start in (0, reader.segments()[2].start, find_tail(reader, 5)):
        assert gaps(reader, start) == [Gap(0, 1000, 4000, "outage", "why")]


def test_a_segment_is_closed_before_the_next_one_exists(tmp_path):
    class Disk(LocalDisk):
        def append(self, path, parts):
            super().append(path, parts)
            assert list(self._appending) == [path]

    assert len(journal(Disk(tmp_path), *(line(0, n * 1000) for n in range(5))).segments()) > 2


def test_a_stale_handle_is_tried_again_and_never_reads_as_empty(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"data")
    failures, pread = [2], os.pread

    def stale(*args):
        failures[0] -= 1
        if failures[0] >= 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        return pread(*args)

    monkeypatch.setattr(os, "pread", stale)
    assert LocalDisk(tmp_path).read("file", 0, 9) == b"data"
    failures[0] = 99
    with pytest.raises(StepwireError, match="Stale file handle"):
        LocalDisk(tmp_path).read("file", 0, 9)
