"""Running errands, one at a time for each job, without ever waiting for one."""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.schemas import limits, wire
from stepwire.schemas.errands import ERRAND_SECONDS, Errand, Remark

_MODULE = "stepwire.srun.watchdog.errand"
_AT_ONCE = 4
_TRIES = 3
_WAITING = 4096
_REMARK_BYTES = limits.MIB
_FORESIGHT_SECONDS = 10.0
"""For so long it may keep another errand waiting."""
_SHELL = ["sh", "-c", 'cd / && exec "$@"', "sh"]
"""Whoever starts a program waits until that is loaded, and our Python may be on a file server that hangs."""


def _was_asked_for(errand: Errand) -> bool:
    return errand.event != "foresight"


def _exit_code(pid: int) -> int | None:
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:
        return 0
    return os.waitstatus_to_exitcode(status) if ended else None


class _Run:
    def __init__(self, errand: Errand, environment: dict[bytes, bytes]) -> None:
        self.errand, self.environment = errand, environment
        self.seconds = 0.0
        self._read = 0
        self._output = open(os.memfd_create("remarks"), "r+b")
        paths = [path for path in sys.path if os.path.isabs(path)]
        code = f"import sys; sys.path[:] = {paths!a}; from {_MODULE} import main; main()"
        with open(os.memfd_create("errand"), "r+b") as order:  # it holds secrets, so it is no argument
            order.write(wire.encode(errand))
            order.seek(0)
            self.pid = os.posix_spawn(
                "/bin/sh",
                [*_SHELL, sys.executable, "-E", "-c", code],
                dict(os.environb) | environment | {b"PWD": b"/", b"OLDPWD": b"/"},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, order.fileno(), 0),
                    (os.POSIX_SPAWN_DUP2, self._output.fileno(), 1),
                ],
            )

    def remarks(self) -> list[Remark]:
        lines = os.pread(self._output.fileno(), _REMARK_BYTES, self._read).split(b"\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        with suppress(msgspec.DecodeError):
            return [msgspec.json.decode(line, type=Remark) for line in lines]
        return []

    def close(self) -> None:
        self._output.close()


class Errands:
    def __init__(
        self, on_remark: Callable[[Errand, Remark], None], on_over: Callable[[Errand], None]
    ) -> None:
        self._on_remark, self._on_over = on_remark, on_over
        self._waiting: deque[tuple[Errand, dict[bytes, bytes]]] = deque()
        self._runs: dict[int, _Run] = {}
        self._killed: list[int] = []

    @property
    def busy(self) -> bool:
        """Foresight holds up no job's end, and no other errand."""
        return any(map(_was_asked_for, self._all()))

    def has(self, job: int, *, of_any_kind: bool = False) -> bool:
        return any(each.step.job == job and (of_any_kind or _was_asked_for(each)) for each in self._all())

    def _all(self) -> list[Errand]:
        return [*(run.errand for run in self._runs.values()), *(errand for errand, _ in self._waiting)]

    def stop_foresight(self, job: int) -> None:
        if job in self._runs and not _was_asked_for(self._runs[job].errand):
            self._kill(job)

    def _kill(self, job: int) -> None:
        run = self._runs.pop(job)
        processes.signal_all([run.pid], signal.SIGKILL)
        self._killed.append(run.pid)
        run.close()
        self._on_over(run.errand)

    def _follow_up(self, run: _Run, code: int) -> None:
        """A requeue whose errand was killed may be half done."""
        errand, killed = run.errand, code < 0 and code != -signal.SIGALRM
        if killed and errand.action == "requeue" and errand.event != "check" and errand.tries < _TRIES:
            self._waiting.appendleft((replace(errand, hooks=[], tries=errand.tries + 1), run.environment))
        else:
            self._on_over(errand)

    def add(self, errand: Errand, environment: dict[bytes, bytes]) -> None:
        if len(self._waiting) >= _WAITING:  # a script may wait for the one that is dropped
            self._on_over(self._waiting.popleft()[0])
        self._waiting.append((errand, environment))

    def tick(self, seconds: float, still_wanted: Callable[[Errand], bool]) -> None:
        self._killed = [pid for pid in self._killed if _exit_code(pid) is None]
        for job, run in list(self._runs.items()):
            run.seconds += seconds
            code = _exit_code(run.pid)
            while remarks := run.remarks():
                for remark in remarks:
                    self._on_remark(run.errand, remark)
            if code is not None:
                self._runs.pop(job).close()
                self._follow_up(run, code)
            elif run.seconds > ERRAND_SECONDS:
                self._kill(job)
            elif run.seconds > _FORESIGHT_SECONDS and self.busy:
                self.stop_foresight(job)
        for _ in range(len(self._waiting)):
            errand, environment = waiting = self._waiting.popleft()
            if errand.step.job in self._runs or len(self._runs) >= _AT_ONCE:
                self._waiting.append(waiting)
            elif still_wanted(errand):
                try:
                    self._runs[errand.step.job] = _Run(errand, environment)
                except (OSError, ValueError) as error:
                    processes.log(f"cannot run the watchdog's errand for step {errand.step}: {error}")
                    self._on_over(errand)
