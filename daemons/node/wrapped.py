"""Standing in for one task of another launcher: same descriptors, same signals, same way of ending."""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from stepwire.daemons.host import processes
from stepwire.daemons.host.stand_in import StandIn, become
from stepwire.daemons.node import spawn
from stepwire.daemons.node.bypass import bypass_if_cut_off, write_through
from stepwire.daemons.node.kill_timer import KillTimer
from stepwire.daemons.node.python_hook import hook_pythons
from stepwire.daemons.node.source import Source
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import STDERR, STDOUT, task_stream

_PASSED_ON = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGXCPU, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)),
)
_POLL_SECONDS = 0.05
_LEFTOVER_SECONDS = 1.0
_CHECK_SECONDS = 1.0


class WrappedTask:
    def __init__(self, task: int) -> None:
        """Its output goes to our own stdout and stderr as well."""
        self._writer = ThreadPoolExecutor(1)
        self._task = task
        stdout = spawn.open_terminal(None, cooked=False) if os.isatty(1) else os.pipe()
        stderr = os.pipe()
        self._ours = stdout[0], stderr[0]
        self.theirs = stdout[1], stderr[1]
        self._exit: Exit | None = None
        self._killer = KillTimer(lambda: () if self._exit else processes.family([self._stand_in.pid]))

    def run(
        self, argv: Sequence[bytes], environment: Mapping[bytes, bytes], join: Callable[[], Source]
    ) -> Exit:
        """Returns once the task has ended and its output is in the journal."""
        heeded = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        signals = processes.signal_pipe([signal.SIGCHLD, *heeded])
        self._start(argv, environment, heeded)
        self._source = source = join()
        source.pids[self._task] = self._stand_in.pid
        source.readers[signals] = self._signalled
        source.on_order = lambda order: self._killer.obey(order, time.monotonic())
        self._signals = signals
        source.pipes.write_through = self._write_through
        source.pipes.add(task_stream(self._task, STDOUT), self._ours[0])
        source.pipes.add(task_stream(self._task, STDERR), self._ours[1])
        finish_at = float("inf")
        while not source.done:
            now = time.monotonic()
            bypass_if_cut_off(source)
            if self._exit:
                finish_at = min(finish_at, now + _LEFTOVER_SECONDS)
                if now >= finish_at or not source.pipes.fds:
                    source.finish()
            self._killer.check(now)
            if not source.done:
                source.turn(now + (_POLL_SECONDS if self._exit else _CHECK_SECONDS))
        return self._exit or Exit(code=1)

    def _start(self, argv: Sequence[bytes], environment: Mapping[bytes, bytes], heeded: list[int]) -> None:
        self._stand_in = stand_in = StandIn()
        if stand_in.fork():
            processes.die_with_parent()
            signal.set_wakeup_fd(-1)
            for number in heeded:
                signal.signal(number, signal.SIG_DFL)
            stand_in.unblock({1: self.theirs[0], 2: self.theirs[1]})
            hook_pythons(list(argv), environment := dict(environment), (1, 2))
            become(list(argv), environment)
        for fd in set(self.theirs):
            os.close(fd)
        stand_in.add_witnesses()
        stand_in.unblock()

    def _write_through(self, stream: int, data: memoryview) -> bool:
        """A slow reader holds the task up, but must not make the hub think that we are dead."""
        written = self._writer.submit(write_through, stream, data)
        while not wait([written], _POLL_SECONDS * 4).done:
            self._source.keep_alive()
            if self._pass_signals_on():
                os.kill(os.getpid(), signal.SIGCHLD)  # the loop reaps, once the write is through
        return written.result()

    def _pass_signals_on(self) -> bool:
        """Returns whether there were any."""
        numbers = processes.read_available(self._signals)
        for number in dict.fromkeys(numbers):
            if number != signal.SIGCHLD:
                self._stand_in.pass_on(number)
        return bool(numbers)

    def _signalled(self) -> None:
        self._pass_signals_on()
        # Orphans too, where we are their subreaper.
        ended = processes.reap(self._source.usage.process_ended)[0]
        if (returncode := ended.get(self._stand_in.pid)) is not None and not self._exit:
            self._stand_in.note_end(returncode)
            self._exit = Exit.from_returncode(returncode)
            self._source.task_exited(self._task, self._exit)
