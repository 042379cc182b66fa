"""The parent of one task on a real Slurm. It gives the task's pipes to the node's publisher.

Slurm kills all that is left of a step when its last task ends, so something has to keep that end from
Slurm until the output has left the node. A task epilog would cost a second for each task.

If the publisher is killed, this process passes the output on to Slurm itself. There is one for each task,
so it imports next to nothing.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import select
import sys
import time

from stepwire.daemons.host.stand_in import (
    CATCHABLE,
    Witness,
    end_like,
    first_environment,
    given_environment,
    read_proc,
    restore_signals,
    set_title,
    use_all_cpus,
)
from stepwire.daemons.node.invitation import invite_pythons
from stepwire.daemons.slurm.marks import plain_marks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# What the publisher says. A channel's number means that nobody reads that any more.
# RUN comes with the publisher's id, and 1 if the task may have a process group of its own.
# STAY comes now and then while it keeps the task's end from Slurm for long.
RUN, STAY, HANG_UP, EXIT, EXIT_LAST = b"run", b"stay", b"hang up", b"exit", b"exit last"
_START_SECONDS = 20.0
"""A publisher that loads from a stalled file server must not hold the task up for longer."""
_LISTEN_SECONDS = 1.0
_END_SECONDS = 600.0
_PIPE_BYTES = 1 << 20
_OUR_VARIABLES = b"SLURM_STEPWIRE_"


def _places_of(name: bytes, environment: dict[bytes, bytes]) -> list[bytes]:
    """Like Slurm: along PATH and then here. The task gets the one that serves as its own name."""
    if name.startswith(b"."):
        try:
            return [os.path.join(os.getcwdb(), name)]
        except OSError:
            return [name]
    folders = [] if b"/" in name else environment.get(b"PATH", b"").split(b":")
    return [*filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)), name]


def _become_task(argv: list[bytes], environment: dict[bytes, bytes]) -> "NoReturn":
    """Like Slurm, exits with the errno if it cannot."""
    restore_signals()
    environment[b"SLURM_TASK_PID"] = b"%d" % os.getpid()
    cause = errno.ENOENT
    for path in _places_of(argv[0], environment):
        try:
            os.execve(path, [path, *argv[1:]], environment)
        except OSError as error:
            cause = cause if error.errno in (errno.ENOENT, errno.ENOTDIR) else error.errno or cause
        except ValueError:
            break
    os.write(2, b"stepwire: error: execve(): %b: %b\n" % (argv[0], os.strerror(cause).encode()))
    os._exit(cause)


def _task_environment() -> dict[bytes, bytes]:
    """Slurm's, without our own variables, and with the two that task.sh has put right."""
    changed = (b"SLURM_JOB_NAME", b"SLURM_LABELIO")
    given, shells = given_environment(), first_environment(os.getpid())
    kept = {name: given[name] for name in given if not (name in changed or name.startswith(_OUR_VARIABLES))}
    return kept | {name: shells[name] for name in changed if name in shells}


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def _connect(address: str) -> _socket.socket:
    if os.lstat(address).st_uid != os.getuid():
        raise PermissionError
    link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    deadline = time.monotonic() + _LISTEN_SECONDS
    while (refusal := link.connect_ex(address)) == errno.ECONNREFUSED and time.monotonic() < deadline:
        time.sleep(0.002)
    if refusal:
        raise ConnectionError
    return link


def _open_output() -> tuple[int, int]:
    """Our end and the task's of its stdout. Under `srun -u` that is a terminal which changes no byte."""
    if not os.isatty(1):
        return os.pipe()
    import termios

    ours, theirs = os.openpty()
    attributes = termios.tcgetattr(theirs)
    attributes[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, attributes)
    return ours, theirs


class _Parent:
    def __init__(self, link: _socket.socket, marks: tuple[bytes, bytes]) -> None:
        self._link: _socket.socket | None = link
        self._marks = marks
        stdout, stderr = _open_output(), os.pipe()
        self._ours = {0: stdout[0], 1: stderr[0]}
        self._theirs = stdout[1], stderr[1]
        self._pid = self._publisher = self._may_lead = 0
        self._returncode: int | None = None

    def join(self) -> None:
        """Raises OSError unless the publisher has taken the pipes."""
        assert self._link
        fds = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (*self._ours.values(), 1, 2, 0))
        task = os.environ.get("SLURM_PROCID") or os.environ["SPUR_PROCID"]  # all that Spur's PMIx leaves
        hello = b"%d %d" % (int(task), os.getpid())
        self._link.settimeout(_START_SECONDS)
        self._link.sendmsg([hello], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
        word, *numbers = self._link.recv(64).split(b" ")
        if word != RUN:
            raise ConnectionError
        self._link.settimeout(None)
        self._publisher, self._may_lead = map(int, numbers)

    def run(self, argv: list[bytes], environment: dict[bytes, bytes]) -> "NoReturn":
        invite_pythons(argv, environment, self._theirs, publisher=self._publisher)
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, CATCHABLE)
        leads = bool(self._may_lead) and os.getpgrp() == os.getpid()  # `kill -- -$$` relies on that
        self._witness = Witness(own_session=leads)
        self._pid = os.fork()
        if not self._pid:
            if leads:
                os.setpgid(0, 0)
            os.dup2(self._theirs[0], 1)
            os.dup2(self._theirs[1], 2)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
            _become_task(argv, environment)
        for pid in (0, self._witness.pid):
            use_all_cpus(pid)
        for fd in self._theirs:
            os.close(fd)
        os.close(0)
        os.open(os.devnull, os.O_RDONLY)
        woken, wake = os.pipe2(os.O_NONBLOCK)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in CATCHABLE - {_signal.SIGPIPE}:
            _signal.signal(number, self._pass_on)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        self._wait(woken)
        _signal.pthread_sigmask(_signal.SIG_BLOCK, CATCHABLE)
        self._witness.close()
        assert self._returncode is not None
        code, signal = max(0, self._returncode), max(0, -self._returncode)
        self._await_publisher(b"%d %d" % (code, signal))
        for channel in list(self._ours) if self._link is None else ():
            self._copy(channel, _PIPE_BYTES)
        end_like(code, signal)

    def _pass_on(self, number: int, frame: object) -> None:
        """Under cgroup tracking Slurm signals this process alone, and otherwise the task as well."""
        if number != _signal.SIGCHLD and not self._witness.also_got(number) and self._returncode is None:
            try:
                os.kill(self._pid, number)
            except OSError:
                pass

    def _wait(self, woken: int) -> None:
        while not (found := os.waitpid(self._pid, os.WNOHANG))[0]:
            waiter = select.poll()
            for fd in (woken, *([self._link.fileno()] if self._link else self._ours.values())):
                waiter.register(fd, select.POLLIN)
            for fd, _ in waiter.poll():
                if fd == woken:
                    os.read(woken, 4096)
                elif self._link:
                    self._hear()
                else:
                    self._copy(next(channel for channel, ours in self._ours.items() if ours == fd), 1)
        self._returncode = os.waitstatus_to_exitcode(found[1])

    def _hear(self) -> bytes:
        assert self._link
        try:
            word = self._link.recv(64)
        except ConnectionError:
            word = b""
        if word.isdigit():
            os.close(self._ours.pop(int(word)))
        elif word == HANG_UP:  # see unread_input.py; our input is /dev/null
            os.dup2(0, 1)
            os.dup2(0, 2)
        elif not word:
            self._link = None
            for channel, mark in enumerate(self._marks):
                try:
                    _write_all(channel + 1, mark)
                except OSError:
                    pass
        return word

    def _copy(self, channel: int, size_bytes: int) -> None:
        """At least that much, if the pipe has it now."""
        os.set_blocking(self._ours[channel], False)
        try:
            while size_bytes > 0 and (data := os.read(self._ours[channel], 65536)):
                size_bytes -= len(data)
                _write_all(channel + 1, data)
            if size_bytes <= 0:
                return
        except BlockingIOError:
            return
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):  # which say that one of the two ends has closed
                return
        os.close(self._ours.pop(channel))

    def _await_publisher(self, news: bytes) -> None:
        word = b""
        try:
            if self._link:
                self._link.settimeout(_END_SECONDS)
                try:
                    self._link.send(news)
                except ConnectionError:
                    pass
            while self._link and word not in (EXIT, EXIT_LAST):
                word = self._hear()
        except TimeoutError:
            return
        # If Slurm still finds the publisher after the node's last task, it sleeps for a second.
        deadline = time.monotonic() + _LISTEN_SECONDS
        while word == EXIT_LAST and time.monotonic() < deadline:
            fields = read_proc(self._publisher, "stat").rpartition(b") ")[2].split()
            if not fields or (fields[0], fields[17]) == (b"Z", b"1"):
                return
            time.sleep(0.001)


def main() -> None:
    """Arguments: the publisher's socket, the node's place in the step, whether srun wants marks, the task."""
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    set_title("task")
    address, identity, marked = sys.argv[1:4]
    argv, environment = [os.fsencode(word) for word in sys.argv[4:]], _task_environment()
    try:
        parent = _Parent(_connect(address), plain_marks("killed", identity) if marked else (b"", b""))
        parent.join()
    except OSError as error:
        why = "missing" if isinstance(error, ConnectionError | TimeoutError | FileNotFoundError) else "pipes"
        for channel, mark in enumerate(plain_marks(why, identity) if marked else ()):
            _write_all(channel + 1, mark)
        _become_task(argv, environment)
    if "SLURM_STEPWIRE_RAY" in os.environ:
        environment.setdefault(b"RAY_LOG_TO_DRIVER", b"0")  # or each line would come twice
    parent.run(argv, environment)
