"""A stepd forked ahead of time, so that a launch waits for neither the fork nor the connections."""

import os
import socket
import time
from collections.abc import Callable

import zmq

from stepwire.daemons.host import processes
from stepwire.fabric.net import sockets
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import wire
from stepwire.schemas.contact import Contact
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Launch

_LAUNCH: wire.Codec[Launch] = wire.Codec(Launch)
_HANDOVER_SECONDS = 5.0


class Spare:
    def __init__(self, contact: Contact, run: Callable[[Launch], int]) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            try:
                self.pid = processes.fork(
                    "spare", lambda: _wait(theirs, contact, run), keep=[theirs.fileno()]
                )
            except OSError:
                self._link.close()
                raise
        self.started = processes.start_time(self.pid) or 0

    def take(self, launch: Launch) -> bool:
        """False if the spare has died, or is stuck."""
        with self._link:
            self._link.settimeout(_HANDOVER_SECONDS)
            try:
                self._link.sendall(wire.pack(launch))
            except OSError:
                return False
        return True


def _wait(link: socket.socket, contact: Contact, run: Callable[[Launch], int]) -> int:
    if not contact.remote:  # an idle TCP connection may have died unseen by the time it is needed
        sockets.connect_ahead(zmq.PUSH, contact.ingest, contact)
        sockets.connect_ahead(zmq.DEALER, contact.control, contact)
    _rehearse()
    with link, link.makefile("rb") as stream:
        data = stream.read()
    if not data:
        return 0  # the agent is gone
    processes.set_title("stepd")
    return run(_LAUNCH.unpack(data))


def _rehearse() -> None:
    """A fresh fork copies each page that it first touches. This takes some of that out of the launch."""
    processes.this_process()
    publisher = Publisher(StepKey(0, 0), 0, time.monotonic())
    publisher.write(0, os.fsencode("."), 0)
    publisher.outgoing(0)
