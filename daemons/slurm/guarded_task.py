"""A task of a real Slurm as its node's publisher sees it: its pipes, its guard and its waiting shell."""

import fcntl
import os
import signal
from contextlib import suppress
from functools import cache

from stepwire.daemons import processes
from stepwire.daemons.node.echo import Echo
from stepwire.daemons.slurm.link import shell_script
from stepwire.fabric.disk import remove_file, write_all
from stepwire.schemas.ids import STDERR, STDOUT

_SUFFIXES = {STDOUT: "out", STDERR: "err"}
_GUARD_DESCRIPTORS = 6


@cache
def _guard_script() -> bytes:
    return shell_script("guard.sh")


class GuardedTask:
    def __init__(self, path: str, pid: int) -> None:
        """`path` is the name of its pipes without their endings. Its shell waits for `start`."""
        self._path = path
        self.shell = pid
        self._started = processes.start_time(pid)
        self._answers = os.open(f"{path}.go", os.O_RDWR)
        self._terminal: int | None = None
        self._mirrors: list[tuple[int, Echo | None]] = []
        self._guard = self._guard_input = 0

    def open_slurms(self, channel: int, flags: int = 0) -> int:
        """Where Slurm has the task write. That can be opened only until the task has its answer."""
        return os.open(
            f"/proc/{self.shell}/fd/{channel + 1}", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | flags
        )

    def start(self, marks: tuple[bytes, bytes], *, mirrored: bool) -> tuple[int, int]:
        """Lets the task run. Returns the descriptors from which to read its stdout and stderr."""
        slurms = [self.open_slurms(STDOUT), self.open_slurms(STDERR)]
        stdout, stderr = self._open_pipe(STDOUT), self._open_pipe(STDERR)
        spares = [self._open_pipe(STDOUT), self._open_pipe(STDERR)]
        for fd in spares:
            os.set_blocking(fd, True)
        terminal_name = ""
        if os.isatty(slurms[STDOUT]):  # srun -u
            from stepwire.daemons.node.spawn import open_terminal

            os.close(stdout)
            stdout, self._terminal = open_terminal(None, cooked=False)
            os.dup2(stdout, spares[STDOUT], inheritable=False)
            terminal_name = os.ttyname(self._terminal)
        self._start_guard([*slurms, *spares, self._answers], marks)
        if mirrored:
            self._mirrors = [(fd, Echo.for_descriptor(fd, os.environ)) for fd in slurms]
        for fd in spares if mirrored else spares + slurms:
            os.close(fd)
        os.write(self._answers, f"publish {terminal_name}\n".encode())
        return stdout, stderr

    def mirror(self, channel: int, data: memoryview) -> bool:
        """False once nothing reads that any more. Any other failure is left to Slurm's file."""
        fd, echo = self._mirrors[channel]
        if echo:
            echo.note([data])
        try:
            write_all(fd, [data])
        except OSError as error:
            return not isinstance(error, BrokenPipeError)
        return True

    def runs(self) -> bool:
        return processes.start_time(self.shell) == self._started

    def close_channel(self, channel: int) -> None:
        with suppress(OSError):
            os.write(self._guard_input, b"%d\n" % channel)

    def close_terminal(self) -> None:
        if self._terminal is not None:
            os.close(self._terminal)
            self._terminal = None

    def release_shell(self) -> None:
        remove_file(f"{self._path}.ended")  # or the shell would tidy up, as it does when we are gone
        os.write(self._answers, b"\n")

    def dismiss_guard(self) -> None:
        os.kill(self._guard, signal.SIGKILL)
        os.waitpid(self._guard, 0)

    def _open_pipe(self, channel: int) -> int:
        return os.open(f"{self._path}.{_SUFFIXES[channel]}", os.O_RDONLY | os.O_NONBLOCK)

    def _start_guard(self, fds: list[int], marks: tuple[bytes, bytes]) -> None:
        theirs, self._guard_input = os.pipe()
        # Copies with high numbers, or putting one in its place could overwrite the next.
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _GUARD_DESCRIPTORS) for fd in (theirs, *fds)]
        try:
            self._guard = os.posix_spawn(
                "/bin/sh",
                [
                    b"sh",
                    b"-c",
                    _guard_script(),
                    b"stepwire-guard",
                    b"%d" % self.shell,
                    f"{self._path}.ended",
                    *marks,
                ],
                {"PATH": f"/usr/bin:/bin:{os.environ.get('PATH', '')}"},
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(copies)],
            )
        finally:
            for fd in (theirs, *copies):
                os.close(fd)
