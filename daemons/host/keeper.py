"""Keeps daemons running: each role holds a lock, and a role whose lock is free is started again."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from stepwire.daemons.host import processes

_RESTART_SECONDS = 0.25
_STOP_SECONDS = 5.0
CHECK_SECONDS = 2


def keep(
    lock_folder: str,
    roles: Mapping[str, Callable[[], int | None]],
    wanted: Callable[[], bool],
    *,
    stoppable: bool = True,
    on_wake: Callable[[], None] | None = None,
) -> None:
    """Ends the daemons and returns once `wanted` is false or, if `stoppable`, on SIGTERM or SIGINT.

    `on_wake` is called once the daemons are started, and at least after each SIGIO.
    """
    stopping = {signal.SIGTERM, signal.SIGINT} if stoppable else set()
    awaited = {signal.SIGCHLD, signal.SIGALRM, signal.SIGIO, *stopping}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    for number in awaited:
        signal.signal(number, signal.SIG_DFL)
    children: dict[int, str] = {}
    started = dict.fromkeys(roles, float("-inf"))
    while wanted():
        for name in [name for name in roles if name not in children.values()]:
            if time.monotonic() - started[name] >= _RESTART_SECONDS:
                started[name] = time.monotonic()
                if pid := start_once(f"{lock_folder}/{name}.lock", name, roles[name]):
                    children[pid] = name
        if on_wake:
            on_wake()
        # Not sigtimedwait: in a job that is suspended beyond its deadline, Python makes a signal up.
        signal.setitimer(
            signal.ITIMER_REAL, CHECK_SECONDS if len(children) == len(roles) else _RESTART_SECONDS
        )
        got = signal.sigwait(awaited)
        for pid, code in processes.reap()[0].items():
            if (ended := children.pop(pid, None)) and code:
                processes.log(f"{ended} ended with {code}")
        if got in stopping:
            break
    _stop(set(children), (signal.SIGTERM, signal.SIGKILL) if stoppable else (signal.SIGKILL,))


def start_once(lock_path: str, name: str, run: Callable[[], int | None]) -> int | None:
    """Forks a daemon that holds the lock, unless one does already. The lock file has its process id."""
    try:
        if (lock := processes.try_lock(lock_path)) is None:
            return None
        try:
            pid = processes.fork(name, run, keep=[lock])
            with suppress(OSError):
                os.write(lock, b"%10d" % pid)
            return pid
        finally:
            os.close(lock)
    except OSError as error:  # out of processes or memory, which may pass
        processes.log(f"cannot start {name}: {error.strerror}")
        return None


def _stop(pids: set[int], numbers: tuple[int, ...]) -> None:
    for number in numbers:
        processes.signal_all(pids, signal.SIGCONT)
        processes.signal_all(pids, number)
        deadline = time.monotonic() + _STOP_SECONDS
        while pids and time.monotonic() < deadline:
            signal.sigtimedwait({signal.SIGCHLD}, 0.1)
            pids -= processes.reap()[0].keys()
