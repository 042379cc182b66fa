"""Passing input on to the tasks' pipes."""

import os
import time
from functools import partial

from stepwire.daemons.node.pipes import enlarge
from stepwire.daemons.node.source import Source
from stepwire.fabric.input import InputBuffer
from stepwire.schemas import limits
from stepwire.schemas.messages import InputChunk

_END_OF_FILE_KEY = b"\x04"
_ENLARGED_PIPES = 16
# A full pipe has room again after its reader's first small read. This lets it empty further.
_REST_SECONDS = 0.001
_NEVER = float("inf")


class TaskInput:
    def __init__(self, source: Source, fds: dict[int, int]) -> None:
        """`fds` has the writing end for each task that is receipt."""
        self.deadline = _NEVER
        """When to call `resume`."""
        self._source = source
        self._fds = fds
        self._buffer = InputBuffer(source.publisher.step, source.publisher.source, fds)
        self._large: set[int] | None = None
        self._resting: set[int] = set()
        source.on_input = self._take_input
        for fd in fds.values():
            os.set_blocking(fd, False)

    def close(self, task: int) -> None:
        """The task has ended or closed its input. The others go on without it."""
        if (fd := self._fds.pop(task, None)) is not None:
            self._source.writers.pop(fd, None)
            self._resting.discard(task)
            os.close(fd)
            self._buffer.close(task)
        self._answer()

    def resume(self) -> None:
        resting, self._resting, self.deadline = self._resting, set(), _NEVER
        for task in resting:
            self._write(task)

    def _take_input(self, input_chunk: InputChunk) -> None:
        self._buffer.receive(input_chunk)
        if input_chunk.data:
            self._source.publisher.pace.hasten(time.monotonic())  # the sender may wait for an answer
        if len(input_chunk.data) >= limits.BUSY_INPUT_BYTES and self._large is None:
            self._large = {task for task, fd in list(self._fds.items())[:_ENLARGED_PIPES] if enlarge(fd)}
        for task in self._fds.keys() - self._resting:
            self._write(task)
        self._answer()

    def _write(self, task: int) -> None:
        fd, buffer, moved = self._fds[task], self._buffer, False
        self._source.writers.pop(fd, None)
        try:
            while found := buffer.unread(task):
                chunk, start = found
                size = os.write(fd, chunk[start:])
                buffer.advance(task, size)
                moved = True
                if start + size < len(chunk):
                    raise BlockingIOError
            if buffer.at_end(task):
                if os.isatty(fd):
                    os.write(fd, _END_OF_FILE_KEY)
                self.close(task)
        except BlockingIOError:
            if moved and self._large and task in self._large:
                self._resting.add(task)
                self.deadline = min(self.deadline, time.monotonic() + _REST_SECONDS)
            else:
                self._source.writers[fd] = partial(self._write, task)
        except OSError:
            self.close(task)
        self._answer()

    def _answer(self) -> None:
        for receipt in self._buffer.outgoing():
            self._source.uplink.send(receipt)
