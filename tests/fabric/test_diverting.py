"""A publisher that turns to another way when the collector takes nothing, and comes back."""

from stepwire.fabric.diverting import PATIENCE_SECONDS, DivertingPublisher
from stepwire.schemas import limits, wire
from stepwire.schemas.frames import Batch
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack


class Node:
    def __init__(self, lossless=True):
        self.now = 0.0
        self.publisher = DivertingPublisher(StepKey(7, 0), 0, self.now, lossless=lossless)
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

    def diverted(self):
        batches = map(wire.Codec(Batch).decode, self.publisher.diverted)
        return [(each.number, each.frames[0].offset, bytes(each.frames[0].data)) for each in batches]


def test_only_what_was_not_acknowledged_is_diverted_until_the_collector_takes_more():
    node = Node()
    node.write(b"one")
    node.acknowledge(1)
    node.write(b"two")
    node.wait(PATIENCE_SECONDS)
    assert not node.publisher.diverting
    node.wait(1)
    node.write(b"three")
    assert node.diverted() == [(2, 3, b"two"), (3, 6, b"three")]
    node.acknowledge(1)  # it answers, but its disk is full
    assert node.publisher.diverting
    node.acknowledge(3)
    node.write(b"four")
    assert not node.publisher.diverting and len(node.diverted()) == 2


def test_a_suspension_is_not_held_against_the_collector():
    node = Node()
    node.write(b"one")
    node.publisher.outgoing(3600)
    assert not node.publisher.diverting


def test_a_way_that_loses_output_is_taken_only_when_tasks_would_wait():
    node = Node(lossless=False)
    node.write(b"one")
    node.wait(60)
    assert not node.publisher.diverting
    node.write(bytes(limits.FIRST_CREDIT_BYTES))
    assert node.publisher.diverting and node.publisher.room(node.now) > 0


def test_a_full_diversion_holds_tasks_up_but_not_their_last_words():
    node = Node()
    node.write(b"one")
    node.wait(PATIENCE_SECONDS + 1)
    node.publisher.diversion_full = True
    assert node.publisher.room(node.now) == 0
    node.publisher.ending = True
    assert node.publisher.room(node.now) > 0 and not node.publisher.delivered
