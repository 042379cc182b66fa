"""A finished segment as blocks of zstd. It reads back byte for byte, so positions and checksums hold."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from xxhash import xxh32_intdigest

from stepwire.fabric.journal import records
from stepwire.schemas import limits
from stepwire.schemas.wire import FileFormat

FORMAT: FileFormat[None] = FileFormat("journal", 2, None)
_MAGIC = b"\xf5SWZ"  # a later version of the format needs another
_FIELDS = struct.Struct("<4sIII")  # magic; offset and size in the plain segment; size here
_HEADER_BYTES = _FIELDS.size + 4
_BLOCK_BYTES = 64 * limits.KIB
_LEAST_BYTES = 32 * limits.KIB
_LEVEL = 1  # on logs, higher ones are slower and hardly smaller
START_BYTES = len(FORMAT.header) + len(_MAGIC)


class Block(NamedTuple):
    plain_offset: int
    plain_size: int
    offset: int
    size: int


def is_compressed(start: bytes) -> bool:
    """By the first `START_BYTES` of a file. One of the two signs may be damaged."""
    return start.startswith(FORMAT.header) or start.endswith(_MAGIC)


def _cuts(segment: bytes) -> Iterator[int]:
    """Between records. The first and the last describe the step, and get blocks of their own."""
    start, offset = 0, len(records.SEGMENT_FORMAT.header)
    first = offset
    while offset < len(segment):
        header = records.peek(segment, offset)
        end = offset + (header[2] if header else _BLOCK_BYTES)
        if offset > first and (not start or end >= len(segment) or end - start > _BLOCK_BYTES):
            yield (start := offset)
        offset = end
    yield len(segment)


def compress(segment: bytes) -> bytes:
    import zstandard

    compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True)
    parts, start = [FORMAT.header], 0
    for end in _cuts(segment):
        frame = compressor.compress(memoryview(segment)[start:end])
        fields = _FIELDS.pack(_MAGIC, start, end - start, len(frame))
        parts += [fields, xxh32_intdigest(fields).to_bytes(4, "little"), frame]
        start = end
    return b"".join(parts)


def compress_if_worthwhile(segment: bytes) -> bytes | None:
    if len(segment) < _LEAST_BYTES or len(smaller := compress(segment)) > len(segment) * 7 // 8:
        return None
    return smaller


def find_blocks(file: bytes) -> list[Block]:
    """Each block says where it belongs, so there is no index whose damage could cost them all."""
    blocks, offset = [], 0
    while 0 <= (offset := file.find(_MAGIC, offset)) <= len(file) - _HEADER_BYTES:
        fields, body = file[offset : offset + _FIELDS.size], offset + _HEADER_BYTES
        if xxh32_intdigest(fields) == int.from_bytes(file[body - 4 : body], "little"):
            _, plain_offset, plain_size, size = _FIELDS.unpack(fields)
            blocks.append(Block(plain_offset, plain_size, body, size))
            offset = body + size
        else:
            offset += 1
    return blocks


@lru_cache(maxsize=2)  # a reader asks for a record's header, and then for the record
def expand(frame: bytes, plain_size: int) -> bytes:
    """Empty for a damaged block."""
    import zstandard

    try:
        if zstandard.frame_content_size(frame) == plain_size:
            return zstandard.ZstdDecompressor().decompress(frame)
    except zstandard.ZstdError:
        pass
    return b""
