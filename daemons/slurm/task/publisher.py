"""The one publisher on a node of a real Slurm's step. The tasks' parents start it, and can do without it."""

import os
import socket
import time
from functools import partial
from typing import TYPE_CHECKING

from stepwire.daemons.host import processes
from stepwire.daemons.host.addresses import at_host
from stepwire.daemons.host.forks import Line
from stepwire.daemons.node.kill_timer import KillTimer
from stepwire.daemons.node.source import FileReader, Source
from stepwire.daemons.slurm.link import LINK_VARIABLE, NodeLink, from_text, parse_identity
from stepwire.daemons.slurm.task.copies import TaskCopies, waits_for_slurm
from stepwire.daemons.slurm.task.parent import EXIT, EXIT_LAST, HANG_UP, RUN, STAY
from stepwire.daemons.slurm.task.typed_input import TypedInput
from stepwire.fabric.journal.disk import remove_file
from stepwire.fabric.pace import Pace
from stepwire.schemas.contact import Contact
from stepwire.schemas.frames import Exit
from stepwire.schemas.messages import InputChunk, JoinStep
from stepwire.schemas.wire import Codec

if TYPE_CHECKING:
    from stepwire.daemons.slurm.task.unread_input import UnreadInput

_CHECK_SECONDS = 0.5
_GATHER_SECONDS = 2.0
"""How long a node's tasks wait for one that is late."""
_LAST_WORDS_SECONDS = 0.3
"""How long Slurm's news of a task's end may wait for that task's output, while other tasks run on."""
_END_SECONDS, _UNREACHED_SECONDS = 3.0, 1.5
"""How long the end of the node's tasks waits for a collector that takes nothing, or has never answered."""
_CARRY_SECONDS, _CARRY_START_SECONDS = 20.0, 5.0
"""After this silence of the collector, output that the fabric was to carry is left to Slurm."""


class NodePublisher:
    def __init__(
        self, listener: socket.socket, address: str, link: NodeLink, identity: str, slurmstepd: int
    ) -> None:
        self._listener = listener
        self._address = address
        self._link = link
        join = parse_identity(link.launch, identity)
        readers = _file_readers(link, join)
        self._source = source = Source(
            contact_from(link, join.node), join.step, join.source, join.node, join.tasks, readers, join=join
        )
        self._publisher = source.publisher
        self._publisher.pace = Pace(time.monotonic(), patient=not link.carried)
        self._copies = TaskCopies(join.node, source.workers.watch, self._end, self._children_live_on)
        readers.insert(0, self._copies)
        self._expected = set(join.tasks)
        """Those that have not come yet."""
        self._arrived: list[socket.socket] = []
        self._gather_until = time.monotonic() + _GATHER_SECONDS
        self._ended: dict[int, tuple[float, int]] = {}
        """Tasks whose parent waits: until when, and for which batch."""
        self._last_exit: tuple[int, Exit] | None = None
        self._ending = False
        self._stuck_seconds = self._silent_seconds = 0.0
        self._acknowledged = 0
        self._has_peers = join.source_count > 1
        self._unread: UnreadInput | None = None
        if link.holds_tasks and join.task_count > 1:
            from stepwire.daemons.slurm.task import unread_input

            self._unread = unread_input.UnreadInput(source.readers)
        self._typed = TypedInput(join.step, join.source, join.tasks)
        self._slurmstepd = slurmstepd
        self._killer = KillTimer(self._task_processes)
        source.readers[listener.fileno()] = self._accept
        source.on_order = lambda order: self._killer.obey(order, time.monotonic())
        source.on_input = self._type
        source.is_kept_waiting = self._is_kept_waiting

    def run(self) -> None:
        source, timer = self._source, processes.ResumeTimer()
        check_at = time.monotonic() + _CHECK_SECONDS
        while not (source.done or self._gives_up()):
            now = time.monotonic()
            if now >= check_at:
                check_at = now + _CHECK_SECONDS
                timer.postpone()
                self._check(now)
            self._admit(now)
            source.turn(min(check_at, self._release_ended(now)))
        if self._expected:
            remove_file(self._address)
        if self._unread and self._has_peers and self._last_exit and self._last_exit[0] in self._ended:
            self._hold_node(self._unread, *self._last_exit)
        for number in self._ended:
            self._copies.tell(number, EXIT_LAST)

    def _gives_up(self) -> bool:
        answered = self._publisher.answered
        if self._link.carried:
            return self._silent_seconds > (_CARRY_SECONDS if answered else _CARRY_START_SECONDS)
        return self._stuck_seconds > (_END_SECONDS if answered else _UNREACHED_SECONDS)

    def _children_live_on(self) -> bool:
        from stepwire.daemons.slurm import site_config  # seldom needed, and the tasks wait for our start

        return bool(self._unread and self._has_peers) or not site_config.tracks_by_cgroup()

    def _hold_node(self, unread: "UnreadInput", last: int, exit: Exit) -> None:
        """By its last task's parent, at most until the input or all tasks have ended."""
        source = self._source
        for number in self._ended.keys() - {last}:
            del self._ended[number]
            self._copies.tell(number, EXIT)
        stay = unread.stay_after(exit.failed, self._link)
        began = heard_at = reassure_at = time.monotonic()
        while not (source.abandoned or unread.ended):
            now = time.monotonic()
            if source.silent_seconds() <= _END_SECONDS:
                heard_at = now
            if stay.is_over(now - began, now - heard_at, flowing=unread.flowing):
                return
            if now >= reassure_at:
                reassure_at = now + _CHECK_SECONDS
                self._copies.tell(last, STAY)
            source.turn(reassure_at)
        if unread.flowing and not unread.ended:
            self._copies.tell(last, HANG_UP)
            unread.await_hang_up()

    def _accept(self) -> None:
        self._arrived.append(self._listener.accept()[0])

    def _admit(self, now: float) -> None:
        """All at once: a parent is named `python` until it comes, and a task may begin with `pkill`."""
        gathered = len(self._arrived) >= len(self._expected) or now >= self._gather_until
        if self._arrived and gathered and (self._publisher.answered or not self._link.carried):
            self._source.readers.update({link.fileno(): partial(self._start, link) for link in self._arrived})
            self._arrived.clear()

    def _start(self, link: socket.socket) -> None:
        del self._source.readers[link.fileno()]
        try:
            hello, (stdin,), _, _ = socket.recv_fds(link, 16, 1)
            number, parent = int(hello[:8]), int(hello[8:])
        except (OSError, ValueError):  # its parent has been killed
            return
        self._copies.add(number, link)
        self._copies.tell(number, RUN + b"%8d" % os.getpid())
        self._typed.add(number, f"/proc/self/fd/{stdin}")
        if self._unread:
            self._unread.add(number, stdin)
        else:
            os.close(stdin)
        self._source.pids[number] = parent
        self._expect_no_more({number})

    def _expect_no_more(self, numbers: set[int]) -> None:
        self._expected -= numbers
        if not self._expected:
            self._source.readers.pop(self._listener.fileno(), None)
            remove_file(self._address)
            self._finish_if_last()

    def _end(self, number: int, exit: Exit | None) -> None:
        """There is no `exit` if its parent was killed. Slurm then tells srun how it ended."""
        self._source.forget_task(number, exit)
        self._typed.close(number)
        if self._unread:
            self._unread.discard(number)
        self._last_exit = (number, exit) if exit else None
        self._ended[number] = time.monotonic() + _LAST_WORDS_SECONDS, self._publisher.ask_for_receipt()
        self._finish_if_last()

    def _finish_if_last(self) -> None:
        if not (self._expected or self._source.pids):
            self._ending = True
            self._source.finish()

    def _release_ended(self, now: float) -> float:
        """Slurm must hear of each end soon, for -K and -W. Returns when to call again."""
        if self._ending:
            return float("inf")
        for number, (deadline, batch) in list(self._ended.items()):
            if now >= deadline or self._publisher.acknowledged >= batch:
                del self._ended[number]
                self._copies.tell(number, EXIT)
        return min((deadline for deadline, _ in self._ended.values()), default=float("inf"))

    def _check(self, now: float) -> None:
        """Time is counted in checks, since a job that was suspended has not waited for its collector."""
        if self._expected and not (self._source.pids or self._arrived):
            # Slurm forks all of a node's tasks before any starts, so those that are gone will not come.
            children = processes.process_tree().get(self._slurmstepd, ())
            if not processes.family(children, {}):
                self._expect_no_more(set(self._expected))
        self._killer.check(now)
        before, self._acknowledged = self._acknowledged, self._publisher.acknowledged
        over = not (self._expected or any(map(processes.start_time, self._source.pids.values())))
        stuck = over and self._acknowledged == before
        self._stuck_seconds = self._stuck_seconds + _CHECK_SECONDS if stuck else 0
        silent = self._source.silent_seconds() > _CHECK_SECONDS
        self._silent_seconds = self._silent_seconds + _CHECK_SECONDS if silent else 0
        for number in self._ended:
            self._copies.tell(number, STAY)

    def _is_kept_waiting(self, task: int) -> bool:
        if self._link.carried:
            return self._publisher.blocked and self._copies.has_unread(task)
        return waits_for_slurm(self._source.pids[task])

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
    return at_host(contact, address)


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
