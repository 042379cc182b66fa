"""Output that reaches srun both by the journal and by Slurm is shown once."""

import random

import pytest

from stepwire.fabric.journal import ledger
from stepwire.fabric.subscriber import Gap
from stepwire.schemas.frames import Batch, Output, StreamEnded
from stepwire.schemas.ids import COLLECTOR, StepKey
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.srun.backends.slurm.merge import Merge

KEY = StepKey(7, 0)
DATA = bytes(range(256))


@pytest.fixture
def merge():
    info = StepInfo(key=KEY, name="", task_count=1, started_ns=0)
    return Merge(ledger.first_state(info, [Placement("n1", (0,))]))


def part(start, end):
    return Output(0, start, 0, memoryview(DATA[start:end]))


@pytest.mark.parametrize("seed", range(10))
def test_two_ways_that_cut_the_stream_differently(merge, seed):
    dice, positions, shown = random.Random(seed), [0, 0], b""
    while min(positions) < len(DATA):
        way = dice.randrange(2)
        start, positions[way] = positions[way], positions[way] + dice.randint(1, 30)
        shown += b"".join(each.data for each in merge.take(0, [part(start, positions[way])]))
    assert shown == DATA


def test_a_batch_waits_for_the_bytes_before_it(merge):
    batches = [Batch(KEY, 0, 2, frames) for frames in ([part(5, 7), part(7, 9)], [StreamEnded(0, 5)])]
    assert all(map(merge.is_ahead, batches))
    merge.take(0, [part(0, 5)])
    assert not any(map(merge.is_ahead, batches))


def test_a_gap_in_the_journal_matters_only_for_bytes_that_were_not_shown(merge):
    merge.take(0, [part(0, 10)])
    shown, missed = Gap(0, 2, 8, "outage"), Gap(0, 10, 1, "outage")
    assert merge.take(0, [shown, missed]) == [missed]


def test_what_srun_itself_has_journalled_is_not_shown_again(merge):
    assert merge.take(COLLECTOR, [part(0, 10)]) == []
