"""The keeper's side of forks.py."""

import fcntl
import gc
import operator
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module

from stepwire.daemons.host import processes
from stepwire.daemons.host.forks import Line, allowances, keeper_address, world
from stepwire.daemons.host.stand_in import set_environment
from stepwire.schemas import wire

_REQUEST_SECONDS = 1.0
_CONFIRM_SECONDS = 60.0


class ForkServer:
    def __init__(self) -> None:
        """Raises OSError where another keeper serves this job. Requests wait from now on."""
        self._world = world()
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self.listener.bind(keeper_address())
            self.listener.listen(socket.SOMAXCONN)
        except OSError:
            self.listener.close()
            raise

    def signal_requests(self) -> None:
        """From now on, this process gets SIGIO for each."""
        fcntl.fcntl(self.listener, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self.listener, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def serve_waiting(self) -> None:
        with suppress(OSError):
            while True:
                with self.listener.accept()[0] as connection:
                    connection.settimeout(_REQUEST_SECONDS)
                    try:
                        self._serve(Line(connection))
                    except OSError:
                        pass  # whoever asked does the work itself
                    except Exception as error:
                        processes.log_failure("a request for a copy", error)

    def _suits(self, their_world: object, needs: list[float]) -> bool:
        return their_world == self._world and all(map(operator.ge, allowances(), needs))

    def _serve(self, line: Line) -> None:
        if not line.is_own_user():
            return
        (theirs, module, arguments, environment, mask, numbers), fds = line.receive()
        try:
            if self._suits(*theirs) and len(fds) == len(numbers) + 1:
                serve = import_module(module).serve
                wire.prepare_codecs()
                gc.freeze()  # or the copy's first collection would write to every page
                become = partial(_become, line, fds[0], dict(zip(numbers, fds[1:], strict=True)))
                run = partial(_act_for, become, environment, mask, lambda own: serve(own, arguments))
                processes.fork("copy", run, keep=[line.socket.fileno(), *fds])
        finally:
            for fd in fds:
                os.close(fd)


def _become(line: Line, folder: int, fds: dict[int, int]) -> Line:
    """Puts each descriptor under its number. Returns the line, which may have had to make way."""
    os.fchdir(folder)
    os.close(folder)
    above = max([2, *fds]) + 1
    moved = {}
    for fd in (own := line.socket.detach(), *fds.values()):
        moved[fd] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, above)
        os.close(fd)
    for number, fd in fds.items():
        os.dup2(moved[fd], number)
        os.close(moved[fd])
    return Line(socket.socket(fileno=moved[own]))


def _act_for(
    become: Callable[[], Line], environment: dict[bytes, bytes], mask: int, serve: Callable[[Line], None]
) -> None:
    processes.ignore_signals()
    processes.leave_log()
    line = become()
    os.umask(mask)
    set_environment(environment)
    time.tzset()
    line.socket.settimeout(_CONFIRM_SECONDS)
    try:
        line.send(None)
        line.receive()
    except OSError:
        return
    serve(line)
