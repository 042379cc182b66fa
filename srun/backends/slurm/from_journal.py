"""The output that srun reads from its collector's node-local journal."""

import time
from collections.abc import Callable
from contextlib import suppress

import zmq

from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.net import sockets
from stepwire.fabric.subscriber import Delivery, Subscriber
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.steps import StepState
from stepwire.srun.backends.slurm.attended_step import AttendedStep
from stepwire.srun.backends.slurm.real_srun import Launched

_CATCH_UP_BYTES = limits.MIB


class FromJournal:
    def __init__(self, launched: Launched, step: AttendedStep, *, successor: bool) -> None:
        self.feed: sockets.Socket | None = None
        self._launched = launched
        self._step = step
        self._successor = successor
        self._subscriber: Subscriber | None = None

    @property
    def behind(self) -> bool:
        return bool(self._subscriber and self._subscriber.behind)

    @property
    def held_up(self) -> bool:
        beat = self._subscriber and self._subscriber.heartbeat
        return self.behind or bool(beat and beat.stalled)

    @property
    def finished(self) -> bool:
        return self._subscriber is None or self._subscriber.finished

    def all_exits(self) -> dict[int, Exit]:
        """Empty unless every task has ended."""
        self.catch_up(lambda delivery: False)
        if self._subscriber is None:
            return {}
        state = self._subscriber.state
        exits = {task: known.exit for task, known in state.tasks.items() if known.exit}
        return exits if len(exits) == state.info.task_count else {}

    def suspect_loss(self) -> None:
        if self._subscriber:
            self._subscriber.suspect_loss()

    def read_some(self) -> None:
        if self._subscriber and self._subscriber.behind:
            stop = self._subscriber.position + _CATCH_UP_BYTES
            self._read_journal(lambda delivery: delivery.end >= stop)

    def subscribe(self) -> None:
        key = self._step.reporter.news.step
        if key is None or self.feed is not None:
            return
        folder = self._launched.folder
        try:
            reader = JournalReader(LocalDisk(folder.spool), key)
            first = reader.state_at(0)[0]
            self._step.begin(first.info, len(first.sources))
            start = 0
            if self._successor:
                reached = self._step.written_position, self._step.output.shown_position(key)
                known = [position for position in reached if position is not None]
                start = max(known) if known else reader.state_at()[1]
                self._resume(reader.state_at(start)[0])
            self._subscriber, self._step.position = Subscriber(reader, start), start
        except StepwireError:
            return
        self.feed, _ = sockets.connect(zmq.SUB, folder.contact.feed, folder.contact)
        self.feed.set(zmq.SUBSCRIBE, key.topic)

    def take_publications(self) -> None:
        assert self.feed is not None
        for _ in range(128):
            if (frame := sockets.receive(self.feed)) is None or self._subscriber is None:
                return
            payload = frame.buffer[len(self._subscriber.key.topic) :]
            with suppress(StepwireError):
                if delivery := self._subscriber.offer(payload):
                    self._take_delivery(delivery)

    def catch_up(self, enough: Callable[[Delivery], bool]) -> None:
        self._step.reporter.receive(time.monotonic())
        self.subscribe()
        if self._subscriber:
            self._subscriber.suspect_loss()
            self._read_journal(enough)

    def _resume(self, state: StepState) -> None:
        assert self._step.merge
        self._step.merge.state = state
        self._step.endings.exits |= {task: known.exit for task, known in state.tasks.items() if known.exit}
        for source, known in enumerate(state.sources):
            if known.joined_ns and not (known.batches and self._launched.route.published):
                self._step.reporter.unpublished.add(source)

    def _read_journal(self, enough: Callable[[Delivery], bool]) -> None:
        try:
            while self._subscriber and (delivery := self._subscriber.take()):
                self._take_delivery(delivery)
                if enough(delivery):
                    return
        except StepwireError:
            self._subscriber = None  # its folder is gone, and the nodes will turn to Slurm's path

    def _take_delivery(self, delivery: Delivery) -> None:
        assert self._subscriber
        self._step.position = self._subscriber.position
        if delivery.items:
            self._step.show_new(delivery.source, delivery.items, delivery.time_ns)
