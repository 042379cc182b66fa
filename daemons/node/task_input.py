"""Passing input on to the tasks' pipes."""

import os
from functools import partial

from stepwire.daemons.node.pipes import enlarge
from stepwire.daemons.node.source import Source
from stepwire.fabric.feeder import InputBuffer
from stepwire.schemas import limits
from stepwire.schemas.messages import Feed

_END_OF_FILE_KEY = b"\x04"
_BUSY_BYTES = 32 * limits.KIB


class TaskInput:
    def __init__(self, source: Source, fds: dict[int, int]) -> None:
        """`fds` has the writing end for each task that is fed."""
        self._source = source
        self._fds = fds
        self._buffer = InputBuffer(source.publisher.step, source.publisher.source, fds)
        self._enlarged = False
        source.on_feed = self._feed
        for fd in fds.values():
            os.set_blocking(fd, False)

    def close(self, task: int) -> None:
        """The task has ended or closed its input. The others go on without it."""
        if (fd := self._fds.pop(task, None)) is not None:
            self._source.writers.pop(fd, None)
            os.close(fd)
            self._buffer.close(task)
        self._answer()

    def _feed(self, feed: Feed) -> None:
        self._buffer.receive(feed)
        if len(feed.data) >= _BUSY_BYTES and not self._enlarged:
            self._enlarged = True
            for fd in list(self._fds.values())[:16]:
                enlarge(fd)
        for task in list(self._fds):
            self._write(task)
        self._answer()

    def _write(self, task: int) -> None:
        fd = self._fds[task]
        try:
            if parts := self._buffer.unread(task):
                self._buffer.advance(task, os.writev(fd, parts[:64]))
            if self._buffer.at_end(task):
                if os.isatty(fd):
                    os.write(fd, _END_OF_FILE_KEY)
                self.close(task)
                return
        except BlockingIOError:
            pass
        except OSError:
            self.close(task)
            return
        if self._buffer.unread(task):
            self._source.writers[fd] = partial(self._write, task)
        else:
            self._source.writers.pop(fd, None)
        self._answer()

    def _answer(self) -> None:
        for fed in self._buffer.outgoing():
            self._source.uplink.send(fed)
