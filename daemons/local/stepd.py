"""One step on one node: starts the tasks, owns their pipes, and is their subreaper."""

import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from stepwire.daemons.host import processes
from stepwire.daemons.host.addresses import CONTROLLER_VARIABLE, host_and_port
from stepwire.daemons.host.home import Home
from stepwire.daemons.local.environment import encoded, task_variables
from stepwire.daemons.node import spawn
from stepwire.daemons.node.echo import echo_folder, echo_variables, reopen_for_reading
from stepwire.daemons.node.files.forwarder import Forwarder
from stepwire.daemons.node.job_output import job_output_variables
from stepwire.daemons.node.kill_timer import KillTimer
from stepwire.daemons.node.python_hook import hook_pythons
from stepwire.daemons.node.source import FileReader, Source
from stepwire.daemons.node.task_input import TaskInput
from stepwire.fabric.journal.disk import remove_file, replace_file
from stepwire.schemas import limits
from stepwire.schemas.contact import Contact
from stepwire.schemas.frames import Exit, Notice
from stepwire.schemas.ids import STDERR, STDOUT, task_stream
from stepwire.schemas.messages import Launch, Order
from stepwire.schemas.patterns import expand_path

if TYPE_CHECKING:
    from stepwire.daemons.node.script_output import ScriptOutput

STEPD_VARIABLE = b"STEPWIRE_STEPD"
"""Marks a stepd's descendants, so that the agent can end them if the stepd is killed."""

_LEFTOVER_SECONDS = 1.0
_UNKILLABLE_SECONDS = 60.0
_NEVER = float("inf")


def stepd_mark(pid: int, started: int) -> bytes:
    return b"%d-%d" % (pid, started)


class Stepd:
    def __init__(self, launch: Launch, contact: Contact, home: str, script_path: str) -> None:
        self._launch = launch
        self._spec = spec = launch.spec
        self._script_path = script_path
        self._contact = contact
        self._tasks: dict[int, int] = {}
        self._outputs: dict[int, int] = {}
        self._script_files: dict[int, tuple[int, int]] = {}
        self._script_output: ScriptOutput | None = None
        self._echo_folder = echo_folder(Home(home).runtime) if launch.output_paths else ""
        self._inputs: dict[int, int] = {}
        self._terminal: int | None = None
        self._programs: dict[bytes, bytes] = {}
        self._children_left = True
        self._killer = KillTimer(self._descendants)
        processes.become_subreaper()
        signals = processes.signal_pipe([signal.SIGCHLD, signal.SIGTERM])
        environment = spec.process.environment
        files: list[FileReader] = []
        if spec.forwarding:
            files.append(Forwarder(spec.forwarding, launch.step.job, environment, home))
        failures = self._start_tasks()
        if self._script_files:
            from stepwire.daemons.node import script_output

            self._script_output = script_output.ScriptOutput(self._script_files, self._echo_folder)
            files.append(self._script_output)
        followed = self._script_output.streams if self._script_output else []
        self._source = source = Source(contact, launch.step, launch.source, launch.node, launch.tasks, files)
        self._input = TaskInput(source, self._inputs)
        source.pids = {task: pid for pid, task in self._tasks.items()}
        source.readers[signals] = lambda: self._signalled(processes.read_available(signals))
        source.on_order = self._obey
        for stream, fd in self._outputs.items():
            source.pipes.add(stream, fd)
        for stream in {task_stream(task, each) for task in launch.tasks for each in (STDOUT, STDERR)}:
            if stream not in self._outputs and stream not in followed:
                source.publisher.end_stream(stream)
        for task, error in failures.items():
            text = f"error: cannot start task {task} on {launch.node}: {error.strerror}"
            source.publisher.add(Notice("launch", text, time.time_ns(), [task]))
            source.task_exited(task, Exit(code=1))
        self._signalled(b"")

    def run(self, wanted: Callable[[], bool]) -> None:
        source = self._source
        while not source.done:
            now = time.monotonic()
            silent = source.publisher.unanswered_seconds(now)
            if source.abandoned or silent > limits.LINK_PATIENCE_SECONDS or (silent > 2 and not wanted()):
                source.stop_publishing()
                self._killer.kill_at(now)
            if not self._tasks:
                self._wind_up(now)
            if self._children_left:
                self._killer.check(now)
            if now >= self._input.deadline:
                self._input.resume()
            if not source.done:
                source.turn(
                    min(self._input.deadline, self._killer.deadline if self._children_left else _NEVER)
                )
        remove_file(self._script_path)
        if self._script_output:
            self._script_output.remove_records()

    def _wind_up(self, now: float) -> None:
        """What the tasks left behind gets a moment to finish writing, as `cmd > >(tee log)` needs."""
        stuck = now - (self._killer.killing_since or now) > _UNKILLABLE_SECONDS
        if stuck or not self._children_left:
            self._source.finish()
        else:
            may_write = self._source.pipes.fds or self._script_output
            self._killer.kill_at(now + (_LEFTOVER_SECONDS if may_write else 0))

    def _start_tasks(self) -> dict[int, OSError]:
        launch, process = self._launch, self._spec.process
        shared = process.environment | {
            STEPD_VARIABLE: stepd_mark(os.getpid(), processes.this_process().started)
        }
        if self._spec.forwarding.ray:
            shared.setdefault(b"RAY_LOG_TO_DRIVER", b"0")  # or each line would come twice
        if self._contact.remote:
            shared |= encoded({CONTROLLER_VARIABLE: host_and_port(self._contact.control)[0]})
        failures = {}
        for local_id, task in enumerate(launch.tasks):
            own = task_variables(launch.source, launch.node, launch.tasks, local_id, process)
            try:
                self._start(task, shared | encoded(own))
            except OSError as error:
                failures[task] = error
        return failures

    def _start(self, task: int, environment: dict[bytes, bytes]) -> None:
        launch, process = self._launch, self._spec.process
        argv = process.task_argv.get(task, process.argv)
        if launch.script:
            replace_file(self._script_path, launch.script, mode=0o700)
            argv = (*spawn.script_command(launch.script, os.fsencode(self._script_path)), *argv)
        if argv[0] not in self._programs:
            self._programs[argv[0]] = spawn.find_program(argv[0], environment, process.cwd)
        terminal = self._spec.pty is not None and task == 0
        theirs: list[int] = []
        try:
            stdio = self._open_terminal(theirs) if terminal else self._open_stdio(task, theirs)
            publisher = 0 if launch.script else os.getpid()
            hook_pythons(list(argv), environment, stdio[1:], cwd=process.cwd, publisher=publisher)
            if launch.output_paths:
                environment |= job_output_variables(stdio[1:], launch.output_paths)
                environment |= echo_variables(self._echo_folder, stdio[1:])
            if not (pid := os.fork()):
                try:
                    spawn.become_task(self._programs[argv[0]], argv, environment, process, stdio, terminal)
                finally:
                    os._exit(1)
            self._tasks[pid] = task
        finally:
            for fd in theirs:
                os.close(fd)

    def _open_terminal(self, theirs: list[int]) -> tuple[int | bytes, int, int]:
        self._terminal, inner = spawn.open_terminal(self._spec.pty, cooked=True)
        theirs.append(inner)
        self._outputs[task_stream(0, STDOUT)] = os.dup(self._terminal)
        self._inputs[0] = os.dup(self._terminal)
        return inner, inner, inner

    def _open_stdio(self, task: int, theirs: list[int]) -> tuple[int | bytes, int, int]:
        launch, spec = self._launch, self._spec
        for channel in (STDOUT,) if spec.merge_stderr else (STDOUT, STDERR):
            if (file := self._open_script_file(channel)) is not None:
                theirs.append(file)
                continue
            as_terminal = spec.unbuffered and channel == STDOUT
            ours, inner = spawn.open_terminal(None, cooked=False) if as_terminal else os.pipe()
            self._outputs[task_stream(task, channel)] = ours
            theirs.append(inner)
        stdout, stderr = theirs[0], theirs[-1]
        stdin: int | bytes = os.fsencode(os.devnull)
        if spec.input.only_task in (None, task) and not spec.pty:
            if spec.input.file:
                where = {"task": task, "node_index": launch.source}
                stdin = expand_path(
                    spec.input.file, launch.facts, launch.step.step, node=launch.node, **where
                )
            elif spec.input.mode == "fed":
                stdin, self._inputs[task] = os.pipe()
                theirs.append(stdin)
        return stdin, stdout, stderr

    def _open_script_file(self, channel: int) -> int | None:
        """The job's file, which its logger has just made, unless the script needs a pipe to that logger."""
        paths, logger = self._launch.output_paths, self._spec.logger
        if not (paths and logger and logger.script_writes and os.path.isfile(paths[channel])):
            return None
        append = logger.stdout and logger.stdout.append
        fd = os.open(paths[channel], os.O_WRONLY | os.O_APPEND | (0 if append else os.O_TRUNC))
        if reader := reopen_for_reading(fd):
            self._script_files[task_stream(0, channel)] = reader
        return fd

    def _signalled(self, numbers: bytes) -> None:
        ended, self._children_left = processes.reap(self._source.usage.process_ended)
        for pid, returncode in ended.items():
            if (task := self._tasks.pop(pid, None)) is not None:
                self._input.close(task)
                announce = partial(self._source.task_exited, task, Exit.from_returncode(returncode))
                if self._script_output:
                    self._script_output.when_read(announce)
                else:
                    announce()
        if signal.SIGTERM in numbers:
            self._obey(Order("terminate", signal.SIGTERM, _LEFTOVER_SECONDS))

    def _obey(self, order: Order) -> None:
        if order.action == "resize":
            if self._terminal is not None and order.terminal:
                spawn.resize(self._terminal, order.terminal)
        elif order.action == "signal" and order.leaders_only:
            processes.signal_all(self._tasks, order.signal)
        else:
            self._killer.obey(order, time.monotonic())

    def _descendants(self) -> list[int]:
        """Whatever group or session they have moved to. Tasks come first."""
        return sorted(processes.family([os.getpid()]) - {os.getpid()}, key=lambda pid: pid not in self._tasks)
