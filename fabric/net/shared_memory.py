"""Memory that another process of this user on this host can open. It has no name, so no crash leaves any."""

import fcntl
import os

from stepwire.fabric.net.sockets import new_token
from stepwire.schemas.contact import SharedMemory


def create(size: int) -> SharedMemory:
    """The caller closes its `fd`. The size is sealed, so that a mapping can never lose its end."""
    token = new_token()
    fd = os.memfd_create(_name(token), os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(fd)
        raise
    return SharedMemory(os.getpid(), fd, token, size)


def borrow(memory: SharedMemory) -> int | None:
    """A descriptor of our own for it. None if it is gone, on another host, or closed to us."""
    path, expected = f"/proc/{memory.pid}/fd/{memory.fd}", f"/memfd:{_name(memory.token)} (deleted)"
    try:
        if os.readlink(path) != expected or _network(memory.pid) != _network(os.getpid()):
            return None
        fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return None
    # Its holder may have given the number to another file since the first look.
    if os.readlink(f"/proc/self/fd/{fd}") == expected and os.fstat(fd).st_size == memory.size:
        return fd
    os.close(fd)
    return None


def _network(pid: int) -> str:
    """A network of its own makes a host of its own."""
    return os.readlink(f"/proc/{pid}/ns/net")


def _name(token: int) -> str:
    return f"stepwire-{token:x}"
