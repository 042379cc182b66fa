"""A wait whose timeout holds while the controller or the file server hangs: its caller reads nothing."""

import os
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from stepwire.daemons.host import processes
from stepwire.schemas.errors import StepwireError
from stepwire.srun.alarms.payload import Occasion
from stepwire.srun.reading.targets import Name, resolve
from stepwire.srun.waiting.request import TIMED_OUT, Request, Waited
from stepwire.srun.waiting.waiter import Waiter, left_in_a_file, without_verdict

_VERDICT_SECONDS = 2.0
"""After the timeout."""
_CHECK_SECONDS = 0.25
_LEAVING_SECONDS = 0.5


class _CallerLeft(BaseException):
    pass


def _id_in(job: Name) -> str:
    """Empty for a name, which may hold a secret."""
    return str(job) if re.fullmatch(r"[0-9]{1,18}(_[0-9]{1,9})?(\.([0-9]{1,9}|batch))?", str(job)) else ""


def _read(caller: Connection, job: Name, backend: str | None, request: Request, deadline: float) -> None:
    """Sends results, each with whether it is the last, or an exception."""

    def send(message: object) -> None:
        try:
            caller.send(message)
        except OSError:
            raise _CallerLeft from None

    def pause(seconds: float) -> None:
        if caller.poll(seconds):
            raise _CallerLeft

    with caller, suppress(_CallerLeft):
        try:
            target = resolve(job, backend, to_come=True)
            if target.job.kind == "file":
                send((left_in_a_file(target, _id_in(job)), True))
            else:
                send((Waiter(target, request, deadline, lambda each: send((each, False)), pause).run(), True))
        except Exception as error:
            send(error)


def _start_thread(read: Callable[[], None], theirs: Connection) -> Callable[[], None]:
    (thread := threading.Thread(target=read, name="stepwire", daemon=True)).start()
    return lambda: thread.join(_LEAVING_SECONDS)


def _start_process(read: Callable[[], None], theirs: Connection) -> Callable[[], None]:
    def run() -> None:
        processes.die_with_parent()
        processes.let_go_of_caller()
        read()

    def end() -> None:
        """With the squeue that it may wait for. It is not awaited: it may be stuck in a file system."""
        for kill in (os.killpg, os.kill):
            with suppress(OSError):
                kill(pid, signal.SIGKILL)

    pid = processes.fork("wait", run, keep=[theirs.fileno()])
    theirs.close()
    return end


def wait_for(
    job: Name,
    backend: str | None,
    request: Request,
    *,
    fork: bool = False,
    check: Callable[[], None] = lambda: None,
) -> Waited:
    """`check` may raise to give up. A command may `fork`: a thread can keep its process from ending."""
    deadline, name = time.monotonic() + request.timeout_seconds, _id_in(job)
    number = int(re.split(r"[._]", name)[0] or 0)
    waited = without_verdict(TIMED_OUT, Occasion(event="timeout", id=name or "?"), number)
    ours, theirs = Pipe()
    start = _start_process if fork else _start_thread
    end = start(lambda: _read(theirs, job, backend, request, deadline), theirs)
    try:
        while (left := deadline + _VERDICT_SECONDS - time.monotonic()) > 0:
            check()
            if ours.poll(min(left, 3600 if fork else _CHECK_SECONDS)):
                if isinstance(message := ours.recv(), Exception):
                    raise message
                waited, is_last = message
                if is_last:
                    break
    except EOFError:
        raise StepwireError("the process that watched the job was killed: wait again") from None
    finally:
        ours.close()
        end()
    return waited
