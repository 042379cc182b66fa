"""What is left of the user's disk quota, which statvfs does not show."""

import os
import re
import struct
from contextlib import suppress

from stepwire.daemons.host.mounts import SERVED_KINDS, mount_of

UNLIMITED = 2**62

_ANSWER_SECONDS = 0.5
_PORTMAPPER_PORT = 111
_PORTMAPPER = (100000, 2, 3)
_RQUOTAD = (100011, 1, 1)
"""Program, version and procedure of GETPORT (RFC 1833) and of GETQUOTA (rquota.x)."""
_UDP = 17
_QUOTA_FOLLOWS, _NO_QUOTA = 1, 2
_QUOTACTL_FD = 443
_GET_QUOTA = 0x800007 << 8


def _left(used: int, *limits: int) -> int:
    """A soft limit becomes a hard one in time. 0 is no limit."""
    return max(0, min(filter(None, limits), default=UNLIMITED) - used)


def _ask_kernel(folder: str) -> int:
    import ctypes

    left, fd = UNLIMITED, os.open(folder, os.O_RDONLY)
    for kind, owner in enumerate((os.getuid(), os.getgid())):
        answer = ctypes.create_string_buffer(72)  # struct if_dqblk
        if ctypes.CDLL(None).syscall(_QUOTACTL_FD, fd, ctypes.c_uint(_GET_QUOTA | kind), owner, answer) == 0:
            hard, soft, used = struct.unpack_from("3Q", answer)
            left = min(left, _left(used, hard * 1024, soft * 1024))
    os.close(fd)
    return left


def _call(server: str, port: int, procedure: tuple[int, int, int], arguments: bytes) -> bytes:
    """One remote procedure call (RFC 5531), in the user's name."""
    import socket

    call_id, user = os.urandom(4), struct.pack(">5I", 0, 0, os.getuid(), os.getgid(), 0)
    head = struct.pack(">7I", 0, 2, *procedure, 1, len(user))
    with socket.socket(socket.AF_INET6 if ":" in server else socket.AF_INET, socket.SOCK_DGRAM) as link:
        link.settimeout(_ANSWER_SECONDS)
        link.connect((server, port))
        link.send(call_id + head + user + bytes(8) + arguments)
        reply = link.recv(1024)
    denied, _, verifier_bytes = struct.unpack_from(">3I", reply, 8)
    result = reply[20 + verifier_bytes :]
    if reply[:4] != call_id or denied or result[:4] != bytes(4):
        raise ConnectionRefusedError
    return result[4:]


def ask_nfs_server(server: str, export: bytes, portmapper: int = _PORTMAPPER_PORT) -> int | None:
    """As the `quota` command does, which compute nodes often lack."""
    with suppress(OSError, OverflowError, struct.error):
        wanted = struct.pack(">4I", *_RQUOTAD[:2], _UDP, 0)
        if port := struct.unpack(">I", _call(server, portmapper, _PORTMAPPER, wanted))[0]:
            path = struct.pack(">I", len(export)) + export + bytes(-len(export) % 4)
            answer = _call(server, port, _RQUOTAD, path + struct.pack(">I", os.getuid()))
            (status,) = struct.unpack_from(">I", answer)
            if status == _QUOTA_FOLLOWS:
                block_bytes, _, hard, soft, used = struct.unpack_from(">5I", answer, 4)
                return _left(used * block_bytes, hard * block_bytes, soft * block_bytes)
            return UNLIMITED if status == _NO_QUOTA else None
    return None


def quota_left(folder: str) -> int | None:
    """In bytes. None where a file server may have a quota, and does not tell."""
    kind, source, options = mount_of(folder)
    if kind.startswith(b"nfs") and (server := re.search(rb"(?:^|,)addr=([0-9a-fA-F.:]+)", options)):
        address, export = server[1].decode(), source.partition(b":/")[2]
        left = ask_nfs_server(address, b"/" + export)
        if left == UNLIMITED and kind == b"nfs4":  # Linux takes a relative path from its NFSv4 root
            return next(each for each in (ask_nfs_server(address, export), left) if each is not None)
        return left
    return None if kind.startswith(SERVED_KINDS) else _ask_kernel(folder)
