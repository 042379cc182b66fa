"""The one publisher on a node of a real Slurm's step. task.sh starts it, and talks to it through pipes."""

import os
import signal
import sys
import time

from msgspec import Struct

from stepwire.daemons import processes
from stepwire.daemons.home import host_name
from stepwire.daemons.node.bypass import bypass_if_cut_off, warn
from stepwire.daemons.node.source import Source
from stepwire.daemons.reaching import first_reachable
from stepwire.daemons.slurm.link import LINK_VARIABLE, NodeLink, from_text, join_request
from stepwire.fabric.disk import list_folder, read_file, remove_file
from stepwire.fabric.net.client import Client
from stepwire.schemas.errors import NotFound, StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import STDERR, STDOUT, task_stream
from stepwire.schemas.messages import Fed, Feed, Order, StepStarted
from stepwire.schemas.text import printable
from stepwire.schemas.wire import Codec

_JOIN_SECONDS = 10.0
_CHECK_SECONDS = 0.5
_LEFTOVER_SECONDS = 1.0
_LAST_WORDS_SECONDS = 0.05
_LATE_TASK_SECONDS = 60.0
_UNREMARKED_SIGNALS = (signal.SIGINT, signal.SIGPIPE)


class _Shell(Struct):
    """The shell that waits for one task."""

    pid: int
    started: int | None
    answers: int
    terminal: int | None = None
    exit: Exit | None = None
    release_at: float = float("inf")
    released: bool = False


class _Requests:
    def __init__(self, folder: str) -> None:
        self.fd = os.open(f"{folder}/requests", os.O_RDWR | os.O_NONBLOCK)
        self._rest = b""

    def take(self) -> list[tuple[str, int, int]]:
        *lines, self._rest = (self._rest + processes.read_available(self.fd)).split(b"\n")
        return [(what.decode(), int(task), int(value)) for what, task, value in map(bytes.split, lines)]


class NodePublisher:
    def __init__(self, folder: str, link: NodeLink, tasks: list[int], source: Source) -> None:
        self._folder = folder
        self._link = link
        self._tasks = tasks
        self._source = source
        self._requests = _Requests(folder)
        self._shells: dict[int, _Shell] = {}
        self._kill_at = self._finish_at = float("inf")
        self._checked = self._changed = time.monotonic()
        source.readers[self._requests.fd] = self._serve
        source.on_order = self._obey
        source.on_feed = self._refuse_input

    def run(self) -> None:
        source = self._source
        while not source.done:
            now = time.monotonic()
            if now >= self._checked + _CHECK_SECONDS:
                self._checked = now
                self._check(now)
            if now >= self._kill_at:
                self._kill_at = now + _CHECK_SECONDS
                self._signal(signal.SIGKILL)
            deadline = min(self._checked + _CHECK_SECONDS, self._kill_at, self._release_early(now))
            if not source.done:
                source.turn(deadline)
        for shell in self._shells.values():
            self._release(shell)

    def _release_early(self, now: float) -> float:
        """Slurm must hear of each exit soon, for -K and -W. Only the last task waits for the journal."""
        source = self._source
        if len(self._shells) == len(self._tasks) and not source.pids:
            self._finish_at = min(self._finish_at, now + _LEFTOVER_SECONDS)
            if now >= self._finish_at or not source.pipes.fds:
                source.finish()
                return float("inf")
            return self._finish_at
        waiting = {task: shell for task, shell in self._shells.items() if shell.exit and not shell.released}
        for task, shell in waiting.items():
            if not source.pipes.exit_pending(task):
                delay = _LAST_WORDS_SECONDS if shell.exit and shell.exit.failed else 0
                shell.release_at = min(shell.release_at, now + delay)
                if now >= shell.release_at:
                    self._release(shell)
        return min(
            (shell.release_at for shell in waiting.values() if not shell.released), default=float("inf")
        )

    def _check(self, now: float) -> None:
        bypass_if_cut_off(self._source)
        for task, shell in self._shells.items():
            if not shell.exit and processes.start_time(shell.pid) != shell.started:
                self._exited(task, Exit(signal=signal.SIGKILL))  # nothing else ends it without a word
        if len(self._shells) < len(self._tasks) and not self._source.pids:
            if now - self._changed > _LATE_TASK_SECONDS:
                self._source.finish()

    def _serve(self) -> None:
        self._changed = time.monotonic()
        for what, task, value in self._requests.take():
            if what == "start":
                self._start(task, value)
            else:
                self._exited(task, self._exit_from(task, value))

    def _start(self, task: int, pid: int) -> None:
        own = f"{self._folder}/{task}"
        shell = self._shells[task] = _Shell(pid, processes.start_time(pid), os.open(f"{own}.go", os.O_RDWR))
        path = ""
        if self._link.unbuffered and os.access("/dev/ptmx", os.W_OK):
            from stepwire.daemons.node.spawn import open_terminal

            stdout, shell.terminal = open_terminal(None, cooked=False)
            path = os.ttyname(shell.terminal)
        else:
            stdout = os.open(f"{own}.out", os.O_RDONLY | os.O_NONBLOCK)
        self._source.pipes.add(task_stream(task, STDOUT), stdout)
        self._source.pipes.add(task_stream(task, STDERR), os.open(f"{own}.err", os.O_RDONLY | os.O_NONBLOCK))
        self._source.pids[task] = pid
        os.write(shell.answers, f"publish {path}\n".encode())

    def _exit_from(self, task: int, status: int) -> Exit:
        number = status - 128
        if 0 < number < signal.NSIG and (
            number in _UNREMARKED_SIGNALS or read_file(f"{self._folder}/{task}.said")
        ):
            return Exit(signal=number)
        return Exit(code=status)

    def _exited(self, task: int, exit: Exit) -> None:
        shell = self._shells[task]
        shell.exit = exit
        if shell.terminal is not None:
            os.close(shell.terminal)
        self._source.task_exited(task, exit)

    def _release(self, shell: _Shell) -> None:
        if not shell.released:
            shell.released = True
            by_signal = shell.exit and shell.exit.signal
            os.write(shell.answers, b"signal %d\n" % by_signal if by_signal else b"exit\n")

    def _obey(self, order: Order) -> None:
        if order.action == "terminate":
            self._kill_at = min(self._kill_at, time.monotonic() + order.grace_seconds)
        if order.action != "resize":
            self._signal(order.signal)

    def _signal(self, number: int) -> None:
        """Spares the shells, so that each can still report how its task ended."""
        shells = set(self._source.pids.values())
        processes.signal_all(processes.family(shells) - shells, number)

    def _refuse_input(self, feed: Feed) -> None:
        """Input is Slurm's to carry."""
        self._source.uplink.send(Fed(feed.step, self._source.publisher.source, feed.feeder, 0, closed=True))


def _join(link: NodeLink, tasks: list[int]) -> Source:
    environ = os.environ
    likely = [
        environ[name] for name in ("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST") if environ.get(name)
    ]
    contact = first_reachable(link.contact, likely)
    request = join_request(
        int(environ.get("SLURM_STEP_ID") or environ["SLURM_STEPID"]),
        int(environ.get("SLURM_STEP_NUM_NODES") or environ["SLURM_NNODES"]),
        int(environ.get("SLURM_STEP_NUM_TASKS") or environ["SLURM_NTASKS"]),
        link.job_name,
    )
    with Client(contact) as client:
        step = client.call(request, StepStarted, patience_seconds=_JOIN_SECONDS).step
    forwarder = None
    if link.forwarding:
        from stepwire.daemons.node.forwarder import Forwarder

        forwarder = Forwarder(link.forwarding, step.job, os.environb, os.fsdecode(link.home))
    node = environ.get("SLURMD_NODENAME") or host_name()
    return Source(contact, step, int(environ["SLURM_NODEID"]), node, tasks, [forwarder] if forwarder else [])


def _answer_all(folder: str, count: int, answer: bytes) -> None:
    import select

    requests = _Requests(folder)
    while count > 0 and select.select([requests.fd], [], [], _LATE_TASK_SECONDS)[0]:
        for _, task, _ in requests.take():
            count -= 1
            os.write(os.open(f"{folder}/{task}.go", os.O_RDWR), answer)


def main() -> None:
    folder, tasks = sys.argv[1], [int(task) for task in os.environ["SLURM_GTIDS"].split(",")]
    processes.close_descriptors()
    os.setsid()
    processes.raise_file_limit()
    os.mkdir(f"{folder}/began")  # from here on, task.sh leaves the answers to us
    try:
        link = Codec[NodeLink](NodeLink).decode(from_text(os.environ[LINK_VARIABLE]))
        source = _join(link, tasks)
    except NotFound:  # the hub has called the step off, and srun says why
        _answer_all(folder, len(tasks), b"abort\n")
    except Exception as error:
        cause = str(error) if isinstance(error, StepwireError) else repr(error)
        node = os.environ.get("SLURMD_NODENAME") or host_name()
        warn(printable(f"the output of {node} takes Slurm's own path: {cause}"))
        _answer_all(folder, len(tasks), b"direct\n")
    else:
        NodePublisher(folder, link, tasks, source).run()
    for name in list_folder(folder):
        (os.rmdir if name == "began" else remove_file)(f"{folder}/{name}")
    os.rmdir(folder)
    os._exit(0)
