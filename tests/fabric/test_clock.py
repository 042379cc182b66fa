"""Times in a journal are by the collector's clock."""

import pytest

from stepwire.fabric.clock import ClockOffset
from stepwire.fabric.publisher import Publisher
from stepwire.schemas.frames import Batch, Exit, TaskExited
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack, HubTime
from stepwire.schemas.wire import Codec

SECOND = 10**9


def ask(offset, ahead, there, back, at=1000 * SECOND):
    return offset.learn(HubTime(at, at + there + ahead), at + there + back)


@pytest.mark.parametrize("delays", [(0, 0), (5 * SECOND, 10), (10, 60 * SECOND)])
def test_no_delay_moves_a_clock_that_agrees(delays):
    offset = ClockOffset()
    assert not ask(offset, 0, *delays) and offset.ns == 0


@pytest.mark.parametrize("ahead", [30 * SECOND, -240 * SECOND])
def test_the_error_is_within_the_best_round_trip(ahead):
    offset = ClockOffset()
    assert ask(offset, ahead, SECOND, SECOND)
    ask(offset, ahead, 1000, 1000)
    assert not ask(offset, ahead, 9 * SECOND, 9 * SECOND)
    assert abs(offset.ns - ahead) <= 1000
    assert ask(offset, 0, 1000, 1000) and abs(offset.ns) <= 1000  # somebody has set the clock


def test_frames_from_before_the_first_answer_are_shifted_once():
    publisher = Publisher(StepKey(1, 0), 0, 0)
    publisher.write(0, b"kept", 100)
    publisher.outgoing(0)
    publisher.write(0, b"pending", 200)
    publisher.set_clock_offset(5)
    publisher.set_clock_offset(7)
    publisher.acknowledge(Ack(0, 1 << 20, 0))
    publisher.set_clock_offset(9)
    publisher.add(TaskExited(0, Exit(), 300))
    publisher.outgoing(0)
    frames = [each for sent in publisher.unacknowledged() for each in Codec(Batch).decode(sent).frames]
    assert [each.time_ns for each in frames] == [107, 207, 309] and frames[0].data == b"kept"
