"""Random journals in memory, with a plain record of what went in."""

from stepwire.fabric.journal import ledger
from stepwire.fabric.journal.writer import JournalWriter
from stepwire.fabric.subscriber import Subscriber
from stepwire.schemas import wire
from stepwire.schemas.frames import Batch, Exit, Output
from stepwire.schemas.ids import StepKey
from stepwire.schemas.steps import Outcome, Placement, StepInfo
from tests.simulation.fakes import MemoryDisk

KEY = StepKey(3, 0)
INFO = StepInfo(key=KEY, name="random", task_count=2, started_ns=1)
PLACEMENTS = [Placement("n1", (0, 1))]


class RandomJournal:
    def __init__(self, rng, batches):
        self.disk = MemoryDisk()
        self.streams = dict.fromkeys(range(4), b"")
        self.records = []
        """Path, position, end and frames."""
        writer = JournalWriter(self.disk, ledger.first_state(INFO, PLACEMENTS), 600)
        writer.begin(1)
        alphabet = rng.choice((b"\n", b"a\n", b"abcdefgh\xff\n", b"x" * 90 + b"\n"))
        for number in range(1, batches + 1):
            frames = []
            for stream in rng.choices(range(4), k=rng.randint(1, 3)):
                data = bytes(rng.choices(alphabet, k=rng.randint(1, 40)))
                frames.append(Output(stream, len(self.streams[stream]), number, memoryview(data)))
                self.streams[stream] += data
            batch = Batch(KEY, 0, number, frames)
            body = wire.pack(batch)
            size = len(writer.append(batch, body, number)) + len(body)
            self.records.append((writer.path, writer.end - size, writer.end, frames))
        self.end_of_output = writer.end
        writer.seal(Outcome(state="COMPLETED", exit=Exit(), ended_ns=batches))


def items(reader, start=0):
    subscriber = Subscriber(reader, start)
    subscriber.abandon()
    return [item for delivery in iter(subscriber.take, None) for item in delivery.items]


def shown(found):
    streams = {}
    for item in found:
        if isinstance(item, Output):
            streams[item.stream] = streams.get(item.stream, b"") + item.data
    return streams
