"""The one publisher on a node of a real Slurm's step. published_task.sh starts it.

It is not the tasks' parent, and they do not depend on it: see guard.sh.
"""

import os
import signal
import sys
import time
from contextlib import suppress

from msgspec.structs import replace

from stepwire.daemons import processes
from stepwire.daemons.node.source import FileReader, Source
from stepwire.daemons.slurm import slurm_path
from stepwire.daemons.slurm.guarded_task import GuardedTask
from stepwire.daemons.slurm.link import LINK_VARIABLE, NodeLink, from_text
from stepwire.fabric.disk import list_folder, remove_file
from stepwire.fabric.diverting import DivertingPublisher
from stepwire.schemas.contact import Contact
from stepwire.schemas.frames import Exit, TaskExited
from stepwire.schemas.ids import STDERR, STDOUT, task_stream
from stepwire.schemas.messages import Fed, Feed, JoinStep, Order
from stepwire.schemas.wire import Codec

_CHECK_SECONDS = 0.5
_LAST_WORDS_SECONDS = 0.3
"""How long Slurm's news of a task's end may wait for that task's output, while other tasks run on."""


class _Diversion:
    """Sends batches through a task's stdout as Slurm made it, without ever blocking."""

    def __init__(self, source: Source, publisher: DivertingPublisher, identity: str) -> None:
        self._source = source
        self._publisher = publisher
        self._identity: str | None = identity
        self._pending = bytearray()
        self.fd: int | None = None

    def pump(self) -> None:
        publisher = self._publisher
        if self.fd is None or not (publisher.diverted or self._pending):
            return
        if self._identity:
            why: slurm_path.Why = "stalled" if publisher.answered else "unreachable"
            self._pending += slurm_path.hello_packet(why, self._identity)
            self._identity = None
        while publisher.diverted:
            self._pending += slurm_path.batch_packet(publisher.diverted.pop(0))
        try:
            del self._pending[: os.write(self.fd, self._pending)]
        except BlockingIOError:
            pass
        except OSError:
            self._pending.clear()
        publisher.diversion_full = bool(self._pending)
        self._source.writers.pop(self.fd, None)
        if self._pending:
            self._source.writers[self.fd] = self.pump


class NodePublisher:
    def __init__(self, folder: str, link: NodeLink, identity: str) -> None:
        self._folder = folder
        self._link = link
        self._identity = identity
        self._starter: int | None = os.getppid()
        join = slurm_path.parse_identity(link.launch, identity)
        self._publisher = DivertingPublisher(
            join.step, join.source, time.monotonic(), lossless=not link.mirrored
        )
        self._source = source = Source(
            _contact(link, join),
            join.step,
            join.source,
            join.node,
            join.tasks,
            _file_readers(link, join),
            publisher=self._publisher,
            join=join,
        )
        self._diversion = _Diversion(source, self._publisher, identity)
        self._expected = set(join.tasks)
        """Those that have neither started nor ended."""
        self._tasks: dict[int, GuardedTask] = {}
        self._ended: dict[int, tuple[float, int | None]] = {}
        """Tasks whose shell waits: until when, and for which batch."""
        self._stepd = 0
        self._kill_at = float("inf")
        self._requests = os.open(f"{folder}/requests", os.O_RDWR | os.O_NONBLOCK)
        self._unfinished_request = b""
        source.readers[self._requests] = self._serve
        source.on_order = self._obey
        source.on_feed = self._refuse_input
        source.pipes.on_close = lambda stream: self._tasks[stream >> 1].close_channel(stream & 1)
        if link.mirrored:
            source.pipes.mirror = lambda stream, data: self._tasks[stream >> 1].mirror(stream & 1, data)

    def run(self) -> None:
        source, publisher, timer, check_at = self._source, self._publisher, processes.ResumeTimer(), 0.0
        while not (source.done and publisher.delivered):
            now = time.monotonic()
            if now >= check_at:
                check_at = now + _CHECK_SECONDS
                timer.postpone()
                self._check(now)
            source.turn(min(check_at, self._release_ended(now)))
            if self._link.mirrored:
                publisher.diverted.clear()
            self._diversion.pump()
        for task in self._tasks.values():
            task.dismiss_guard()
        self._dismiss_starter()
        # The last task's shell goes on as we exit. If we stayed, Slurm would spend a second on killing us.
        for name in list_folder(self._folder):
            remove_file(f"{self._folder}/{name}")
        os.rmdir(self._folder)

    def _serve(self) -> None:
        text = self._unfinished_request + processes.read_available(self._requests)
        *lines, self._unfinished_request = text.split(b"\n")
        for what, *numbers in map(bytes.split, lines):
            task, value, signal_number = map(int, numbers)
            if what == b"start":
                self._start(task, value)
            else:
                self._end(task, Exit(signal=signal_number) if signal_number else Exit(code=value))
        if not self._expected:
            self._dismiss_starter()

    def _start(self, number: int, pid: int) -> None:
        self._expected.discard(number)
        self._stepd = self._stepd or int((processes.stat_fields(pid) or [b"", b"0"])[1])
        task = self._tasks[number] = GuardedTask(f"{self._folder}/{number}", pid)
        if self._diversion.fd is None and not self._link.mirrored:
            self._diversion.fd = task.open_slurms(STDOUT, os.O_NONBLOCK)
        marks = slurm_path.plain_marks("killed", self._identity) if not self._link.mirrored else (b"", b"")
        pipes = task.start(marks, mirrored=self._link.mirrored)
        for channel, fd in zip((STDOUT, STDERR), pipes, strict=True):
            self._source.pipes.add(task_stream(number, channel), fd)
        self._source.pids[number] = pid

    def _end(self, number: int, exit: Exit | None) -> None:
        """Without `exit`, srun has Slurm's word for it."""
        self._expected.discard(number)
        if self._source.pids.pop(number, None) is not None:
            self._tasks[number].close_terminal()
            self._source.pipes.task_exited(number, exit and TaskExited(number, exit, time.time_ns()))
            self._ended[number] = time.monotonic() + _LAST_WORDS_SECONDS, None
        if not (self._expected or self._source.pids):
            self._ended.clear()
            self._publisher.ending = True
            self._source.finish()

    def _release_ended(self, now: float) -> float:
        """Slurm must hear of each end soon, for -K and -W. Returns when to call again."""
        publisher, released = self._publisher, []
        for number, (deadline, batch) in self._ended.items():
            if batch is None and not self._source.pipes.exit_pending(number):
                self._ended[number] = deadline, (batch := publisher.ask_for_receipt())
            if now >= deadline or (batch is not None and publisher.has_passed_on(batch)):
                released.append(number)
        for number in released:
            del self._ended[number]
            self._tasks[number].release_shell()
        return min((deadline for deadline, _ in self._ended.values()), default=float("inf"))

    def _check(self, now: float) -> None:
        """For shells that were killed. Without cgroups, nothing else would end this process."""
        self._serve()
        for number in [number for number in self._source.pids if not self._tasks[number].runs()]:
            self._end(number, None)
        if self._expected and self._stepd:
            # All of a node's tasks are forked before any of them starts.
            others = set(processes.process_tree().get(self._stepd, ()))
            if not processes.family(others - {task.shell for task in self._tasks.values()}, {}):
                for number in list(self._expected):
                    self._end(number, None)
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)

    def _dismiss_starter(self) -> None:
        """The shell that would answer the tasks in our place."""
        if self._starter == os.getppid():
            processes.signal_all([self._starter], signal.SIGKILL)
        self._starter = None

    def _obey(self, order: Order) -> None:
        if order.action == "terminate":
            self._kill_at = min(self._kill_at, time.monotonic() + order.grace_seconds)
        if order.action != "resize":
            self._signal(order.signal)

    def _signal(self, number: int) -> None:
        """Spares the shells, so that each can still report how its task ended."""
        shells = {pid for task, pid in self._source.pids.items() if self._tasks[task].runs()}
        processes.signal_all(processes.family(shells) - shells, number)

    def _refuse_input(self, feed: Feed) -> None:
        """Input is Slurm's to carry."""
        self._source.uplink.send(Fed(feed.step, self._publisher.source, feed.feeder, 0, closed=True))


def _contact(link: NodeLink, join: JoinStep) -> Contact:
    """An address is the user's choice. For a host name, the address that Slurm itself uses is safer."""
    if link.local_contact and link.collector_node == join.node:
        if os.path.exists(link.local_contact.control.removeprefix("ipc://")):
            return link.local_contact
    contact, address = link.contact, os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
    if not (link.listens_everywhere and address.replace(".", "").isdecimal()):
        return contact
    control, ingest, feed = (
        f"tcp://{address}:{each.rpartition(':')[2]}"
        for each in (contact.control, contact.ingest, contact.feed)
    )
    return replace(contact, control=control, ingest=ingest, feed=feed)


def _file_readers(link: NodeLink, join: JoinStep) -> list[FileReader]:
    if not link.forwarding:
        return []
    from stepwire.daemons.node.forwarder import Forwarder

    return [Forwarder(link.forwarding, join.step.job, os.environb, os.fsdecode(link.home))]


def main() -> None:
    """Arguments: the folder with the tasks' pipes, and the node's place in the step."""
    folder, identity = sys.argv[1:]
    processes.ignore_signals()
    processes.close_descriptors()
    os.setsid()
    processes.raise_file_limit()
    processes.use_all_cpus()
    if not os.path.exists(f"{folder}/off"):  # the tasks have waited in vain, and run without us
        link = Codec[NodeLink](NodeLink).decode(from_text(os.environ[LINK_VARIABLE]))
        with suppress(FileNotFoundError):  # a cleaner of /tmp has taken the folder
            NodePublisher(folder, link, identity).run()
    os._exit(0)
