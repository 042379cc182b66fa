"""A compressed journal reads as the plain one, and damage costs only the block that it hits."""

import random

import pytest

from stepwire.fabric.journal import compressed, ledger
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.writer import JournalWriter
from stepwire.fabric.subscriber import Gap
from stepwire.schemas import wire
from stepwire.schemas.frames import Batch, Exit, Output, StreamEnded
from stepwire.schemas.steps import Outcome
from tests.fabric.journals import INFO, KEY, PLACEMENTS, items, shown

PATH = f"{KEY.folder}/{0:016x}.seg"
LINES = [b"step %6d | loss %.4f | %s\n" % (step, 9 / (step + 1), b"lr 3e-4 " * 60) for step in range(700)]


def journal(folder, lines):
    disk = LocalDisk(str(folder))
    writer = JournalWriter(disk, ledger.first_state(INFO, PLACEMENTS), 1 << 24)
    writer.begin(1)
    offset = 0
    for number, line in enumerate([*lines, None], 1):
        frame = Output(0, offset, number, memoryview(line)) if line else StreamEnded(0, offset)
        batch = Batch(KEY, 0, number, [frame])
        writer.append(batch, wire.pack(batch), number)
        offset += len(line or b"")
    writer.seal(Outcome(state="COMPLETED", exit=Exit(), ended_ns=len(lines)))
    writer.close()
    return disk


def test_any_range_reads_as_before(tmp_path):
    disk = journal(tmp_path, LINES)
    plain = (tmp_path / PATH).read_bytes()
    for _ in range(2):
        disk.compress(PATH, sync=False)
    assert disk.size(PATH) < len(plain) / 8 and disk.plain_size(PATH) == len(plain)
    rng = random.Random(1)
    for _ in range(300):
        offset, size = rng.randrange(len(plain) + 1000), rng.choice((0, 1, 40, 70_000, 1 << 20))
        assert disk.read(PATH, offset, size) == plain[offset : offset + size]


def test_a_reader_goes_on_across_the_compression(tmp_path):
    disk = journal(tmp_path, LINES)
    reader = JournalReader(LocalDisk(str(tmp_path)), KEY)
    assert reader.read(0)
    disk.compress(PATH, sync=True)
    assert shown(items(reader)) == {0: b"".join(LINES)}


@pytest.mark.parametrize("lines", [LINES[:3], [random.Random(1).randbytes(99_000)]], ids=["small", "noise"])
def test_a_segment_that_would_gain_little_stays(tmp_path, lines):
    disk = journal(tmp_path, lines)
    plain = (tmp_path / PATH).read_bytes()
    disk.compress(PATH, sync=False)
    assert {each.name: each.read_bytes() for each in (tmp_path / KEY.folder).iterdir()} == {PATH[-20:]: plain}


def test_a_damaged_byte_costs_one_block_at_most_and_is_announced(tmp_path):
    journal(tmp_path, LINES).compress(PATH, sync=False)
    whole, expected = (tmp_path / PATH).read_bytes(), b"".join(LINES)
    blocks = compressed.find_blocks(whole)
    rng = random.Random(2)
    places = [block.offset + rng.randrange(-20, block.size) for block in blocks[:-2] for _ in range(8)]
    losses = []
    for place in [3, 17, 20, *places, *(block.offset - 9 for block in blocks[:-2])]:
        (tmp_path / PATH).write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        found = items(JournalReader(LocalDisk(str(tmp_path)), KEY))
        gaps = [each for each in found if isinstance(each, Gap) and each.size]
        start, size = (gaps[0].offset, gaps[0].size) if gaps else (0, 0)
        assert len(gaps) <= 1 and all(gap.cause == "damage" for gap in gaps)
        assert shown(found)[0] == expected[:start] + expected[start + size :], place
        losses.append(size)
    assert losses[:2] == [0, 0] and 0 < max(losses) <= 65536


def test_a_damaged_version_digit_costs_nothing(tmp_path):
    journal(tmp_path, LINES).compress(PATH, sync=False)
    (tmp_path / PATH).write_bytes((tmp_path / PATH).read_bytes().replace(b"journal 2", b"journal 3", 1))
    assert shown(items(JournalReader(LocalDisk(str(tmp_path)), KEY))) == {0: b"".join(LINES)}
