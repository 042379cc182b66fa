"""Tells a signal that was meant for this process alone from one that its child has had as well."""

import os
import signal
import time
from contextlib import suppress

from stepwire.daemons import processes

_SPREAD_SECONDS = 0.02
"""How long a sender may take to go from one process of a family to the next."""


class Witness:
    """An idle child, placed as the other one is. It blocks all signals, so /proc lists those that it got."""

    def __init__(self, *, own_session: bool = False) -> None:
        self._own_session = own_session
        self._unclaimed: set[int] = set()
        self.pid, self._input = self._start()

    def also_got(self, number: int) -> bool:
        """To be asked once for each signal that this process gets."""
        if number not in self._unclaimed:
            time.sleep(_SPREAD_SECONDS)
            if pending := self._pending():
                self._unclaimed |= pending
                successor = self._start()
                self.close()
                self.pid, self._input = successor
        got = number in self._unclaimed
        self._unclaimed.discard(number)
        return got

    def close(self) -> None:
        if self.pid:
            os.close(self._input)
            with suppress(ChildProcessError):  # somebody has killed it, and it was reaped
                if not os.waitpid(self.pid, os.WNOHANG)[0]:
                    os.kill(self.pid, signal.SIGKILL)
                    os.waitpid(self.pid, 0)
            self.pid = 0

    def _pending(self) -> set[int]:
        words = processes.read_proc(self.pid, "status").partition(b"ShdPnd:")[2].split()
        mask = int(words[0], 16) if words else 0
        return {number for number in range(1, signal.NSIG) if mask >> number - 1 & 1}

    def _start(self) -> tuple[int, int]:
        theirs, ours = os.pipe()
        try:
            pid = os.posix_spawn(
                "/bin/cat",
                ["cat"],
                {},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setsid=self._own_session,
                setsigmask=signal.valid_signals(),
            )
        except OSError:
            os.close(ours)
            return 0, -1
        finally:
            os.close(theirs)
        return pid, ours
