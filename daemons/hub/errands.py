"""Running errands, one at a time for each job, without ever waiting for one."""

import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from stepwire.daemons.host import processes
from stepwire.schemas import limits, wire
from stepwire.schemas.errands import ERRAND_SECONDS, Errand, Remark

if TYPE_CHECKING:
    from subprocess import Popen

_MODULE = "stepwire.srun.watchdog.errand"
_AT_ONCE = 4
_WAITING = 4096
_REMARK_BYTES = limits.MIB


class _Run:
    def __init__(self, errand: Errand, environment: dict[bytes, bytes]) -> None:
        import subprocess

        self.errand = errand
        self.seconds = 0.0
        self._read = 0
        self._output = open(os.memfd_create("remarks"), "r+b")
        paths = [path for path in sys.path if os.path.isabs(path)]
        code = f"import sys; sys.path[:] = {paths!a}; from {_MODULE} import main; main()"
        with open(os.memfd_create("errand"), "r+b") as order:  # it holds secrets, so it is no argument
            order.write(wire.encode(errand))
            order.seek(0)
            self.process: Popen[bytes] = subprocess.Popen(
                [sys.executable, "-E", "-c", code],
                stdin=order,
                stdout=self._output,
                env=dict(os.environb) | environment,
                cwd="/",
            )

    def remarks(self) -> list[Remark]:
        lines = os.pread(self._output.fileno(), _REMARK_BYTES, self._read).split(b"\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        with suppress(msgspec.DecodeError):
            return [msgspec.json.decode(line, type=Remark) for line in lines]
        return []

    def close(self) -> None:
        self.process.kill()
        self._output.close()


class Errands:
    def __init__(self, on_remark: Callable[[Errand, Remark], None]) -> None:
        self._on_remark = on_remark
        self._waiting: deque[tuple[Errand, dict[bytes, bytes]]] = deque(maxlen=_WAITING)
        self._runs: dict[int, _Run] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._runs)

    def has(self, job: int) -> bool:
        return job in self._runs or any(errand.step.job == job for errand, _ in self._waiting)

    def add(self, errand: Errand, environment: dict[bytes, bytes]) -> None:
        self._waiting.append((errand, environment))

    def tick(self, seconds: float, still_wanted: Callable[[Errand], bool]) -> None:
        for job, run in list(self._runs.items()):
            run.seconds += seconds
            over = run.process.poll() is not None or run.seconds > ERRAND_SECONDS
            while remarks := run.remarks():
                for remark in remarks:
                    self._on_remark(run.errand, remark)
            if over:
                self._runs.pop(job).close()
        for _ in range(len(self._waiting)):
            errand, environment = waiting = self._waiting.popleft()
            if errand.step.job in self._runs or len(self._runs) >= _AT_ONCE:
                self._waiting.append(waiting)
            elif still_wanted(errand):
                try:
                    self._runs[errand.step.job] = _Run(errand, environment)
                except (OSError, ValueError) as error:
                    processes.log(f"cannot run the watchdog's errand for step {errand.step}: {error}")
