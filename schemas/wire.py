"""Versioned encodings of messages and stored files."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar, get_args

import msgspec

from stepwire.schemas.errors import Malformed, VersionError

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview

WIRE_VERSION = 1
PREFIX = b"SW" + bytes([WIRE_VERSION])
REFUSAL_PREFIX = b"SW\0"
"""Followed by plain text, in every version, so that any peer can read why it was turned away."""

_encoder = msgspec.msgpack.Encoder()
_DECODE_ERRORS = (msgspec.DecodeError, ValueError, OverflowError, RecursionError, MemoryError)
_FILE_HEADER = re.compile(rb"stepwire-([a-z]+) ([0-9]{1,6})\n")


def pack(value: object) -> bytes:
    return _encoder.encode(value)


def encode(message: object) -> bytearray:
    buffer = bytearray(PREFIX)
    _encoder.encode_into(message, buffer, len(PREFIX))
    return buffer


def payload(message: Buffer) -> memoryview:
    """The message without its prefix."""
    view = memoryview(message)
    prefix = view[: len(PREFIX)]
    if prefix == PREFIX:
        return view[len(PREFIX) :]
    if prefix == REFUSAL_PREFIX:
        raise VersionError(bytes(view[len(PREFIX) : 500]).decode("ascii", "replace"))
    if len(prefix) == len(PREFIX) and prefix[:2] == PREFIX[:2]:
        raise VersionError(
            f"wire versions {prefix[2]} and {WIRE_VERSION} cannot talk to each other: use one release of "
            "Stepwire everywhere, and stop an older fabric with `stepwire down` of its own release"
        )
    raise Malformed("not a Stepwire message")


class Codec(Generic[T]):
    """Decodes one type, building its decoder on first use to keep start-up short."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        _codecs.append(self)

    @cached_property
    def decoder(self) -> msgspec.msgpack.Decoder[T]:
        return msgspec.msgpack.Decoder(self._kind)

    def unpack(self, data: Buffer) -> T:
        try:
            return self.decoder.decode(data)
        except _DECODE_ERRORS as error:
            raise Malformed(f"malformed data: {error}") from None

    def decode(self, message: Buffer) -> T:
        return self.unpack(payload(message))


_codecs: list[Codec[Any]] = []


class _Sealed(msgspec.Struct, array_like=True):
    id: int
    body: msgspec.Raw


class _Tagged(msgspec.Struct):
    type: str


_SEALED: Codec[_Sealed] = Codec(_Sealed)
_TAGGED: Codec[_Tagged] = Codec(_Tagged)


class EnvelopeCodec(Generic[T]):
    """Decodes an id with a body. One decoder for all bodies would add 7 ms to each process's start."""

    def __init__(self, envelope: Callable[[int, Any], T], bodies: Any) -> None:
        self._envelope = envelope
        self._bodies: dict[str, Codec[Any]] = {
            kind.__struct_config__.tag: Codec(kind) for kind in get_args(bodies)
        }

    def decode(self, message: Buffer) -> T:
        sealed = _SEALED.decode(message)
        body = memoryview(sealed.body)
        if (codec := self._bodies.get(_TAGGED.unpack(body).type)) is None:
            raise Malformed("malformed data: no such kind of message")
        return self._envelope(sealed.id, codec.unpack(body))


def prepare_codecs() -> list[object]:
    """Builds all decoders now, so that no forked daemon has to."""
    return [codec.decoder for codec in _codecs]


class FileFormat(Generic[T]):
    """A stored file: the line `stepwire-NAME VERSION`, then its content."""

    def __init__(self, name: str, version: int, kind: Any) -> None:
        self._name = name
        self._version = version
        self._codec: Codec[T] = Codec(kind)
        self.header = f"stepwire-{name} {version}\n".encode()

    def check_version(self, start: Buffer, path: str) -> None:
        """Refuses another version of this format. Bytes that are no header at all pass."""
        match = _FILE_HEADER.match(bytes(start[:40]))
        if match and match[1].decode() == self._name and int(match[2]) != self._version:
            raise VersionError(
                f"{path} has {self._name} format version {int(match[2])} and this release reads "
                f"version {self._version}: upgrade Stepwire"
            )

    def dumps(self, value: T) -> bytes:
        return self.header + pack(value)

    def loads(self, data: bytes, path: str) -> T:
        self.check_version(data, path)
        try:
            if data.startswith(self.header):
                return self._codec.unpack(data[len(self.header) :])
        except Malformed:
            pass
        raise Malformed(f"{path} is damaged, or is not a Stepwire {self._name} file")
