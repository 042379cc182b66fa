"""Memory that another process of this user on this host can open. It has no name, so no crash leaves any."""

import fcntl
import os

from stepwire.fabric.net.sockets import new_token
from stepwire.schemas.contact import SharedMemory

# Pythons that are built for old C libraries, such as conda's, lack these names and memfd_create.
_CLOEXEC_AND_SEALABLE = 1 | 2
_ADD_SEALS = 1033
_NO_SHRINK_OR_GROW = 2 | 4


def create(size: int) -> SharedMemory:
    """The caller closes its `fd`. The size is sealed, so that a mapping can never lose its end."""
    token = new_token()
    fd = _memory_file(_name(token))
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _ADD_SEALS, _NO_SHRINK_OR_GROW)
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


def _memory_file(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, _CLOEXEC_AND_SEALABLE)
    import ctypes

    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is None or (fd := int(create(name.encode(), _CLOEXEC_AND_SEALABLE))) < 0:
        raise OSError("no memory file can be made")
    return fd


def _network(pid: int) -> str:
    """A network of its own makes a host of its own."""
    return os.readlink(f"/proc/{pid}/ns/net")


def _name(token: int) -> str:
    return f"stepwire-{token:x}"
