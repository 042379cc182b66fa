"""The scalars in TensorBoard's event files, which are protocol buffers in TFRecord frames.

The libraries that read them need TensorFlow, gRPC or NumPy, and four messages are all that we use.
"""

import struct
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO

from stepwire.schemas import limits

HEADER = struct.Struct("<QI")
_LARGEST_EVENT_BYTES = limits.MIB
"""Larger ones hold pictures or graphs."""
_CHECKED_BYTES = limits.KIB
"""Scalars are smaller, and checking histograms would take most of the time."""
_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_FIXED_BYTES = {1: 8, 5: 4}
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_TYPES = {1: _FLOAT, 2: _DOUBLE}


@cache
def _remainders() -> list[int]:
    table = [*range(256)]
    for _ in range(8):
        table = [each >> 1 ^ 0x82F63B78 * (each & 1) for each in table]
    return table


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as TFRecord does."""
    crc, table = 0xFFFFFFFF, _remainders()
    for byte in data:
        crc = crc >> 8 ^ table[crc & 0xFF ^ byte]
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_event_file(start: bytes) -> bool:
    return len(start) >= HEADER.size and HEADER.unpack_from(start)[1] == _checksum(start[:8])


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
    for start in iter(file.tell, None):
        if len(header := file.read(HEADER.size)) < HEADER.size:
            return
        if not is_event_file(header):
            raise ValueError(f"it is damaged at byte {start}")
        length = HEADER.unpack(header)[0]
        if length > _LARGEST_EVENT_BYTES:
            file.seek(length + 4, 1)
            continue
        if len(data := file.read(length + 4)) < length + 4:
            return
        if length < _CHECKED_BYTES and _checksum(data[:length]) != int.from_bytes(data[length:], "little"):
            raise ValueError(f"it is damaged at byte {start}")
        seconds, step, summary = 0.0, 0, b""
        for number, whole, content in _fields(data[:length]):
            if number == _WALL_TIME and len(content) == _DOUBLE.size:
                seconds = _DOUBLE.unpack(content)[0]
            step, summary = whole if number == _STEP else step, content if number == _SUMMARY else summary
        for _, _, entry in _fields(summary):
            value = {number: content for number, _, content in _fields(entry)}
            if (scalar := _scalar(value)) is not None and step < 1 << 63:
                yield seconds, step, value.get(_TAG, b"").decode(errors="replace"), scalar
