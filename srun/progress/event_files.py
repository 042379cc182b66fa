"""The scalars in TensorBoard's event files, which are protocol buffers in TFRecord frames.

The libraries that read them need TensorFlow, gRPC or NumPy, and four messages are all that we use.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO

from stepwire.schemas import limits

HEADER = struct.Struct("<QI")
_LARGEST_EVENT_BYTES = limits.MIB
"""Larger ones hold pictures or graphs."""
_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_FIXED_BYTES = {1: 8, 5: 4}
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_TYPES = {1: _FLOAT, 2: _DOUBLE}


@lru_cache(maxsize=1024)
def _checksum(length: int) -> int:
    """CRC-32C, masked as TFRecord does."""
    crc = 0xFFFFFFFF
    for byte in length.to_bytes(8, "little"):
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_event_file(start: bytes) -> bool:
    if len(start) < HEADER.size:
        return False
    length, checksum = HEADER.unpack_from(start)
    return bool(checksum == _checksum(length))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number has no end")


def _fields(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each one's number, and its value as a whole number or as bytes."""
    at = 0
    while at < len(data):
        key, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        size, at = (_FIXED_BYTES[key & 7], at) if key & 7 in _FIXED_BYTES else _varint(data, at)
        if key & 7:
            yield key >> 3, 0, data[at : (at := at + size)]
        else:
            yield key >> 3, size, b""


def _scalar(value: dict[int, bytes]) -> float | None:
    data, form = value.get(_SIMPLE_VALUE, b""), _FLOAT
    if _TENSOR in value:
        tensor = {number: (whole, content) for number, whole, content in _fields(value[_TENSOR])}
        if tensor.get(_DTYPE, (0,))[0] not in _TYPES:
            return None
        form = _TYPES[tensor[_DTYPE][0]]
        data = b"".join(tensor[each][1] for each in (_CONTENT, _FLOATS, _DOUBLES) if each in tensor)
    return float(form.unpack(data)[0]) if len(data) == form.size else None


def scalars_in(file: BinaryIO) -> Iterator[tuple[float, int, str, float]]:
    """Seconds, step, tag and value. The last event may be unfinished. Damage raises ValueError."""
    while len(header := file.read(HEADER.size)) == HEADER.size:
        if not is_event_file(header):
            raise ValueError(f"it is damaged at byte {file.tell() - HEADER.size}")
        length = HEADER.unpack(header)[0]
        if length > _LARGEST_EVENT_BYTES:
            file.seek(length + 4, 1)
            continue
        if len(data := file.read(length + 4)) < length + 4:
            return
        seconds, step, summary = 0.0, 0, b""
        for number, whole, content in _fields(data[:length]):
            if number == _WALL_TIME and len(content) == _DOUBLE.size:
                seconds = _DOUBLE.unpack(content)[0]
            step, summary = whole if number == _STEP else step, content if number == _SUMMARY else summary
        for _, _, entry in _fields(summary):
            value = {number: content for number, _, content in _fields(entry)}
            if (scalar := _scalar(value)) is not None and step < 1 << 63:
                yield seconds, step, value.get(_TAG, b"").decode(errors="replace"), scalar
