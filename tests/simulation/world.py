"""One step's life, from a seed: the real publishers, collector, journal and subscribers among fakes.

Many seeds: python -m tests.simulation.world COUNT [FIRST]
"""

import random
import sys
import time
from collections import Counter, defaultdict
from unittest import mock

from stepwire.fabric.collector import Collector
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Segment
from stepwire.fabric.journal.tail import find_tail
from stepwire.fabric.publisher import Publisher
from stepwire.fabric.subscriber import Gap, Subscriber, Unfinished
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import Malformed, NotFound
from stepwire.schemas.frames import (
    Batch,
    Exit,
    Heartbeat,
    Output,
    Poll,
    SourceJoined,
    SourceLost,
    TaskExited,
)
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack
from stepwire.schemas.steps import Outcome, Placement, StepInfo
from tests.simulation.fakes import Clock, Crash, FaultyDisk, Link, SlowFiles

KEY = StepKey(7, 1)
CALM_SECONDS = 4
LAST_SECONDS = 120
_INGEST = wire.Codec(Batch | Poll)
_LINES = bytes(10 if byte < 8 else byte for byte in range(256))
_EVENT_BYTES = 200
"""Events and the framing of a batch need no credit."""


def small_limits():
    """So that a few kilobytes meet every bound."""
    return mock.patch.multiple(
        limits,
        FRAME_BYTES=500,
        FIRST_CREDIT_BYTES=800,
        LEAST_CREDIT_BYTES=500,
        MOST_CREDIT_BYTES=2000,
        TOTAL_CREDIT_BYTES=3000,
        UNACKNOWLEDGED_BATCHES=8,
        PUBLISHED_RECORD_BYTES=400,
    )


class Node:
    """Runs the one task whose number is the source's."""

    def __init__(self, world, source):
        self.world, self.source = world, source
        self.link = world.new_link()
        self.publisher = Publisher(KEY, source, 0)
        self.publisher.add(SourceJoined(f"n{source}", [source], 0))
        self.written = {source * 2: 0, source * 2 + 1: 0}
        self.running = True
        self.wake_at = 0
        world.clock.after(0, self.wake)

    def wake(self):
        if self.world.clock.now >= self.wake_at - 1e-9:
            self.work()

    def work(self):
        world, publisher, now = self.world, self.publisher, self.world.clock.now
        if not self.running:
            return
        while self.written and (room := publisher.room(now)) > 0:
            self.write(room)
            if world.random() < 0.7:
                break
        for message in publisher.outgoing(now):
            self.link.send(world.hub.receive, message, self.source)
        assert publisher.unacknowledged_bytes <= limits.MOST_CREDIT_BYTES + _EVENT_BYTES, "over its credit"
        assert len(publisher.unacknowledged()) <= limits.UNACKNOWLEDGED_BATCHES, "too many batches"
        self.wake_at = publisher.deadline(now) + 1e-6
        if self.written and not publisher.blocked:
            self.wake_at = min(self.wake_at, now + world.random() * 0.25)
        world.clock.after(self.wake_at - now, self.wake)

    def write(self, room):
        world = self.world
        stream = world.rng.choice(list(self.written))
        offset = self.written[stream]
        if data := world.truth[stream][offset : offset + min(room, 1 + int(world.random() * 600))]:
            self.publisher.write(stream, data, world.clock.wall_ns)
            self.written[stream] += len(data)
            return
        self.publisher.end_stream(stream)
        del self.written[stream]
        if not self.written:
            self.publisher.add(TaskExited(self.source, Exit(), world.clock.wall_ns))
            self.publisher.finish()

    def receive(self, message):
        if not isinstance(message, Ack):
            self.running = False
        elif self.running:
            blocked = self.publisher.blocked
            self.publisher.acknowledge(message)
            self.running = not self.publisher.settled
            if blocked or message.resend_round >= 0:
                self.work()

    def die(self):
        self.running = False
        self.world.doomed.add(self.source)


class Hub:
    """Does for the collector what the controller does, and can die at any write."""

    def __init__(self, world):
        self.world = world
        self.collector = self.step = self.sealed = None
        self.quota_bytes = world.rng.choice((2500, 4000, 100_000))
        self.segment_bytes = world.rng.choice((300, 1200))
        self.opened = self.busy = False
        self.end = 0
        self.stored = defaultdict(list)
        """For each stream: first byte, end, segment and position of what went into the journal."""

    def act(self, action, *args):
        self.busy = True
        try:
            action(*args)
            step = self.step
            if step and not self.sealed and step.complete:
                outcome = Outcome(state="COMPLETED", exit=Exit(), ended_ns=self.world.clock.wall_ns)
                if step.state.outcome or self.collector.seal(step, outcome):
                    self.sealed = step.state
                    self.collector.close(step)
        except Crash:
            self.crash()
        self.busy = False

    def crash(self):
        if self.collector and not self.sealed:
            self.world.seen["collector crashes"] += 1
            self.end = self.step.writer.end if self.step else self.end
            self.collector = self.step = None
            self.world.clock.after(self.world.random() * 0.6, self.act, self.start)

    def start(self):
        world = self.world
        self.collector = Collector(world.disk, self, self.quota_bytes, self.segment_bytes)
        try:
            self.step = self.collector.recover(KEY)
        except (NotFound, Malformed):
            assert not self.opened, "the journal is gone"
            world.disk.files.clear()
            info = StepInfo(key=KEY, name="", task_count=len(world.nodes), started_ns=world.clock.wall_ns)
            try:
                self.step = self.collector.open(
                    info, [Placement(f"n{n}", (n,)) for n in range(info.task_count)]
                )
            except OSError:
                raise Crash from None
        if self.step.writer.end < self.end:
            assert world.damaged, "a crash cost acknowledged records"
            world.rewound = True
        self.opened = True
        self.step.viewers = len(world.viewers)
        self.step.pins.update((viewer.number, 0) for viewer in world.viewers if viewer.pinned)

    def receive(self, message, source):
        if self.collector:
            self.act(self.take, message, source)

    def take(self, message, source):
        writer, batch = self.step.writer, _INGEST.decode(message)
        known = self.step.state.sources[source]
        before = known.batches
        self.collector.receive(message, self.world.clock.wall_ns, f"n{source}")
        if known.batches != before and isinstance(batch, Batch):
            for frame in batch.frames:
                if isinstance(frame, Output):
                    pieces = self.stored[frame.stream]
                    assert not pieces or pieces[-1][1] <= frame.offset or self.world.damaged, "stored twice"
                    pieces.append((frame.offset, frame.offset + len(frame.data), writer.path, writer.end))
        # The first segment, the newest and what was in flight lie beyond the quota.
        slack = 5000 + len(self.world.nodes) * (limits.MOST_CREDIT_BYTES * 2)
        assert writer.size_bytes <= self.quota_bytes + slack, "the journal outgrew its quota"

    def hold(self, holder, position):
        if self.step and not self.sealed:
            self.act(self.collector.pin, self.step, holder, position)

    def tick(self):
        self.world.clock.after(0.5, self.tick)
        if self.sealed:
            self.publish(KEY.topic, bytes(wire.encode(Heartbeat(0, 0, live=False))))
        elif self.step:
            self.act(self.supervise)

    def supervise(self):
        world, step = self.world, self.step
        self.collector.tick(world.clock.wall_ns)
        for node in world.nodes:
            if world.damaged and not node.running:  # its last word may be gone, and it is silent for good
                world.doomed.add(node.source)
            if node.source in world.doomed and step.state.sources[node.source].open and not step.unwritten:
                self.collector.note(step, SourceLost(node.source, "silent"), world.clock.wall_ns)
        if step.over_quota:
            world.seen["stalls at the quota"] += 1
        if step.trouble:
            world.seen["stalls at a full disk"] += 1

    def reply(self, step, source, message):
        node = self.world.nodes[source]
        node.link.send(node.receive, message)

    def publish(self, topic, payload):
        for viewer in self.world.viewers:
            if viewer.subscriber and viewer.awake:
                viewer.link.send(viewer.receive, payload)

    def recorded(self, step, source, event):
        pass

    def polled(self, step, poll):
        pass


class Viewer:
    """Checks each item as it comes. One that leaves comes back from its cursor."""

    def __init__(self, world, number, *, pinned=False, tail_lines=None):
        self.world, self.number, self.pinned, self.tail_lines = world, number, pinned, tail_lines
        self.link = world.new_link()
        self.subscriber = None
        self.awake = True
        self.busy = self.finished = self.resumed = self.unfinished = False
        self.cursor = 0
        self.reached = defaultdict(int)
        self.cut = set()
        self.exits = Counter()

    @property
    def excused(self):
        """A cursor holds no stream sizes. They come from the records before it, which may be damaged."""
        return self.resumed and bool(self.world.damaged)

    def join(self):
        world = self.world
        if not world.hub.opened or self.busy:
            world.clock.after(0.3, self.join)
        elif not (self.finished or self.subscriber):
            self.busy = True
            reader, start = JournalReader(SlowFiles(world.disk, world.meanwhile), KEY), self.cursor
            if self.tail_lines is not None:
                start = find_tail(reader, self.tail_lines)
                self.reached.update(start.starts)
                world.seen["tails"] += 1
            self.subscriber = Subscriber(reader, start)
            self.busy = False
            self.read()

    def leave(self, seconds):
        if self.subscriber and self.tail_lines is None and not self.busy:
            self.world.seen["resumed viewers"] += 1
            self.subscriber, self.resumed = None, True
            self.world.clock.after(seconds, self.join)

    def stall(self, seconds):
        self.awake = False
        self.world.clock.after(seconds, setattr, self, "awake", True)

    def receive(self, payload):
        if self.subscriber and self.awake and not self.busy:
            if delivery := self.subscriber.offer(payload):
                self.check(delivery)
            self.read()

    def read(self):
        self.busy = True
        while self.subscriber and self.awake and (delivery := self.subscriber.take()):
            self.check(delivery)
            if self.world.random() < 0.02 and self.world.clock.now < CALM_SECONDS:
                self.busy = False
                self.leave(self.world.random())
                self.busy = True
        self.busy = False
        if self.pinned:
            self.link.send(self.world.hub.hold, self.number, self.cursor)

    def suspect_loss(self):
        if self.subscriber and not self.busy:
            self.subscriber.suspect_loss()
            self.read()

    def check(self, delivery):
        self.cursor = delivery.end
        for item in delivery.items:
            if isinstance(item, Output):
                start, end = self.reached[item.stream], item.offset + len(item.data)
                assert item.offset == start or self.excused, "bytes were lost or doubled"
                assert item.data == self.world.truth[item.stream][item.offset : end], "wrong bytes"
                self.reached[item.stream] = end
            elif isinstance(item, Gap):
                self.check_gap(item)
            elif isinstance(item, TaskExited):
                self.exits[item.task] += 1
            elif isinstance(item, Outcome | Unfinished):
                self.finished, self.subscriber = True, None
                self.unfinished = isinstance(item, Unfinished)

    def check_gap(self, gap):
        world = self.world
        world.seen[f"gaps by {gap.cause}"] += 1
        # A cursor into removed records cannot tell how far each stream had come.
        vague = self.resumed and (world.damaged or not self.pinned)
        assert gap.offset == self.reached[gap.stream] or vague, "a gap starts in the wrong place"
        if gap.size is None:
            assert gap.stream >> 1 in world.doomed or world.damaged, "a whole stream is called cut"
            self.cut.add(gap.stream)
            return
        assert gap.offset <= self.reached[gap.stream] or world.damaged, "bytes were lost before a gap"
        assert world.damaged or (gap.cause == "retention" and not self.pinned), f"needless {gap}"
        self.reached[gap.stream] = end = gap.offset + gap.size
        for first, last, path, record_end in world.hub.stored[gap.stream]:
            if first < end and last > gap.offset and not world.rewound:
                assert path not in world.disk.files or record_end in world.damaged, f"{gap} is readable"

    def check_end(self):
        world, final = self.world, self.world.hub.sealed
        assert world.rewound or not self.unfinished, "no outcome"
        for stream, data in world.truth.items():
            whole = self.reached[stream] == len(data)
            assert whole or stream in self.cut or self.excused, "an end is missing, unsaid"
            if not world.damaged and stream in final.streams:
                assert self.reached[stream] == final.streams[stream].size, "stored bytes were not shown"
        if self.tail_lines is None and not (world.damaged or self.resumed):
            assert self.exits == Counter(task for task, known in final.tasks.items() if known.exit)


class World:
    def __init__(self, seed, seen):
        self.rng = rng = random.Random(seed)
        self.random = rng.random
        self.seen = seen
        self.clock = Clock()
        self.disk = FaultyDisk(rng, self.peek)
        self.doomed = set()
        self.damaged = set()
        """The ends of damaged records."""
        self.rewound = False
        """Damage to the last record and a crash have made the journal shorter than a viewer knew it."""
        self.hub = Hub(self)
        count = rng.randint(1, 3)
        sizes = [int(self.random() * (2000 if stream & 1 else 12_000) / count) for stream in range(count * 2)]
        self.truth = {stream: rng.randbytes(size).translate(_LINES) for stream, size in enumerate(sizes)}
        self.nodes = [Node(self, source) for source in range(count)]
        self.viewers = [Viewer(self, 0), Viewer(self, 1, pinned=True), Viewer(self, 2, tail_lines=seed % 40)]
        del self.viewers[rng.randrange(3)]

    def new_link(self):
        return Link(self.clock, self.rng, CALM_SECONDS)

    def peek(self):
        """A viewer looks at the journal in the middle of a write."""
        self.rng.choice(self.viewers).suspect_loss()

    def meanwhile(self):
        """The world goes on between two reads of a viewer."""
        if self.random() < 0.03 and not self.hub.busy:
            for _ in range(self.rng.randrange(30)):
                self.clock.advance()

    def run(self):
        clock, rng = self.clock, self.rng
        self.disk.crash_rate = rng.choice((0, 0.01, 0.04))
        clock.after(CALM_SECONDS, setattr, self.disk, "crash_rate", 0)
        for viewer in self.viewers:
            clock.after(rng.choice((0, self.random() * CALM_SECONDS)), viewer.join)
        for _ in range(rng.randrange(6)):
            clock.after(self.random() ** 2 * CALM_SECONDS, self.strike, self.random() * 2)
        self.hub.act(self.hub.start)
        self.hub.tick()
        while not all(viewer.finished for viewer in self.viewers) or any(n.running for n in self.nodes):
            assert clock.now < LAST_SECONDS, "the step never ended"
            clock.advance()
        while not self.hub.sealed:
            assert clock.now < LAST_SECONDS, "the step never ended"
            clock.advance()
        for viewer in self.viewers:
            viewer.check_end()

    def strike(self, seconds):
        rng = self.rng
        fault = rng.choice(FAULTS)
        self.seen[fault] += 1
        if fault == "partitions":
            rng.choice(self.nodes + self.viewers).link.cut(seconds)
        elif fault == "kills":
            self.hub.crash()
        elif fault == "full disks":
            self.disk.free_bytes = rng.randrange(400)
            self.clock.after(seconds, setattr, self.disk, "free_bytes", float("inf"))
        elif fault == "stalled viewers":
            rng.choice(self.viewers).stall(seconds * 2)
        elif fault == "leaving viewers":
            rng.choice(self.viewers).leave(seconds)
        elif fault == "clock jumps":
            self.clock.wall_offset += rng.uniform(-1e6, 1e6)
        elif fault == "dead nodes":
            rng.choice(self.nodes).die()
        elif fault == "nodes given up":
            self.doomed.add(rng.choice(self.nodes).source)
        else:
            self.damage()

    def damage(self):
        """Flips a bit in a record of output."""
        pieces = [piece for each in self.hub.stored.values() for piece in each if piece[2] in self.disk.files]
        if pieces and not self.rewound:
            _, _, path, end = self.rng.choice(pieces)
            offset = Segment(int(path[-20:-4], 16)).offset(end) - self.rng.randint(1, 50)
            self.disk.files[path][offset] ^= 1 << self.rng.randrange(8)
            self.damaged.add(end)


FAULTS = ("partitions", "kills", "full disks", "stalled viewers") * 3 + (
    "leaving viewers",
    "clock jumps",
    "dead nodes",
    "nodes given up",
    "damaged records",
)


def simulate(seeds):
    """Returns how often each kind of trouble came up."""
    seen = Counter()
    with small_limits():
        for seed in seeds:
            try:
                World(seed, seen).run()
            except Exception as error:
                raise AssertionError(f"seed {seed}: {error!r}") from error
    return seen


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for kind, times in sorted(simulate(range(first, first + count)).items()):
        print(f"{times:9,} {kind}")
    print(f"{count:,} seeds passed in {time.process_time():.0f} s of CPU")
