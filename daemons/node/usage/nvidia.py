"""NVIDIA's GPUs, through the process in nvml.py."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from stepwire.daemons.host.processes import signal_all, start_time
from stepwire.daemons.node.usage.gpus import Gpu
from stepwire.schemas import limits
from stepwire.schemas.text import printable

_SCRIPT = os.path.join(os.path.dirname(__file__), "nvml.py")
_SILENCE_SECONDS = 30.0
_LINE_BYTES = limits.MIB


def may_have_nvidia(environment: Mapping[bytes, bytes]) -> bool:
    """Inside a job, by what Slurm has given it."""
    given = environment.get(b"CUDA_VISIBLE_DEVICES", b"") not in (b"", b"-1", b"NoDevFiles")
    return given or os.path.exists("/dev/nvidiactl")


class NvidiaGpus:
    def __init__(self, seconds: float) -> None:
        """Raises OSError if the process cannot be started."""
        (their_input, self._lifeline), (self._output, their_output) = os.pipe(), os.pipe()
        os.set_blocking(self._output, False)
        actions = [(os.POSIX_SPAWN_DUP2, their_input, 0), (os.POSIX_SPAWN_DUP2, their_output, 1)]
        try:
            # With -I no hook of the user's runs. A signal to all of the step's processes is not meant for it.
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-B", _SCRIPT, *filter(os.path.isabs, sys.path)],
                {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ},
                file_actions=[*actions, (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)],
                setsigmask=signal.valid_signals(),
            )
        finally:
            os.close(their_input)
            os.close(their_output)
        self._started = start_time(self._pid)
        self._unread, self._heard_at = b"", seconds
        self._newest: list[Gpu] | None = None
        self.trouble = ""

    def read(self, seconds: float) -> list[Gpu] | None:
        """The newest reading, without waiting. None if there is no fresh one."""
        try:
            data = os.read(self._output, _LINE_BYTES)
        except BlockingIOError:
            data = None
        *lines, self._unread = (self._unread[-_LINE_BYTES:] + (data or b"")).split(b"\n")
        for line in lines[-1:]:
            with suppress(msgspec.DecodeError):
                answer = msgspec.json.decode(line, type=list[Gpu] | str)
                self._newest, self.trouble = (
                    (None, printable(answer)) if isinstance(answer, str) else (answer, "")
                )
                self._heard_at = seconds
        if data == b"":
            self._newest, self.trouble = None, self.trouble or "the process that asks it has ended"
        elif seconds - self._heard_at > _SILENCE_SECONDS:
            self._newest, self.trouble = None, "it has stopped answering, as it does for a sick GPU"
        return self._newest

    def close(self) -> None:
        """Slurm sleeps for a second if it finds a process after the step's last task."""
        if self._started and start_time(self._pid) == self._started:
            signal_all([self._pid], signal.SIGKILL)
