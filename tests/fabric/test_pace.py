"""A publisher against a task that writes at a steady rate, in simulated time."""

import math

import pytest

from stepwire.fabric.publisher import Publisher
from stepwire.schemas.ids import StepKey
from stepwire.schemas.limits import KIB, MIB, MOST_CREDIT_BYTES
from stepwire.schemas.messages import Ack

SECONDS = 2
TURN_SECONDS = 0.00005
BLOCK = memoryview(bytes(MIB))


def run(rate, buffer_bytes, interval_seconds=0.006):
    """The share of its output that the task could write, and the batches sent per second."""
    publisher = Publisher(StepKey(1, 0), 0, 0)
    now = waiting = taken = batches = 0
    while now < SECONDS:
        publisher.acknowledge(Ack(batches, MOST_CREDIT_BYTES, interval_seconds))
        if size := min(int(waiting), publisher.room(now)):
            publisher.write(0, BLOCK[:size], 0, buffer_bytes)
            waiting, taken, batches = waiting - size, taken + size, batches + 1
        publisher.outgoing(now)
        # A wait is rounded up to whole milliseconds, as poll does it.
        pause = (
            TURN_SECONDS if publisher.room(now) else math.ceil((publisher.deadline(now) - now) * 1e3) / 1e3
        )
        now, waiting = now + pause, min(buffer_bytes, waiting + rate * pause)
    return taken / (rate * now), batches / now


@pytest.mark.parametrize(
    ("buffer_bytes", "rate"),
    [(MIB, rate * MIB) for rate in (1, 10, 100, 400)]
    + [(64 * KIB, rate * MIB) for rate in (1, 10, 30)]
    + [(4 * KIB, rate * KIB) for rate in (100, 1000)],
)
def test_the_pace_hardly_holds_a_task_up(buffer_bytes, rate):
    assert run(rate, buffer_bytes)[0] > 0.9


@pytest.mark.parametrize(("rate", "interval_seconds", "most"), [(MIB, 0.006, 60), (5 * KIB, 0.07, 20)])
def test_a_steady_writer_is_read_in_few_batches(rate, interval_seconds, most):
    assert run(rate, MIB, interval_seconds)[1] < most


def test_an_idle_source_sends_at_once():
    publisher = Publisher(StepKey(1, 0), 0, 0)
    for line in range(100):
        publisher.acknowledge(Ack(line, MOST_CREDIT_BYTES, 0.006))
        assert publisher.room(line * 0.01)
        publisher.write(0, b"tick\n", 0)
        assert publisher.outgoing(line * 0.01)


def test_batches_that_go_out_of_turn_run_up_no_debt():
    publisher = Publisher(StepKey(1, 0), 0, 0)
    for number in range(1000):
        now = number * 0.002
        publisher.acknowledge(Ack(number, MOST_CREDIT_BYTES, 0.006))
        publisher.write(0, BLOCK[:2000], 0)
        publisher.outgoing(now)
    assert publisher.room(now + 0.025)
