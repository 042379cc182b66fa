"""A publisher on its two sockets: PUSH for output, DEALER for what comes back."""

import os

import zmq

from stepwire.fabric.net import lane, sockets
from stepwire.fabric.net.client import REPLY
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits, wire
from stepwire.schemas.contact import Contact
from stepwire.schemas.messages import Ack, Attach, FromHub, Request, ToHub
from stepwire.schemas.wire import Buffer

_REATTACH_SECONDS = 0.45
_LAST_RECONNECT_SECONDS = 30.0
_WATCH_AFTER_SECONDS = 1.0  # which spares short steps the cost


class Uplink:
    def __init__(self, contact: Contact, publisher: Publisher, now: float, join: ToHub | None = None) -> None:
        """`join` is for a step that the collector may not know yet. It is repeated until answered."""
        self.publisher = publisher
        self._join = join
        self._contact = contact
        self._lane: lane.Lane | None = None
        self.events: sockets.Socket | None = None
        """When it is readable, call `check_link`."""
        self._reconnect_seconds = limits.LINK_SILENCE_SECONDS
        self._connect(now)

    def close(self) -> None:
        self._push.close()
        sockets.close(self.socket, self.events)
        self._close_lane()

    def send(self, message: ToHub) -> None:
        sockets.send(self.socket, wire.encode(Request(0, message)))

    def flush(self, now: float) -> None:
        """Sends what the publisher has, and mends the link if the hub has gone quiet."""
        for message in self.publisher.outgoing(now):
            small = len(message) < limits.LEAST_SHARED_BYTES
            sockets.send(self._push, message if small else self._by_lane(message))
        silent_seconds = self.publisher.unanswered_seconds(now)
        if silent_seconds > _REATTACH_SECONDS and now - self._attached > _REATTACH_SECONDS:
            self._mend(min(silent_seconds, now - self._connected), now)
        if self.events is None and now > self._connected + _WATCH_AFTER_SECONDS and not self._contact.remote:
            self.events, self.publisher.may_doze = sockets.monitor_of(self.socket), True
            self.publisher.suspect_loss()  # a break before this moment went unseen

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

    def check_link(self) -> None:
        if self.events is not None and sockets.link_broke(self.events, self._contact.control):
            self.publisher.suspect_loss()

    def _mend(self, silent_seconds: float, now: float) -> None:
        if self._contact.remote and silent_seconds > self._reconnect_seconds:
            # A dead TCP link says nothing. Backing off lets a crowd finish its handshakes.
            self._reconnect_seconds = min(_LAST_RECONNECT_SECONDS, self._reconnect_seconds * 1.5)
            self.close()
            self._connect(now)
            self.publisher.suspect_loss()
        else:
            self._close_lane()  # a hub that died has not freed its slots
            self._attach(now)

    def _by_lane(self, message: Buffer) -> Buffer:
        if self._lane is None:
            try:
                self._lane = lane.Lane()
            except OSError:
                return message
            sockets.send(self._push, self._lane.offer)
        return self._lane.carry(message)

    def _close_lane(self) -> None:
        if self._lane:
            self._lane.close()
            self._lane = None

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
