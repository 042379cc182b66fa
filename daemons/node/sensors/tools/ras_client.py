"""Asking the RAS thread of one of the job's own processes."""

import socket
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from ipaddress import IPv6Address, ip_address

from msgspec import Struct

from stepwire.daemons.node.sensors.tools import ras_answers
from stepwire.daemons.node.sensors.tools.descriptors import descriptors
from stepwire.schemas import limits

_ANSWER_BYTES = 16 * limits.MIB
_TRIES = 8
_ACCEPT_SECONDS = 0.4
_LISTENING = "0A"


class Endpoint(Struct, frozen=True):
    address: str
    port: int
    peer_port: int
    listens: bool
    inode: int


def endpoints() -> Iterator[Endpoint]:
    """The TCP sockets of our own network namespace."""
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/self/net/{table}") as file:
            next(file, None)
            for fields in map(str.split, file):
                (digits, port), peer_port = fields[1].split(":"), fields[2].split(":")[1]
                words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
                address = ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
                text = str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
                yield Endpoint(
                    text, int(port, 16), int(peer_port, 16), fields[3] == _LISTENING, int(fields[9])
                )


def socket_inodes(pid: int) -> set[int]:
    return {int(name[8:-1]) for name in descriptors(pid).values() if name.startswith(b"socket:[")}


def _was_accepted_by(pids: Collection[int], connection: socket.socket, deadline: float) -> bool:
    ports = connection.getpeername()[1], connection.getsockname()[1]
    deadline = min(deadline, time.monotonic() + _ACCEPT_SECONDS)
    while True:
        inodes = {each.inode for each in endpoints() if (each.port, each.peer_port) == ports} - {0}
        if inodes or time.monotonic() > deadline:
            return any(inodes & socket_inodes(pid) for pid in pids)
        time.sleep(0.01)


def _connect(listener: Endpoint, pids: Collection[int], deadline: float) -> socket.socket:
    """All of a user's jobs on a node share the port. Another job is never sent a byte."""
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listener.address, listener.address)
    for _ in range(_TRIES):
        connection = socket.create_connection((address, listener.port), _left(deadline))
        if _was_accepted_by(pids, connection, deadline):
            return connection
        connection.close()
    raise ConnectionError


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _receive(connection: socket.socket, deadline: float, *, line: bool) -> bytes:
    data = bytearray()
    while not (line and data.endswith(b"\n")):
        connection.settimeout(_left(deadline))
        if not (piece := connection.recv(64 * limits.KIB)):
            break
        data += piece
        if len(data) > _ANSWER_BYTES:
            raise ValueError("too long an answer")
    return bytes(data)


def ask(listener: Endpoint, pids: Collection[int], deadline: float) -> ras_answers.Answer:
    """Raises OSError, or ValueError. It sets no shorter timeout, which would make slow ranks go missing."""
    with _connect(listener, pids, deadline) as connection:
        connection.sendall(b"CLIENT PROTOCOL 2\n")
        if not _receive(connection, deadline, line=True).startswith(b"SERVER PROTOCOL "):
            raise ValueError("not RAS")
        connection.sendall(b"SET FORMAT json\n")
        has_json = _receive(connection, deadline, line=True) == b"OK\n"
        connection.sendall(b"VERBOSE STATUS\n")
        data = _receive(connection, deadline, line=False)
    return ras_answers.from_json(data) if has_json else ras_answers.from_text(data)
