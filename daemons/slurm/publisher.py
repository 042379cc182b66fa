"""The one publisher on a node of a real Slurm's step. The tasks' parents start it, and can do without it."""

import os
import select
import socket
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.forks import Line
from stepwire.daemons.node.echo import Echo
from stepwire.daemons.node.kill_timer import KillTimer
from stepwire.daemons.node.source import FileReader, Source
from stepwire.daemons.slurm.link import LINK_VARIABLE, NodeLink, from_text
from stepwire.daemons.slurm.marks import hello_packet
from stepwire.daemons.slurm.slurm_path import batch_packet, parse_identity
from stepwire.daemons.slurm.task_parent import EXIT, EXIT_LAST, HANG_UP, RUN, STAY
from stepwire.daemons.slurm.typed_input import TypedInput
from stepwire.fabric.diverting import PATIENCE_SECONDS, DivertingPublisher
from stepwire.fabric.journal.disk import remove_file, write_all
from stepwire.schemas.contact import Contact
from stepwire.schemas.frames import Exit, TaskExited
from stepwire.schemas.ids import STDERR, STDOUT, task_stream
from stepwire.schemas.messages import InputChunk, JoinStep
from stepwire.schemas.wire import Codec

if TYPE_CHECKING:
    from stepwire.daemons.slurm.unread_input import UnreadInput

_CHECK_SECONDS = 0.5
_GATHER_SECONDS = 2.0
"""How long a node's tasks wait for one that is late."""
_LAST_WORDS_SECONDS = 0.3
"""How long Slurm's news of a task's end may wait for that task's output, while other tasks run on."""


class _Diversion:
    """Sends batches through a task's stdout as Slurm made it, without ever blocking."""

    def __init__(self, source: Source, publisher: DivertingPublisher, identity: str, fd: int) -> None:
        self._source = source
        self._publisher = publisher
        self._identity: str | None = identity
        self._pending = bytearray()
        self._fd = fd
        self._waiter = select.poll()
        self._waiter.register(fd, select.POLLOUT)

    def pump(self) -> None:
        publisher = self._publisher
        if not (publisher.diverted or self._pending):
            return
        if self._identity:
            self._pending += hello_packet("stalled" if publisher.answered else "unreachable", self._identity)
            self._identity = None
        self._pending += b"".join(map(batch_packet, publisher.diverted))
        publisher.diverted.clear()
        try:
            # The task's parent shares the descriptor's flags, so it stays blocking, and gets what fits.
            while self._pending and self._waiter.poll(0):
                del self._pending[: os.write(self._fd, self._pending[: select.PIPE_BUF])]
        except OSError:
            self._pending.clear()
        publisher.diversion_full = bool(self._pending)
        self._source.writers.pop(self._fd, None)
        if self._pending:
            self._source.writers[self._fd] = self.pump


class _ServedTask:
    def __init__(self, link: socket.socket, slurms: list[int]) -> None:
        """`slurms` are the stdout and stderr that Slurm has made for it."""
        self.link = link
        self.slurms = slurms
        self._echoes: dict[int, Echo | None] = {}

    def tell(self, word: bytes) -> None:
        with suppress(OSError):
            self.link.send(word)

    def mirror(self, channel: int, data: memoryview) -> bool:
        """False once nothing reads that any more. Any other failure is that of Slurm's file."""
        if channel not in self._echoes:
            self._echoes[channel] = Echo.for_descriptor(self.slurms[channel], os.environ)
        if echo := self._echoes[channel]:
            echo.note([data])
        try:
            write_all(self.slurms[channel], [data])
        except OSError as error:
            return not isinstance(error, BrokenPipeError)
        return True


class NodePublisher:
    def __init__(
        self, listener: socket.socket, address: str, link: NodeLink, identity: str, stepd: int
    ) -> None:
        self._listener = listener
        self._address = address
        self._link = link
        self._identity = identity
        join = parse_identity(link.launch, identity)
        self._publisher = DivertingPublisher(
            join.step, join.source, time.monotonic(), lossless=not link.mirrored
        )
        self._source = source = Source(
            contact_from(link, join.node),
            join.step,
            join.source,
            join.node,
            join.tasks,
            _file_readers(link, join),
            publisher=self._publisher,
            join=join,
        )
        self._diversion: _Diversion | None = None
        self._expected = set(join.tasks)
        """Those that have not come yet."""
        self._arrived: list[socket.socket] = []
        self._gather_until = time.monotonic() + _GATHER_SECONDS
        self._tasks: dict[int, _ServedTask] = {}
        self._ended: dict[int, tuple[float, int | None]] = {}
        """Tasks whose parent waits: until when, and for which batch."""
        self._last_exit: TaskExited | None = None
        self._has_peers = join.source_count > 1
        self._may_lead = link.tasks_may_leave_group and len(join.tasks) == 1  # several share one group
        self._unread: UnreadInput | None = None
        if link.holds_tasks and join.task_count > 1:
            from stepwire.daemons.slurm import unread_input

            self._unread = unread_input.UnreadInput(source.readers)
        self._typed = TypedInput(join.step, join.source, join.tasks)
        self._stepd = stepd
        self._killer = KillTimer(self._task_processes)
        source.readers[listener.fileno()] = self._accept
        source.on_order = lambda order: self._killer.obey(order, time.monotonic())
        source.on_input = self._type
        source.pipes.on_close = lambda stream: self._tasks[stream >> 1].tell(b"%d" % (stream & 1))
        if link.mirrored:
            source.pipes.mirror = lambda stream, data: self._tasks[stream >> 1].mirror(stream & 1, data)

    def run(self) -> None:
        source, publisher, timer = self._source, self._publisher, processes.ResumeTimer()
        check_at = time.monotonic() + _CHECK_SECONDS
        while not (source.done and publisher.delivered):
            now = time.monotonic()
            if now >= check_at:
                check_at = now + _CHECK_SECONDS
                timer.postpone()
                self._check(now)
            source.turn(min(check_at, self._release_ended(now)))
            if self._diversion:
                self._diversion.pump()
            else:
                publisher.diverted.clear()
        if self._unread and self._has_peers and self._last_exit and self._last_exit.task in self._ended:
            self._hold_node(self._unread, self._last_exit)
        for number in self._ended:
            self._tasks[number].tell(EXIT_LAST)

    def _hold_node(self, unread: "UnreadInput", last: TaskExited) -> None:
        """By its last task's parent, at most until the input or all tasks have ended."""
        source = self._source
        for number in self._ended.keys() - {last.task}:
            del self._ended[number]
            self._tasks[number].tell(EXIT)
        stay = unread.stay_after(last.exit.failed, self._link)
        began = heard_at = reassure_at = time.monotonic()
        while not (source.abandoned or unread.ended):
            now = time.monotonic()
            if not self._publisher.diverting and source.silent_seconds() <= PATIENCE_SECONDS:
                heard_at = now
            if stay.is_over(now - began, now - heard_at, flowing=unread.flowing):
                return
            if now >= reassure_at:
                reassure_at = now + _CHECK_SECONDS
                with suppress(OSError):
                    self._tasks[last.task].link.send(STAY, socket.MSG_DONTWAIT)
            source.turn(reassure_at)
        if unread.flowing and not unread.ended:
            self._tasks[last.task].tell(HANG_UP)
            unread.hang_up([fd for task in self._tasks.values() for fd in task.slurms])

    def _accept(self) -> None:
        self._arrived.append(self._listener.accept()[0])
        self._admit(time.monotonic())

    def _admit(self, now: float) -> None:
        """All at once: a parent is named `python` until it comes, and a task may begin with `pkill`."""
        if len(self._arrived) >= len(self._expected) or now >= self._gather_until:
            self._source.readers.update({link.fileno(): partial(self._start, link) for link in self._arrived})
            self._arrived.clear()

    def _start(self, link: socket.socket) -> None:
        del self._source.readers[link.fileno()]
        try:
            hello, fds, _, _ = socket.recv_fds(link, 64, 5)
            number, parent = map(int, hello.split())
            link.send(b"%b %d %d" % (RUN, os.getpid(), self._may_lead))
        except (OSError, ValueError):  # its parent has been killed, or has waited in vain
            return
        self._tasks[number] = _ServedTask(link, fds[2:4])
        self._typed.add(number, f"/proc/self/fd/{fds[4]}")
        if self._unread:
            self._unread.add(number, fds[4])
        else:
            os.close(fds[4])
        if self._diversion is None and not self._link.mirrored:
            self._diversion = _Diversion(self._source, self._publisher, self._identity, fds[2])
        for channel in (STDOUT, STDERR):
            self._source.pipes.add(task_stream(number, channel), fds[channel])
        self._source.pids[number] = parent
        self._source.readers[link.fileno()] = partial(self._end, number)
        self._expect_no_more({number})

    def _expect_no_more(self, numbers: set[int]) -> None:
        self._expected -= numbers
        if not self._expected:
            self._source.readers.pop(self._listener.fileno(), None)
            remove_file(self._address)
            self._finish_if_last()

    def _end(self, number: int) -> None:
        """If its parent was killed, srun has Slurm's word for how it ended."""
        link, event = self._tasks[number].link, None
        del self._source.readers[link.fileno()], self._source.pids[number]
        with suppress(OSError, ValueError):
            event = TaskExited(number, Exit(*map(int, link.recv(64).split(b" "))), time.time_ns())
        self._typed.close(number)
        self._source.pipes.task_exited(number, event)
        if self._unread:
            self._unread.discard(number)
        self._last_exit = event
        self._ended[number] = time.monotonic() + _LAST_WORDS_SECONDS, None
        self._finish_if_last()

    def _finish_if_last(self) -> None:
        if not (self._expected or self._source.pids):
            self._publisher.ending = True
            self._source.finish()

    def _release_ended(self, now: float) -> float:
        """Slurm must hear of each end soon, for -K and -W. Returns when to call again."""
        publisher = self._publisher
        if publisher.ending:
            return float("inf")
        for number, (deadline, batch) in list(self._ended.items()):
            if batch is None and not self._source.pipes.exit_pending(number):
                self._ended[number] = deadline, (batch := publisher.ask_for_receipt())
            if now >= deadline or (batch is not None and publisher.has_passed_on(batch)):
                del self._ended[number]
                self._tasks[number].tell(EXIT)
        return min((deadline for deadline, _ in self._ended.values()), default=float("inf"))

    def _check(self, now: float) -> None:
        self._admit(now)
        if self._expected and not self._source.pids:
            # Slurm forks all of a node's tasks before any starts, so those that are gone will not come.
            children = processes.process_tree().get(self._stepd, ())
            if not processes.family(children, {}):
                self._expect_no_more(set(self._expected))
        self._killer.check(now)

    def _task_processes(self) -> set[int]:
        """Spares the parents, so that each can still report how its task ended."""
        parents = set(self._source.pids.values())
        return processes.family(parents) - parents - {os.getpid()}

    def _type(self, input_chunk: InputChunk) -> None:
        for receipt in self._typed.feed(input_chunk):
            self._source.uplink.send(receipt)


def contact_from(link: NodeLink, node: str) -> Contact:
    """An address is the user's choice. For a host name, the address that Slurm itself uses is safer."""
    if link.local_contact and link.collector_node == node:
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
    from stepwire.daemons.node.files.forwarder import Forwarder

    return [Forwarder(link.forwarding, join.step.job, os.environb, os.fsdecode(link.home))]


def publish(listener: int, address: str, identity: str, slurmstepd: int) -> None:
    """`listener` is the socket at `address`, to which the parents of the node's tasks connect."""
    processes.ignore_signals()
    processes.close_descriptors([listener])
    processes.set_title("stepd")
    processes.raise_file_limit()
    processes.use_all_cpus()
    link = Codec[NodeLink](NodeLink).decode(from_text(os.environ[LINK_VARIABLE]))
    NodePublisher(socket.socket(fileno=listener), address, link, identity, slurmstepd).run()


def serve(line: Line, arguments: tuple[str, str, int]) -> None:
    """In a copy of the job's keeper; see publisher_start.py."""
    line.socket.close()
    processes.let_go_of_caller()
    publish(3, *arguments)
