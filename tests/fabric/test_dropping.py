"""A publisher that drops batches when the collector takes nothing, and comes back."""

from stepwire.fabric.dropping import PATIENCE_SECONDS, DroppingPublisher
from stepwire.schemas import limits, wire
from stepwire.schemas.frames import Batch
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack


class Node:
    def __init__(self):
        self.now = 0.0
        self.publisher = DroppingPublisher(StepKey(7, 0), 0, self.now)
        self.acknowledge(0)

    def acknowledge(self, number):
        self.publisher.acknowledge(Ack(number, limits.FIRST_CREDIT_BYTES, 0))

    def write(self, data):
        self.publisher.write(0, data, 0)
        self.publisher.outgoing(self.now)

    def wait(self, seconds):
        for _ in range(int(seconds * 2)):
            self.now += 0.5
            self.publisher.outgoing(self.now)


def test_batches_are_dropped_only_when_writers_would_wait_and_until_the_collector_takes_more():
    node = Node()
    node.write(b"one")
    node.wait(60)
    assert not node.publisher.dropping and len(node.publisher.unacknowledged()) == 1
    node.write(bytes(limits.FIRST_CREDIT_BYTES))
    assert node.publisher.dropping and node.publisher.room(node.now) > 0
    node.acknowledge(0)  # it answers, but its disk is full
    assert node.publisher.dropping
    node.acknowledge(2)
    node.write(b"later")
    (kept,) = map(wire.Codec(Batch).decode, node.publisher.unacknowledged())
    assert (kept.number, kept.frames[0].offset) == (3, 3 + limits.FIRST_CREDIT_BYTES)


def test_a_suspension_is_not_held_against_the_collector():
    node = Node()
    node.write(bytes(limits.FIRST_CREDIT_BYTES))
    node.publisher.outgoing(3600)
    assert not node.publisher.dropping


def test_the_end_waits_only_a_little():
    node = Node()
    node.write(b"one")
    node.publisher.finish()
    node.wait(PATIENCE_SECONDS)
    assert node.publisher.settled
