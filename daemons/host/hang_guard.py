"""Starts a Python of ours that is installed on a file server, and gives up if that hangs.

A Python from outside the virtual environment runs the text of this file, before it touches the server.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_START_SECONDS = 1.0
_ANSWER_SECONDS = 3.0


def guard_start(
    python: str, prefix: str, package: str, give_up: "Callable[[], None]"
) -> "Callable[[], None]":
    """Makes this process pass for `python`. Returns what ends the guard.

    `give_up` runs on another thread, must import nothing, and ends in an exec or an exit.
    """
    sys.executable, sys.prefix, sys.exec_prefix = python, prefix, prefix
    starting, deciding = _thread.allocate_lock(), _thread.allocate_lock()
    starting.acquire()

    def ask_server(answer: "_thread.LockType") -> None:
        for folder in (prefix, package):
            try:
                os.statvfs(folder)  # which no cache can answer
            except OSError:
                pass
        answer.release()

    def watch() -> None:
        while not starting.acquire(timeout=_START_SECONDS):
            (answer := _thread.allocate_lock()).acquire()
            try:
                _thread.start_new_thread(ask_server, (answer,))
            except RuntimeError:
                return
            if not answer.acquire(timeout=_ANSWER_SECONDS):
                with deciding:
                    if ends:
                        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
                        give_up()

    def end() -> None:
        with deciding:
            if ends:
                ends.pop().release()

    ends = [starting]
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _thread.start_new_thread(watch, ())
    except RuntimeError:
        pass  # the user's limit of processes
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return end
