"""Under Yama 1, only an ancestor may read a process. So a task's parent reads for its one publisher.

The task is not changed, and nobody else gains anything. The parent imports this, so it is small.
"""

import _socket
import _thread
import os
import sys

from stepwire.daemons.host.stand_in import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_ANSWER_SECONDS = 1.0
_MESSAGE_BYTES = 512


def only_ancestors_may_read() -> bool:
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb", buffering=0) as file:
            return file.read() == b"1\n"
    except OSError:
        return False


def _address(lender: int) -> str:
    return f"\0stepwire-lender-{os.stat('/proc/self/ns/pid').st_ino}-{lender}"


def _peer(link: _socket.socket) -> int:
    """0 for another user's process, which may have got the id of one that has died."""
    pid, user, _ = memoryview(link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    return pid if user == os.getuid() else 0


def lend_to(reader: "Callable[[], int]") -> None:
    """Serves the process that `reader` names, on a thread. The caller has blocked all signals."""
    try:
        listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        listener.bind(_address(os.getpid()))
        listener.listen(_socket.SOMAXCONN)
        _thread.start_new_thread(_serve, (listener, reader))
    except (OSError, RuntimeError):
        pass  # there will be no stacks, as the verdict then says


def _serve(listener: _socket.socket, reader: "Callable[[], int]") -> None:
    while True:
        try:
            link = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        except OSError:
            return
        try:
            link.settimeout(_ANSWER_SECONDS)
            if 0 < _peer(link) == reader():
                _answer(link, *link.recv(_MESSAGE_BYTES).split())
        except (OSError, ValueError, TypeError):
            pass
        finally:
            link.close()


def _answer(link: _socket.socket, pid: bytes, name: bytes) -> None:
    """The kernel checks `mem` when it is opened, and `syscall` when it is read."""
    if name == b"syscall":
        link.send(b"." + read_proc(int(pid), "syscall"))
        return
    with open(f"/proc/{int(pid)}/mem", "rb", buffering=0) as memory:
        rights = memory.fileno().to_bytes(4, sys.byteorder)
        link.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])


def _ask_ancestors(pid: int, name: bytes) -> tuple[bytes, list[int]]:
    ancestor = pid
    while fields := read_proc(ancestor, "stat").rpartition(b") ")[2].split():
        ancestor = int(fields[1])
        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        try:
            link.settimeout(_ANSWER_SECONDS)
            link.connect(_address(ancestor))
            if _peer(link) == ancestor:  # anybody can take the name of an abstract socket
                link.send(b"%d %b" % (pid, name))
                data, extra, _, _ = link.recvmsg(_MESSAGE_BYTES, 64, _socket.MSG_CMSG_CLOEXEC)
                if data:
                    return data[1:], [fd for _, _, rights in extra for fd in memoryview(rights).cast("i")]
        except OSError:
            pass
        finally:
            link.close()
    raise PermissionError(1, os.strerror(1))


def open_memory(pid: int) -> int:
    """A descriptor for reading. Raises OSError."""
    try:
        return os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    except PermissionError:
        return _ask_ancestors(pid, b"mem")[1][0]


def current_call(pid: int) -> bytes:
    """What /proc/PID/syscall says. Raises OSError."""
    try:
        with open(f"/proc/{pid}/syscall", "rb", buffering=0) as file:
            return file.read()
    except PermissionError:
        return _ask_ancestors(pid, b"syscall")[0]
