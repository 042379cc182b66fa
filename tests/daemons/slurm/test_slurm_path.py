"""Taking the real srun's output apart, however its pipe is read."""

import random
import re

import pytest

from stepwire.daemons.slurm.marks import hello_packet, plain_marks
from stepwire.daemons.slurm.slurm_path import (
    Diverted,
    Hello,
    PathReader,
    SlurmText,
    TaskText,
    batch_packet,
    parse_identity,
)
from stepwire.schemas.errors import Malformed
from stepwire.schemas.ids import STDERR, STDOUT, StepKey

IDENTITY = "7 2 1 2 12 1   10,11 node one"
SEEDS = pytest.mark.parametrize("seed", range(20))


def labelled(task, data):
    """As `srun -l` does: each piece of 1,024 bytes gets a label and a newline."""
    pieces = re.findall(rb"[^\n]{1024}|[^\n]*\n", data)
    return [b"%2d: %b\n" % (task, piece.removesuffix(b"\n")) for piece in pieces]


def read(reader, data, dice):
    pieces = []
    while data:
        size = dice.choice([1, 2, 7, 1024, 5000])
        pieces += reader.feed(data[:size])
        data = data[size:]
    return pieces + reader.feed(b"")


def text(pieces, kind, task):
    return b"".join(each.data for each in pieces if isinstance(each, kind) and each.task == task)


@SEEDS
def test_packets_and_plain_output_of_interleaved_tasks(seed):
    dice = random.Random(seed)
    batches = [dice.randbytes(size) for size in (1, 765, 766, 767, 768, 20000)]
    output = dice.randbytes(3000) + b"".join(b"\n" + b"x" * n for n in (0, 1023, 1024, 1025, 2048)) + b"\n"
    output += b" 3: no label\nsrun: not Slurm's\n" + batch_packet(b"no packet")
    queues = [
        labelled(10, hello_packet("stalled", IDENTITY) + b"".join(map(batch_packet, batches))),
        labelled(3, b"from a prolog\n" + plain_marks("missing", IDENTITY)[0] + output),
        [b"srun: its own words\n"],
    ]
    lines = []
    while queues := [queue for queue in queues if queue]:
        lines.append(dice.choice(queues).pop(0))
    pieces = read(PathReader(5, STDOUT, labelled=True), b"".join(lines), dice)
    assert [each.batch for each in pieces if isinstance(each, Diverted)] == batches
    assert sorted(each.why for each in pieces if isinstance(each, Hello)) == ["missing", "stalled"]
    assert text(pieces, TaskText, 3) == output
    assert text(pieces, SlurmText, 3) == b"from a prolog\n"
    assert text(pieces, SlurmText, None) == b"srun: its own words\n"
    assert text(pieces, TaskText, 10) == text(pieces, SlurmText, 10) == b""


@SEEDS
def test_a_killed_publishers_half_packet_is_dropped(seed):
    dice = random.Random(seed)
    output = dice.randbytes(4000)
    data = batch_packet(b"whole") + batch_packet(b"half" * 99)[:50] + plain_marks("killed", IDENTITY)[0]
    pieces = read(PathReader(5, STDOUT, labelled=False), data + output, dice)
    assert pieces[:2] == [Diverted(b"whole"), Hello(parse_identity(5, IDENTITY), "killed")]
    assert text(pieces, TaskText, 0) == output


@SEEDS
def test_sruns_words_are_told_from_a_lone_tasks_errors(seed):
    said = b"srun: error: n1: task 0: Killed\n"
    data = plain_marks("missing", IDENTITY)[1] + b"one\n" + said + b"sr"
    pieces = read(PathReader(5, STDERR, labelled=False), data, random.Random(seed))
    assert text(pieces, TaskText, 0) == b"one\nsr" and text(pieces, SlurmText, None) == said


def test_identity():
    join = parse_identity(5, IDENTITY)
    assert (join.step, join.source, join.tasks, join.node) == (StepKey(7, 2, 1), 1, [10, 11], "node one")
    with pytest.raises(Malformed):
        parse_identity(5, "7 2 0       n1")


@pytest.mark.parametrize("with_labels", [False, True])
def test_a_successor_shows_plain_output_and_still_knows_marks(with_labels):
    batch = bytes(range(256)) * 9
    data = b"before\n" + batch_packet(batch) + plain_marks("killed", IDENTITY)[0] + b"after \x1c\n"
    reader = PathReader(5, STDOUT, labelled=with_labels, resumed=True)
    pieces = reader.feed(b"".join(labelled(0, data)) if with_labels else data)
    assert text(pieces, TaskText, 0) == b"before\nafter \x1c\n"
    assert Diverted(batch) in pieces and Hello(parse_identity(5, IDENTITY), "killed") in pieces
