"""The attendant of a thin srun. Each of the two goes on if the other is killed."""

import fcntl
import os
import select
import signal
from contextlib import suppress

from stepwire.daemons.host import processes
from stepwire.daemons.host.forks import Line
from stepwire.daemons.host.stand_in import inherited_descriptors
from stepwire.srun.backends.base import Summarize
from stepwire.srun.backends.slurm.attendant import Attendant
from stepwire.srun.backends.slurm.launching import announce_loss
from stepwire.srun.backends.slurm.real_srun import Launched, plan_output
from stepwire.srun.backends.slurm.srun import conclude, is_for_slurm_alone
from stepwire.srun.options import Options
from stepwire.srun.options.invocation import current_directory

_KILLED = (
    "stepwire: warning: the process that writes this step's output was killed: "
    "lines of that moment may come twice"
)


class _ThinSrun:
    def __init__(self, line: Line, callers: list[int]) -> None:
        """`callers` are the descriptors that it has inherited, from 3 on."""
        self._callers = callers
        self.gone = False
        self._line = line
        # A signal, since this process may be blocked in a write to the caller's pipe.
        signal.signal(signal.SIGIO, lambda number, frame: self._look())
        line.socket.settimeout(None)
        fcntl.fcntl(line.socket, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(line.socket, fcntl.F_SETFL, os.O_ASYNC)
        self._look()

    def returncode(self) -> int | None:
        """The real srun's."""
        with suppress(OSError):
            self._line.send(None)
            return int(self._line.receive()[0])
        return None

    def release(self, code: int) -> None:
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        processes.let_go_of_caller()
        for fd in self._callers:  # one may hold a lock, which the script's next line takes again
            os.close(fd)
        with suppress(OSError):
            self._line.send(code)

    def _look(self) -> None:
        waiter = select.poll()
        waiter.register(self._line.socket, select.POLLHUP)
        if not self.gone and waiter.poll(0):
            self.gone = True
            processes.let_go_of_caller()


def _prepare(options: Options, cwd: bytes, token: int = 0) -> Launched:
    return Launched(options, plan_output(options, cwd, attached=True), os.environ, cwd, token)


def attend(line: Line, options: Options, summarize: Summarize, *, successor: bool) -> None:
    """If this ends before the launch, for whatever reason, the thin srun does all itself."""
    processes.set_title("output")
    if options.detach or is_for_slurm_alone(options):
        return
    launched, callers = None, [fd for fd in inherited_descriptors() if fd > 2]
    if not successor:
        launched = _prepare(options, cwd := current_directory())
        stdin = launched.idle_input()
        line.send((os.getpid(), (launched.token, cwd), *launched.command), [stdin] if stdin else [])
    ((token, cwd), parent, real, piped), pipes = line.receive()  # the folder may be gone by now
    thin = _ThinSrun(line, callers)
    launched = launched or _prepare(options, cwd, token)
    launched.adopt(real, dict(zip(piped, pipes, strict=True)), parent, thin.returncode)
    attendant = Attendant(launched, successor=successor)
    if successor:
        attendant.output.say(_KILLED)

    def watch_parent() -> None:
        if thin.gone:
            announce_loss(attendant, launched, options)

    attendant.on_turn = watch_parent
    thin.release(conclude(attendant, attendant.run(), options, None if thin.gone else summarize))
