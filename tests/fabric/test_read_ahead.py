import random

import pytest

from stepwire.fabric.journal import ledger
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.writer import JournalWriter
from stepwire.schemas import wire
from stepwire.schemas.frames import Batch, Output
from stepwire.schemas.limits import KIB, MIB
from tests.fabric.journals import INFO, KEY, PLACEMENTS, items, shown
from tests.simulation.fakes import MemoryDisk


class CountingDisk(MemoryDisk):
    reads = read_bytes = 0

    def read(self, path, offset, size):
        data = super().read(path, offset, size)
        self.reads += 1
        self.read_bytes += len(data)
        return data


def read_back(sizes):
    disk, rng, written = CountingDisk(), random.Random(1), bytearray()
    writer = JournalWriter(disk, ledger.first_state(INFO, PLACEMENTS), 64 * MIB)
    writer.begin(1)
    for number, size in enumerate(sizes, 1):
        batch = Batch(KEY, 0, number, [Output(0, len(written), number, memoryview(rng.randbytes(size)))])
        writer.append(batch, wire.pack(batch), number)
        written += batch.frames[0].data
    assert shown(items(JournalReader(disk, KEY))) == {0: written}
    return disk


def test_small_records_take_few_reads_since_each_may_be_a_round_trip():
    assert read_back([4 * KIB] * 1024).reads < 32


@pytest.mark.parametrize("seed", range(3))
def test_records_of_mixed_sizes_are_not_read_over_and_over(seed):
    sizes = random.Random(seed).choices([1, 900, 63 * KIB, 64 * KIB, 200 * KIB, 300 * KIB], k=60)
    assert read_back(sizes).read_bytes < 2 * sum(sizes)
