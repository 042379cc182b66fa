"""Keeping Slurm's input flowing once a task has ended.

Slurm never frees what it has queued for a task or a node that is gone, and its buffers are then used up
after a megabyte. So the publisher discards the input of ended tasks, and keeps its node in the step.
That is done for input from a pipe or a large file. The end of a node's last task is kept from Slurm:

    as a rule                             until the input or all tasks have ended
    if it has failed                      the same, but for 3 s only if no input comes
    the same, under -K or KillOnBadExit   not at all; nor where slurm.conf cannot be read
    with --wait or WaitTime               for at most that time
    while the collector is away           for 20 s if input comes, and otherwise not
    if some tasks have no publisher       not at all, as only a task's parent can keep its node in the step

After that, input hangs as under Slurm. A step on several nodes whose tasks all end amid endless input takes
0.3 s longer, so that Slurm records no failure.
"""

import os
import time
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from stepwire.daemons.slurm import site_config
from stepwire.daemons.slurm.link import NodeLink

_IDLE_SECONDS = 3.0
_UNHEARD_SECONDS = 20.0
"""Only the collector knows when all tasks have ended, and the input may be endless."""
_HANG_UP_SECONDS = 0.3


class Stay(Struct, frozen=True):
    """How long the end of a node's last task may be kept from Slurm."""

    idle_seconds: float
    flowing_seconds: float

    def is_over(self, seconds: float, unheard_seconds: float, *, flowing: bool) -> bool:
        """`unheard_seconds` is for how long the collector has been given up on."""
        if flowing:
            return seconds >= self.flowing_seconds or unheard_seconds > _UNHEARD_SECONDS
        return seconds >= self.idle_seconds or unheard_seconds > 0


class UnreadInput:
    def __init__(self, readers: dict[int, Callable[[], None]]) -> None:
        """`readers` are those of the publisher's loop."""
        self.flowing = False
        self.ended = False
        self._readers = readers
        self._fds: dict[int, int] = {}

    def add(self, task: int, fd: int) -> None:
        self._fds[task] = fd

    def discard(self, task: int) -> None:
        if (fd := self._fds.pop(task, None)) is not None:
            os.set_blocking(fd, False)
            self._readers[fd] = partial(self._read, fd)

    @staticmethod
    def await_hang_up() -> None:
        """Once the tasks' output has ended for Slurm, gives srun time to close its link to this node.

        A node that leaves amid input resets that link. If srun is still waiting for output then, it
        kills the tasks whose end other nodes keep from it, and Slurm records the step as failed.
        """
        time.sleep(_HANG_UP_SECONDS)

    @staticmethod
    def stay_after(failed: bool, link: NodeLink) -> Stay:
        """No longer than the input needs, where Slurm would report that end or act on it."""
        if failed and (link.kills_on_bad_exit or site_config.may_kill_on_bad_exit()):
            return Stay(0, 0)
        if wait_seconds := link.wait_seconds or site_config.wait_time_seconds():
            return Stay(min(_IDLE_SECONDS, wait_seconds / 4), wait_seconds)
        return Stay(_IDLE_SECONDS if failed else float("inf"), float("inf"))

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self.flowing = True
        else:
            self.ended = True
            del self._readers[fd]
            os.close(fd)
