"""The srun of a job whose keeper runs already. It stays a bare Python, and is the real srun's parent.

A copy of the keeper, which has all modules loaded, reads the options and attends to the output. See
served_srun.py for that side.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
import time

from stepwire.daemons.host.forks import Line, ask_keeper
from stepwire.daemons.host.stand_in import ignore_signals, inherited_descriptors
from stepwire.srun.backends.slurm.srun_parent import RealSrun

_PREPARE_SECONDS = 15.0
_RESUME_SECONDS = 2
_QUICK_DEATHS = 5
_GIVEN_UP = b"srun: error: output cannot be written here, but the step runs on: see `stepwire logs -f`\n"


def _serve_attendant(line: Line, pid: int, real: RealSrun, launch: object) -> int | None:
    """Returns srun's exit code; None if the attendant has died. `launch` is kept for its successors."""
    waiter = select.poll()
    waiter.register(line.socket, select.POLLIN)
    line.socket.settimeout(None)
    try:
        line.send((launch, os.getpid(), real.pid, list(real.pipes)), list(real.pipes.values()))
        while True:
            if not waiter.poll(_RESUME_SECONDS * 1000):
                os.kill(pid, _signal.SIGCONT)  # a stray SIGSTOP must not hold the output up
            elif (code := line.receive()[0]) is not None:
                return int(code)
            else:
                line.send(real.wait())
    except OSError:
        line.socket.close()
        return None


def _fork_successor(module: str, argv: list[str]) -> tuple[Line, int]:
    """The keeper may have been killed too, so this one loads the modules itself."""
    ours, theirs = _socket.socketpair()
    if pid := os.fork():
        theirs.close()
        return Line(ours), pid
    try:
        ours.close()
        os.setsid()
        ignore_signals()
        __import__(module, fromlist=["serve"]).serve(Line(theirs), argv, successor=True)
    finally:
        os._exit(1)


def run_if_served(module: str, argv: list[str]) -> None:
    """Returns only if nothing was launched. `module` has the attendant's `serve`."""
    if any(map(os.isatty, (0, 1, 2))):  # job control has to reach whoever writes to a terminal
        return
    # The command line may name any descriptor, as `<(...)` does.
    if (line := ask_keeper(module, argv, {fd: fd for fd in inherited_descriptors()})) is None:
        return
    try:
        line.socket.settimeout(_PREPARE_SECONDS)
        (pid, launch, command, environment, piped), stdin = line.receive()
        real = RealSrun(command, environment, stdin[0] if stdin else 0, piped)
    except OSError:
        line.socket.close()
        return
    real.pass_signals_on()
    quick_deaths, began = 0, time.monotonic()
    while (code := _serve_attendant(line, pid, real, launch)) is None:
        quick_deaths, began = quick_deaths + 1 if time.monotonic() - began < 1 else 0, time.monotonic()
        if quick_deaths > _QUICK_DEATHS:
            os.write(2, _GIVEN_UP)
            code = 1
            break
        line, pid = _fork_successor(module, argv)
    real.close()
    os._exit(code)
