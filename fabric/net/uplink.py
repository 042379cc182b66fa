"""A publisher on its two sockets: PUSH for output, DEALER for what comes back."""

import os
import time

import zmq

from stepwire.fabric.clock import ClockOffset
from stepwire.fabric.net import sockets
from stepwire.fabric.net.client import REPLY
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits, wire
from stepwire.schemas.contact import Contact
from stepwire.schemas.messages import Ack, Attach, FromHub, GetTime, HubTime, Request, ToHub

_REATTACH_SECONDS = 0.45
_LAST_RECONNECT_SECONDS = 30.0
_CLOCK_SECONDS = 30.0


class Uplink:
    def __init__(self, contact: Contact, publisher: Publisher, now: float, join: ToHub | None = None) -> None:
        """`join` is for a step that the collector may not know yet. It is repeated until answered."""
        self.publisher = publisher
        self._join = join
        self._contact = contact
        self._clock = ClockOffset()
        self._clock_asked = now
        self._reconnect_seconds = limits.LINK_SILENCE_SECONDS
        self._connect(now)

    def close(self) -> None:
        self._push.close()
        self.socket.close()

    def send(self, message: ToHub) -> None:
        sockets.send(self.socket, wire.encode(Request(0, message)))

    def flush(self, now: float) -> None:
        """Sends what the publisher has, and mends the link if the hub has gone quiet."""
        # Another host's clock is measured before its first answer, and nothing may go out unshifted.
        may_send = self.publisher.answered or not self._contact.remote
        for message in self.publisher.outgoing(now):
            if may_send:
                sockets.send(self._push, message)
        if now - self._clock_asked > _CLOCK_SECONDS:
            self._clock_asked = now
            self._ask_time()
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
                withheld = self._join or (self._contact.remote and not self.publisher.answered)
                self.publisher.acknowledge(body)
                if withheld:
                    self._join = None
                    self.publisher.resend()  # also what overtook the join, which was dropped
                    self.publisher.suspect_loss()
            elif isinstance(body, HubTime):
                if self._clock.learn(body, time.time_ns()):
                    self._ask_time()
                self.publisher.set_clock_offset(self._clock.ns)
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

    def _ask_time(self) -> None:
        if self._contact.remote:
            sockets.send(self.socket, wire.encode(Request(1, GetTime(time.time_ns()))))

    def _attach(self, now: float) -> None:
        self._attached = now
        self._ask_time()
        if self._join:
            self.send(self._join)
        self.send(Attach(self.publisher.step, self.publisher.source, os.getpid()))
