"""The process that runs a real srun beside a step's hub. It outlives the `stepwire srun` that started it."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from msgspec import Struct

from stepwire.daemons import processes
from stepwire.daemons.home import Home
from stepwire.daemons.hub.hosted import HostedStep
from stepwire.daemons.node.bypass import WARNING
from stepwire.daemons.slurm.link import LINK_VARIABLE, NodeLink, to_text
from stepwire.daemons.slurm.step_hub import StepHub
from stepwire.fabric.disk import write_all
from stepwire.schemas import wire
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.schemas.ranks import parse_ranks
from stepwire.schemas.specs import Owner, StepSpec
from stepwire.schemas.stored import Settings

_EXIT_LINE = re.compile(rb"^srun: error: [^ \n]+: tasks? ([0-9,-]{1,4096}): .*\n", re.MULTILINE)
_WARNING_LINE = re.compile(rb"^(?: *[0-9]+: )?(%b.*\n)" % re.escape(WARNING.encode()), re.MULTILINE)
_ESCALATE_SECONDS = 3.0
_RELAY_SECONDS = 5.0


class LaunchTask(Struct, frozen=True, kw_only=True):
    home: bytes
    settings: Settings
    spec: StepSpec
    """Its process is the real srun."""
    owner: Owner | None
    job_name: str
    in_job: bool
    descriptors: tuple[int, ...] = ()
    """Those that the command line names, as `<(...)` does."""
    relays: bool
    """Whether what the real srun prints is passed on to our own stdout and stderr."""


class Answer(Struct, frozen=True, omit_defaults=True):
    """The one answer to whoever started this process."""

    step: StepKey | None = None
    exit_code: int = 0
    """Of a real srun that ended without any node having joined."""
    error: str = ""
    unusable: bool = False
    """No hub could be started, and nothing has been launched."""


class Launcher:
    def __init__(self, task: LaunchTask, caller: int) -> None:
        self._task = task
        self._caller: int | None = caller
        home = Home(os.fsdecode(task.home))
        home.prepare()
        self._log = home.log
        self._hub = StepHub(home, task.settings, task.spec, task.owner, "salloc" if task.in_job else "srun")
        self._hub.on_start = self._started
        self._warned = False
        self._holds_caller = True
        self._returncode: int | None = None
        self._escalate_at = float("inf")
        self._tail = b""
        self._writing: set[int] = set()

    def run(self) -> None:
        task, hub = self._task, self._hub
        signals = processes.signal_pipe(
            [signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
        )
        link = NodeLink(
            hub.node_contact, task.home, task.job_name, task.spec.forwarding, task.spec.unbuffered
        )
        environment = task.spec.process.environment | {LINK_VARIABLE.encode(): to_text(link).encode()}
        self._srun = subprocess.Popen(
            task.spec.process.argv,
            env=environment,
            # Slurm 22.05 hangs if srun's own input ends while tasks read from files of their own.
            stdin=subprocess.PIPE if task.spec.input.mode == "file" else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            pass_fds=task.descriptors,
        )
        processes.raise_file_limit()  # only now, as Slurm hands srun's limits on to the tasks
        self._outputs = os.dup(1), os.dup(2)
        processes.log_to(self._log)
        self._relays = [
            threading.Thread(target=self._relay, args=[pipe.fileno(), fd, edit], daemon=True)
            for pipe, fd, edit in (
                (self._srun.stdout, self._outputs[0], bytes),
                (self._srun.stderr, self._outputs[1], self._without_repeats),
            )
            if pipe
        ]
        for thread in self._relays:
            thread.start()
        hub.hub.readers[signals] = lambda: self._signalled(processes.read_available(signals))
        if self._caller is not None:
            hub.hub.readers[self._caller] = self._caller_left
        hub.serve(self._follow_orders)
        if self._caller is not None:
            said = self._tail.decode(errors="replace").strip().rpartition("\n")[2]
            code = Exit.from_returncode(self._returncode or 0).shell_code
            self._answer(Answer(exit_code=code, error=hub.called_off or ("" if task.relays else said)))
        self._let_go_of_caller()
        hub.close()

    def _started(self, step: HostedStep) -> None:
        self._answer(Answer(step=step.key))
        if not self._task.relays:
            self._let_go_of_caller()

    def _answer(self, result: Answer) -> None:
        if (caller := self._caller) is not None:
            self._caller = None
            self._hub.hub.readers.pop(caller, None)
            answer(caller, result)

    def _caller_left(self) -> None:
        """It gave up while the job was queued."""
        self._answer(Answer())
        self._signal_srun(signal.SIGTERM)

    def _let_go_of_caller(self) -> None:
        """Whoever reads the caller's pipes must not wait for us."""
        self._holds_caller = False
        nothing = os.open(os.devnull, os.O_WRONLY)
        for fd in self._outputs:
            os.dup2(nothing, fd)
        os.close(nothing)

    def _signalled(self, numbers: bytes) -> None:
        if signal.SIGTERM in numbers:
            self._hub.slurm_is_ending_the_job()
            self._escalate_at = min(self._escalate_at, time.monotonic() + 10 * _ESCALATE_SECONDS)
        step = self._hub.step
        if signal.SIGHUP in numbers and step and not step.stored.verdict:  # the batch script has ended
            self._hub.hub.host.cancel(step, signal.SIGTERM, _ESCALATE_SECONDS)
        if self._returncode is None and (code := self._srun.poll()) is not None:
            self._returncode = code
            self._await_relays()
            if self._hub.step and not self._hub.called_off:
                self._let_go_of_caller()
            self._hub.launcher_ended(Exit.from_returncode(code))

    def _await_relays(self) -> None:
        """Output that took Slurm's path must be out before the step ends. The hub goes on meanwhile."""
        for thread in self._relays:
            idle_since = time.monotonic()
            thread.join(0.05)
            while thread.is_alive() and time.monotonic() - idle_since < _RELAY_SECONDS:
                self._hub.hub.turn()
                if self._writing and self._holds_caller:  # a slow reader, not a stray holder of the pipe
                    idle_since = time.monotonic()

    def _follow_orders(self) -> None:
        """The publishers carry orders out. The real srun is the last resort, for nodes that have none."""
        step = self._hub.step
        if step is None or self._returncode is not None:
            return
        if step.stored.detached and self._holds_caller:
            self._let_go_of_caller()
        now = time.monotonic()
        for order in step.stored.orders:
            if order.action == "terminate":
                self._escalate_at = min(self._escalate_at, now + order.grace_seconds + _ESCALATE_SECONDS)
        if now >= self._escalate_at:
            self._escalate_at = float("inf")
            self._signal_srun(signal.SIGTERM)

    def _signal_srun(self, number: int) -> None:
        if self._returncode is None:
            try:
                os.killpg(self._srun.pid, number)
            except ProcessLookupError:
                pass

    def _relay(self, pipe: int, fd: int, edit: Callable[[bytes], bytes]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while data := os.read(pipe, 1 << 16):
            self._writing.add(fd)
            try:
                self._pass_on(fd, edit(data))
            except OSError:
                pass  # srun must never block on a reader that has gone
            self._writing.remove(fd)

    def _pass_on(self, fd: int, data: bytes) -> None:
        step = self._hub.step
        if self._holds_caller and self._task.relays:
            write_all(fd, [data])
        elif step and data:  # nobody is there to read it now
            with open(f"{self._hub.hub.host.disk.root}/{step.key.folder}/srun.log", "ab") as file:
                file.write(data)

    def _without_repeats(self, data: bytes) -> bytes:
        """`stepwire srun` reports exits from the journal, after the tasks' last words."""
        self._tail = (self._tail + data)[-2048:]
        return _WARNING_LINE.sub(self._first_warning, _EXIT_LINE.sub(self._unless_recorded, data))

    def _unless_recorded(self, match: re.Match[bytes]) -> bytes:
        known = self._hub.step.state.tasks if self._hub.step else {}
        try:
            tasks = parse_ranks(match[1].decode())
        except StepwireError:
            return match[0]
        return (
            b""
            if self._hub.called_off or all(task in known and known[task].exit for task in tasks)
            else match[0]
        )

    def _first_warning(self, match: re.Match[bytes]) -> bytes:
        warned, self._warned = self._warned, True
        return b"" if warned else match[1]


def answer(caller: int, result: Answer) -> None:
    try:
        write_all(caller, [wire.pack(result)])
    except OSError:
        pass
    os.close(caller)


def run_launcher(task: LaunchTask, caller: int) -> None:
    try:
        launcher = Launcher(task, caller)
    except (StepwireError, OSError) as error:
        answer(caller, Answer(error=str(error).encode(errors="replace").decode(), unusable=True))
    else:
        launcher.run()


def main() -> None:
    """For callers that cannot safely fork: the task comes on stdin, which is also the way back."""
    caller = os.dup(0)
    size = int.from_bytes(os.read(0, 4), "little")
    task = wire.Codec[LaunchTask](LaunchTask).unpack(sys.stdin.buffer.read(size))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    processes.fork("hub", lambda: run_launcher(task, caller), keep=[caller])
