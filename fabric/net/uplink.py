"""A publisher on its two sockets: PUSH for output, DEALER for what comes back."""

import os

import zmq

from stepwire.fabric.net import sockets
from stepwire.fabric.net.client import REPLY
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits, wire
from stepwire.schemas.contact import Contact
from stepwire.schemas.messages import Ack, Attach, FromHub, Request, ToHub

_REATTACH_SECONDS = 0.45
_LAST_RECONNECT_SECONDS = 30.0


class Uplink:
    def __init__(self, contact: Contact, publisher: Publisher, now: float, join: ToHub | None = None) -> None:
        """`join` is for a step that the collector may not know yet. It is repeated until answered."""
        self.publisher = publisher
        self._join = join
        self._contact = contact
        self._reconnect_seconds = limits.LINK_SILENCE_SECONDS
        self._connect(now)

    def close(self) -> None:
        self._push.close()
        self.socket.close()

    def send(self, message: ToHub) -> None:
        sockets.send(self.socket, wire.encode(Request(0, message)))

    def flush(self, now: float) -> None:
        """Sends what the publisher has, and mends the link if the hub has gone quiet."""
        for message in self.publisher.outgoing(now):
            sockets.send(self._push, message)
        silent_seconds = self.publisher.unanswered_seconds(now)
        if silent_seconds > _REATTACH_SECONDS and now - self._attached > _REATTACH_SECONDS:
            self._mend(min(silent_seconds, now - self._connected), now)

    def receive(self) -> list[FromHub]:
        """Takes acknowledgements itself, and returns all other messages."""
        messages: list[FromHub] = []
        while (frame := sockets.receive(self.socket)) is not None:
            body = REPLY.decode(frame.buffer).body
            if isinstance(body, Ack):
                self._reconnect_seconds = limits.LINK_SILENCE_SECONDS
                self.publisher.acknowledge(body)
                if self._join:
                    self._join = None
                    self.publisher.resend()  # what overtook the join was dropped
            else:
                messages.append(body)
        return messages

    def _mend(self, silent_seconds: float, now: float) -> None:
        if self._contact.remote and silent_seconds > self._reconnect_seconds:
            # A dead TCP link says nothing. Backing off lets a crowd finish its handshakes.
            self._reconnect_seconds = min(_LAST_RECONNECT_SECONDS, self._reconnect_seconds * 1.5)
            self.close()
            self._connect(now)
            self.publisher.suspect_loss()
        else:
            self._attach(now)

    def _connect(self, now: float) -> None:
        self._push, _ = sockets.connect(zmq.PUSH, self._contact.ingest, self._contact)
        self.socket, _ = sockets.connect(zmq.DEALER, self._contact.control, self._contact)
        self._connected = now
        self._attach(now)

    def _attach(self, now: float) -> None:
        self._attached = now
        if self._join:
            self.send(self._join)
        self.send(Attach(self.publisher.step, self.publisher.source, os.getpid()))
