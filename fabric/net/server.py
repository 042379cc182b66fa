"""A hub's sockets. Local ones sit in a private folder; TCP ones admit listed CURVE keys only."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

import zmq
from msgspec import Struct
from zmq.utils import z85

from stepwire.fabric.net import sockets
from stepwire.fabric.net.sockets import NOBLOCK, POLLIN, Socket
from stepwire.schemas import limits, wire
from stepwire.schemas.contact import Contact, Identity, KeyPair
from stepwire.schemas.errors import Malformed, StepwireError, VersionError
from stepwire.schemas.messages import FromHub, Reply, Request, ToHub
from stepwire.schemas.wire import Buffer, EnvelopeCodec

_REQUEST = EnvelopeCodec(Request, ToHub)
_OWNER = Identity("owner")
_STRANGER = Identity("viewer")
_ROLES = {"control": {"owner", "node", "viewer"}, "ingest": {"owner", "node"}, "feed": {"owner", "viewer"}}
_MORE = int(zmq.SNDMORE) | NOBLOCK
_BACKLOG = 4096
_QUEUED_PUBLICATIONS = 256
_QUEUED_REQUESTS = 16
_QUEUED_BATCHES = 16  # per node; ZeroMQ may hold 8 KiB for each, however small


class Peer(Struct, frozen=True, gc=False):
    route: bytes
    identity: Identity


class Server:
    def __init__(self) -> None:
        self.dropped = 0
        """Messages that were malformed, oversized, of another version, or not allowed."""
        self._context: zmq.Context[Socket] = zmq.Context(io_threads=2)
        self.control = self._socket(zmq.ROUTER, limits.REQUEST_BYTES)
        self.control.set(zmq.RCVHWM, _QUEUED_REQUESTS)
        self.ingest = self._socket(zmq.PULL, limits.BATCH_BYTES)
        self.ingest.set(zmq.RCVHWM, _QUEUED_BATCHES)
        self.feed = self._socket(zmq.XPUB, 4096)
        self.feed.set(zmq.SNDHWM, _QUEUED_PUBLICATIONS)
        self.feed.set(zmq.XPUB_VERBOSER, 1)
        self._sockets = {"control": self.control, "ingest": self.ingest, "feed": self.feed}
        self.watched: list[tuple[Socket | int, int]] = [(each, POLLIN) for each in self._sockets.values()]
        self.authenticator: Socket | None = None
        self._identify: Callable[[str], Identity | None] = lambda _: None
        self._identities: dict[str, Identity] = {}
        self._admitted_keys: set[str] = set()
        self._listening: dict[Socket, str] = {}
        self._unbound: dict[Socket, str] = {}

    def bind_local(self, contact: Contact) -> None:
        """Must come first: a listener keeps the security options that it was bound with."""
        for name, socket in self._sockets.items():
            socket.bind(getattr(contact, name))

    def bind_tcp(
        self,
        address: str,
        ports: Sequence[int] | None,
        keys: KeyPair,
        identify: Callable[[str], Identity | None],
    ) -> list[int]:
        """Binds control, ingest and feed to the first free ports of the range, or else to any."""
        self._identify = identify
        self.authenticator = sockets.new_socket(zmq.REP, self._context)
        self.authenticator.bind("inproc://zeromq.zap.01")  # first, or CURVE would admit everyone
        self.watched.append((self.authenticator, POLLIN))
        candidates = iter(ports if ports is not None else (0, 0, 0))
        bound = []
        for name, socket in self._sockets.items():
            socket.set(zmq.SNDBUF, -1)
            socket.set(zmq.IPV6, ":" in address)
            socket.set(zmq.TCP_KEEPALIVE, 1)
            socket.set(zmq.TCP_KEEPALIVE_IDLE, 60)
            socket.set(zmq.ZAP_DOMAIN, name.encode())
            socket.set(zmq.CURVE_SECRETKEY, keys.secret.encode())
            socket.set(zmq.CURVE_SERVER, 1)
            bound.append(_bind_free_port(socket, address, candidates))
            self._listening[socket] = socket.get_string(zmq.LAST_ENDPOINT)
        return bound

    def hang_up_on_others(self, keys: Collection[str]) -> bool:
        """To be called at each tick, with the public keys that are still valid.

        ZeroMQ closes connections only by the listener, so all TCP peers have to connect again.
        Returns True while they cannot.
        """
        for socket, endpoint in list(self._unbound.items()):
            with suppress(zmq.ZMQError):  # the port is freed in the background
                socket.bind(endpoint)
                self._listening[socket] = self._unbound.pop(socket)
        if not self._admitted_keys.issubset(keys):
            self._admitted_keys.clear()
            while self._listening:
                socket, endpoint = self._listening.popitem()
                socket.unbind(endpoint)
                self._unbound[socket] = endpoint
        return bool(self._unbound)

    def close(self, linger_seconds: float = 0) -> None:
        for socket in (*self._sockets.values(), self.authenticator):
            if socket is not None:
                socket.close(int(linger_seconds * 1000))
        self._context.term()

    def authenticate(self) -> None:
        while self.authenticator is not None and sockets.readable(self.authenticator):
            version, request, domain, _, _, mechanism, *credentials = self.authenticator.recv_multipart()
            key = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
            identity = self._identify(key) if key else None
            if identity and identity.role in _ROLES[domain.decode()]:
                user = f"{identity.role}:{identity.name}"
                self._identities[user] = identity
                self._admitted_keys.add(key)
                verdict = [b"200", b"OK", user.encode()]
            else:
                self.dropped += 1
                verdict = [b"400", b"unknown key", b""]
            self.authenticator.send_multipart([version, request, *verdict, b""])

    def next_output(self) -> tuple[Buffer, Identity] | None:
        while (frame := sockets.receive(self.ingest)) is not None:
            message = frame.buffer
            if frame.more or not 0 < len(message) <= limits.BATCH_BYTES:
                self._drop(self.ingest, frame)
            else:
                return message, self._sender(frame)
        return None

    def next_request(self) -> tuple[Peer, Request] | None:
        while (first := sockets.receive(self.control)) is not None:
            route, frame = first.bytes, self.control.recv(copy=False)
            if not frame.more and len(frame) <= limits.REQUEST_BYTES:
                try:
                    return Peer(route, self._sender(frame)), _REQUEST.decode(frame.buffer)
                except VersionError as error:
                    self.send(route, wire.REFUSAL_PREFIX + str(error).encode())
                except Malformed:
                    pass
            self._drop(self.control, frame)
        return None

    def next_subscription(self) -> tuple[bytes, int] | None:
        """A topic, and the change in the number of its viewers."""
        while sockets.readable(self.feed):
            message = self.feed.recv()
            if message[:1] in (b"\0", b"\1"):
                return message[1:], 1 if message[0] else -1
            self.dropped += 1
        return None

    def reply(self, route: bytes, request: int, body: FromHub) -> None:
        self.send(route, wire.encode(Reply(request, body)))

    def send(self, route: bytes, message: Buffer | zmq.Frame) -> None:
        self.control.send(route, _MORE)
        self.control.send(message, NOBLOCK, copy=False)

    def publish(self, topic: bytes, payload: bytes) -> None:
        self.feed.send(topic + payload, NOBLOCK)

    def _socket(self, kind: int, max_message_bytes: int) -> Socket:
        socket = sockets.new_socket(kind, self._context)
        # The nodes' output is decrypted on a thread of its own, however much viewers have the other encrypt.
        socket.set(zmq.AFFINITY, 1 if kind == zmq.PULL else 2)
        # Up to here we drop and count. Beyond, ZeroMQ hangs up before it takes any memory.
        socket.set(zmq.MAXMSGSIZE, 2 * max_message_bytes)
        socket.set(zmq.BACKLOG, _BACKLOG)
        return socket

    def _drop(self, socket: Socket, frame: zmq.Frame) -> None:
        while frame.more:
            frame = socket.recv(copy=False)
        self.dropped += 1

    def _sender(self, frame: zmq.Frame) -> Identity:
        if self.authenticator is None:
            return _OWNER
        try:
            user = frame.get(b"User-Id")
        except zmq.ZMQError:
            return _OWNER  # only the private local sockets skip the authenticator
        return self._identities.get(str(user), _STRANGER)


def _bind_free_port(socket: Socket, address: str, candidates: Iterator[int]) -> int:
    host = f"[{address}]" if ":" in address else address
    cause = "the port range has too few ports"
    for port in candidates:
        try:
            socket.bind(f"tcp://{host}:{port or '*'}")
            return int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        except zmq.ZMQError as error:
            cause = error.strerror
    raise StepwireError(
        f"cannot listen on {address}: {cause}; set STEPWIRE_LISTEN to an address or interface of this "
        "host, and STEPWIRE_PORTS to a range with three free ports"
    )
