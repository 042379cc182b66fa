"""The loop of a publishing process, whoever starts the tasks: a stepd, Slurm, or another launcher."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from stepwire.daemons.host import processes
from stepwire.daemons.node.pipes import OutputPipes
from stepwire.daemons.node.usage.reporter import UsageReporter
from stepwire.daemons.node.workers import Workers
from stepwire.fabric.net import sockets
from stepwire.fabric.net.sockets import POLLIN, POLLOUT
from stepwire.fabric.net.uplink import Uplink
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits
from stepwire.schemas.contact import Contact
from stepwire.schemas.frames import Exit, SourceJoined, TaskExited, WorkerChanged
from stepwire.schemas.ids import STDERR, STDOUT, StepKey, task_stream
from stepwire.schemas.messages import (
    Abandon,
    ClaimFiles,
    FileClaims,
    FromHub,
    InputChunk,
    JoinStep,
    Order,
    Probe,
    ProbeAnswer,
)

if TYPE_CHECKING:
    from stepwire.daemons.node.probe import Prober

_PROBES_AT_ONCE = 4


class FileReader(Protocol):
    """Publishes what comes from elsewhere than the pipes, as a Forwarder or a ScriptOutput does."""

    @property
    def finished(self) -> bool: ...

    @property
    def wake_fd(self) -> int | None:
        """Becomes readable when `pump` has work before the deadline."""

    def deadline(self, may_read: bool) -> float: ...

    def pump(self, publisher: Publisher, send: Callable[[ClaimFiles], None], now: float) -> None: ...

    def receive(self, claims: FileClaims) -> None: ...

    def finish(self) -> None: ...


class Source:
    def __init__(
        self,
        contact: Contact,
        step: StepKey,
        index: int,
        node: str,
        tasks: Sequence[int],
        files: Sequence[FileReader],
        *,
        publisher: Publisher | None = None,
        join: JoinStep | None = None,
    ) -> None:
        self.publisher = publisher or Publisher(step, index, time.monotonic())
        self.uplink = Uplink(contact, self.publisher, time.monotonic(), join)
        self.pipes = OutputPipes(self.publisher)
        self.pids: dict[int, int] = {}
        """The process of each task that runs."""
        self.readers: dict[int, Callable[[], None]] = {}
        self.writers: dict[int, Callable[[], None]] = {}
        self.on_order: Callable[[Order], None] = lambda order: None
        self.on_input: Callable[[InputChunk], None] = lambda input_chunk: None
        self.is_kept_waiting: Callable[[int], bool] = self._waits_for_credit
        """Whether a task waits for its output to be taken."""
        self.abandoned = False
        self._files = files
        self._finishing = self._finished = False
        self._probes: list[threading.Thread] = []
        self._prober: Prober | None = None
        self._answers: list[ProbeAnswer] = []
        self._answered, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.readers[self._answered] = self._send_answers
        self.workers = Workers(self.pipes, self.readers, lambda: self.pids, self._tell_of_worker)
        self.usage = UsageReporter(self.publisher, lambda: self.pids, self._wake_up)
        if tasks:  # a helper step's node has joined long ago, and its silence counts from then
            self.publisher.add(SourceJoined(node, list(tasks), time.time_ns()))

    @property
    def done(self) -> bool:
        """Everything is in the journal, or nothing more can get there."""
        return self.publisher.settled if self.pipes.publishing else self._finishing and not self.pipes.fds

    def silent_seconds(self) -> float:
        return self.publisher.unanswered_seconds(time.monotonic())

    def task_exited(self, task: int, exit: Exit) -> None:
        self.forget_task(task, exit)
        self.pipes.task_exited(task, TaskExited(task, exit, time.time_ns()))

    def forget_task(self, task: int, exit: Exit | None) -> None:
        if exit and exit.failed:
            self.usage.hurry(failed=True)
        if task in self.pids:
            self.usage.process_ended(self.pids[task])
            del self.pids[task]

    def finish(self) -> None:
        """No task is left: drain the pipes and the files, then say so."""
        self._finishing = True
        self.pipes.finish()
        self.usage.finish()
        for reader in self._files:
            reader.finish()

    def stop_publishing(self) -> None:
        """From here on the pipes are read only to be written through, and never hold a task up."""
        self.pipes.publishing = False
        self._files = ()

    def keep_alive(self) -> None:
        """For a caller that is stuck within a turn. Orders wait, since the hub repeats them."""
        if self.pipes.publishing:
            self.uplink.flush(time.monotonic())
            self.abandoned |= any(isinstance(each, Abandon) for each in self.uplink.receive())

    def turn(self, deadline: float = float("inf")) -> None:
        """Waits for something to happen, at most until the deadline, and deals with it."""
        uplink, pipes = self.uplink, self.pipes
        now = time.monotonic()
        watched: list[tuple[object, int]] = [(fd, POLLIN) for fd in self.readers]
        if self.writers:
            watched += [(fd, POLLOUT) for fd in self.writers]
        room = limits.FRAME_BYTES
        if pipes.publishing:
            self._flush(now)
            room = self.publisher.room(now, paced=not pipes.draining)
            deadline = min(deadline, self.publisher.deadline(now), self.usage.deadline)
        if room > 0:
            watched += [(fd, POLLIN) for fd in pipes.fds]
            deadline = now if pipes.draining else min(deadline, pipes.deadline)
        for reader in self._files:
            deadline = min(deadline, reader.deadline(room > 0))
            if room > 0 and reader.wake_fd is not None:
                watched.append((reader.wake_fd, POLLIN))
        watched.append((uplink.socket, POLLIN))
        ready = sockets.wait(watched, deadline - now)
        if room > 0:
            pipes.pump(ready, room)
        now = time.monotonic()
        for reader in self._files:
            reader.pump(self.publisher, uplink.send, now)
        if pipes.publishing:
            self._flush(now)  # first, as the frames point into the pipes' buffer and a viewer waits
        for each in ready:
            if not isinstance(each, int):
                for message in uplink.receive():
                    self._handle(message)
            elif callback := self.readers.get(each) or self.writers.get(each):
                callback()

    def _waits_for_credit(self, task: int) -> bool:
        return self.publisher.blocked and self.pipes.has_unread(task)

    def _tell_of_worker(self, news: WorkerChanged) -> None:
        if self.pipes.publishing and not self._finished:
            self.publisher.add(news)

    def _flush(self, now: float) -> None:
        has_reported = self.usage.pump(now)
        if self._finishing and not self._finished and not self.pipes.fds and has_reported:
            if all(reader.finished for reader in self._files):
                self._finished = True
                self.publisher.finish()
        self.uplink.flush(now)

    def _handle(self, message: FromHub) -> None:
        if isinstance(message, InputChunk):
            self.on_input(message)
        elif isinstance(message, Order):
            self._obey(message)
        elif isinstance(message, FileClaims):
            for reader in self._files:
                reader.receive(message)
        elif isinstance(message, Probe):
            self._probe(message)
        elif isinstance(message, Abandon):
            self.abandoned = True

    def _obey(self, order: Order) -> None:
        if order.number and order.number <= self.publisher.last_order:
            return
        self.publisher.last_order = order.number or self.publisher.last_order
        if order.action in ("close_stdout", "close_stderr"):
            self.pipes.close_channel(STDOUT if order.action == "close_stdout" else STDERR)
        else:
            self.on_order(order)

    def _probe(self, probe: Probe) -> None:
        try:
            from stepwire.daemons.node.probe import Prober

            self._prober = prober = self._prober or Prober()
        except (ImportError, OSError):
            return  # the package is being replaced, which must not cost the step its publisher
        if probe.stacks:
            self.usage.hurry()
        roots = dict(self.pids)
        kept_waiting = set(filter(self.is_kept_waiting, roots))

        def run() -> None:
            tasks = prober.probe(
                roots,
                stacks=probe.stacks,
                may_pause=probe.asked,
                kept_waiting=kept_waiting,
                ignored=[os.getpid()],
                output_bytes=self._output_bytes,
                ras_task=probe.ras_task if probe.stacks else None,
            )
            self._answers.append(ProbeAnswer(probe.step, self.publisher.source, probe.token, tasks))
            self._wake_up()

        self._probes = [thread for thread in self._probes if thread.is_alive()]
        if len(self._probes) < _PROBES_AT_ONCE:
            self._probes.append(threading.Thread(target=run, daemon=True))
            self._probes[-1].start()

    def _output_bytes(self, task: int) -> int:
        return sum(self.publisher.size(task_stream(task, channel)) for channel in (STDOUT, STDERR))

    def _wake_up(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wake, b".")

    def _send_answers(self) -> None:
        processes.read_available(self._answered)
        while self._answers:
            self.uplink.send(self._answers.pop())
