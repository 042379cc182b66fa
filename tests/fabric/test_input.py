import random

from stepwire.fabric.input import InputBuffer, InputSender
from stepwire.schemas import limits
from stepwire.schemas.ids import StepKey
from tests.simulation.fakes import Clock, Link

KEY = StepKey(3, 0)


class Pipeline:
    """One sender, and nodes with two tasks each, some of which stop reading early."""

    def __init__(self, rng):
        self.rng, self.clock = rng, Clock()
        self.data = rng.randbytes(rng.choice((0, 1, 300, 3000)))
        sources = range(rng.randint(1, 3))
        self.sender = InputSender(KEY, 9, sources, 0)
        self.buffers = [InputBuffer(KEY, each, (each * 2, each * 2 + 1)) for each in sources]
        self.links = [Link(self.clock, rng, 20) for _ in sources]
        self.wanted = [rng.choice((10**6, 10**6, rng.randrange(2000))) for _ in range(len(sources) * 2)]
        self.got = [b""] * len(self.wanted)
        self.reading = set(range(len(self.wanted)))

    def turn(self):
        sender, rng = self.sender, self.rng
        self.clock.after(rng.random() * 0.2, self.turn)
        if self.clock.now < 10 and rng.random() < 0.03:
            rng.choice(self.links).cut(rng.random() * 2)
        if room := sender.room():
            chunk = self.data[sender.size : sender.size + rng.randint(1, room)]
            sender.write(chunk) if chunk else sender.end()
        for input_chunk in sender.outgoing(self.clock.now):
            for link, buffer in zip(self.links, self.buffers, strict=True):
                link.send(buffer.receive, input_chunk)
        for task in sorted(self.reading):
            self.read(task, self.buffers[task // 2])
        for link, buffer in zip(self.links, self.buffers, strict=True):
            for receipt in buffer.outgoing():
                link.send(sender.receive, receipt)

    def read(self, task, buffer):
        assert self.sender.size - len(self.got[task]) <= limits.INPUT_WINDOW_BYTES, "beyond the window"
        size = min(self.rng.randrange(150), self.wanted[task] - len(self.got[task]))
        chunk, start = buffer.unread(task) or (b"", 0)
        piece = bytes(chunk[start : start + size])
        self.got[task] += piece
        buffer.advance(task, len(piece))
        if buffer.at_end(task) or len(self.got[task]) == self.wanted[task]:
            buffer.close(task)
            self.reading.remove(task)


def test_each_task_reads_the_input_once_and_in_order_over_a_lossy_link(monkeypatch):
    monkeypatch.setattr(limits, "INPUT_WINDOW_BYTES", 800)
    for seed in range(400):
        pipeline = Pipeline(random.Random(seed))
        pipeline.turn()
        while pipeline.reading or not pipeline.sender.closed:
            assert pipeline.clock.now < 200, f"seed {seed} hangs"
            pipeline.clock.advance()
        assert pipeline.got == [pipeline.data[:size] for size in pipeline.wanted], seed
