"""Asking a job's keeper for a copy of itself, which has its modules loaded and shares their memory.

Whoever asks has just started and is to stay small, so this imports next to nothing.
"""

import _socket
import marshal
import os
import resource
import sys

from stepwire.daemons.host.stand_in import given_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ANSWER_SECONDS = 3.0
MOST_DESCRIPTORS = 64
_NAMESPACES = ("mnt", "net", "pid", "user", "uts")


class Line:
    """Plain values and descriptors, between two processes of one installation."""

    def __init__(self, socket: _socket.socket) -> None:
        self.socket = socket

    def send(self, value: "Any", fds: "list[int] | tuple[()]" = ()) -> None:
        data = marshal.dumps(value)
        rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
        extra = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if fds else []
        message = len(data).to_bytes(4, "little") + data
        if rest := message[self.socket.sendmsg([message], extra) :]:
            self.socket.sendall(rest)

    def receive(self) -> "tuple[Any, list[int]]":
        """Raises OSError once the other end is gone."""
        space = _socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)
        head, extra, _, _ = self.socket.recvmsg(4, space, _socket.MSG_CMSG_CLOEXEC)
        fds = [fd for _, _, rights in extra for fd in memoryview(rights).cast("i")]
        size, data = int.from_bytes(head, "little"), b""
        while len(data) < size and (part := self.socket.recv(size - len(data))):
            data += part
        if not head or len(data) < size:
            raise ConnectionResetError
        return marshal.loads(data), fds

    def is_own_user(self) -> bool:
        """Anybody can reach or take the name of an abstract socket."""
        credentials = self.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        return memoryview(credentials).cast("I")[1] == os.getuid()


def keeper_address() -> str:
    """On the node of this process. It is abstract, so it goes with its keeper."""
    job, node = (os.environ.get(name, "")[:32] for name in ("SLURM_JOB_ID", "SLURMD_NODENAME"))
    return f"\0stepwire-keeper-{os.getuid()}-{job}-{node}"


def world() -> "list[Any]":
    """A copy of the keeper can act for a process that has the same code and sees the same things."""
    code = os.stat(__file__)
    spaces = [os.readlink(f"/proc/self/ns/{name}") for name in _NAMESPACES]
    program = sys.executable, code.st_ino, code.st_mtime_ns, sys.getfilesystemencoding()
    file_bytes = resource.getrlimit(resource.RLIMIT_FSIZE)[0]  # it bounds the job's output files
    return [*program, sorted(os.getgroups()), os.getgid(), file_bytes, *spaces]


def allowances() -> list[float]:
    """A keeper that an srun has started under `ulimit` or `nice` must not pass less on to later ones."""
    soft = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU, resource.RLIMIT_NPROC)
    limits = [*(resource.getrlimit(each)[0] for each in soft), resource.getrlimit(resource.RLIMIT_NOFILE)[1]]
    return [-os.nice(0), *(float("inf") if each == resource.RLIM_INFINITY else each for each in limits)]


def ask_keeper(module: str, arguments: "Any", fds: "dict[int, int]") -> Line | None:
    """Has a copy call the module's `serve(line, arguments)`. None if that will not happen.

    The copy gets this process's environment, folder and umask, and under each number in `fds` our
    descriptor that stands there.
    """
    line = Line(_socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM))
    line.socket.settimeout(_ANSWER_SECONDS)
    folder = -1
    try:
        line.socket.connect(keeper_address())
        if line.is_own_user() and len(fds) < MOST_DESCRIPTORS:
            folder = os.open(".", os.O_PATH)
            os.umask(mask := os.umask(0o077))
            request = (world(), allowances()), module, arguments, given_environment(), mask, list(fds)
            line.send(request, [folder, *fds.values()])
            line.receive()
            line.send(None)  # the copy waits for this, so one that is late does nothing
            return line
    except OSError:
        pass
    finally:
        if folder >= 0:
            os.close(folder)
    line.socket.close()
    return None
