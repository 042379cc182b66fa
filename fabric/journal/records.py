"""The bytes of a record, and the names of segments."""

import re
import struct
from collections.abc import Sequence

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from stepwire.schemas import limits
from stepwire.schemas.frames import Batch
from stepwire.schemas.steps import StepState
from stepwire.schemas.wire import Buffer, Codec, FileFormat

SEGMENT_FORMAT: FileFormat[None] = FileFormat("journal", 1, None)
OUTAGE_FORMAT: FileFormat[str] = FileFormat("outage", 1, str)
MAGIC = b"\xf5SWR"

_FIELDS = struct.Struct("<4sQqII")  # magic, position, time, number of links, size of the body
_HEADER = struct.Struct("<4sQqIIQ")  # the same, and the checksum
_LINK = struct.Struct("<q")
HEADER_BYTES = _HEADER.size
_BODY: Codec[Batch | StepState] = Codec(Batch | StepState)
_SEGMENT_NAME = re.compile(r"([0-9a-f]{16})\.(seg|gap)")


class Record(Struct, gc=False):
    """A record's number is its position: the count of record bytes before it in the step."""

    position: int
    end: int
    time_ns: int
    raw_links: memoryview
    body: memoryview

    def links(self) -> tuple[int, ...]:
        """For each Output frame, the position of the record with that stream's previous output, or -1."""
        return struct.unpack(f"<{len(self.raw_links) // 8}q", self.raw_links)

    def content(self) -> Batch | StepState:
        return _BODY.unpack(self.body)


class Segment(Struct, frozen=True, order=True, gc=False):
    start: int
    trimmed: bool = False
    """An empty file that marks where retention has removed segments."""

    @property
    def name(self) -> str:
        return f"{self.start:016x}.{'gap' if self.trimmed else 'seg'}"

    @property
    def outage_name(self) -> str:
        """A file that says why the records just before this segment were never stored."""
        return f"{self.start:016x}.outage"

    def offset(self, position: int) -> int:
        return position - self.start + len(SEGMENT_FORMAT.header)


def segments_among(names: Sequence[str]) -> list[Segment]:
    matches = filter(None, map(_SEGMENT_NAME.fullmatch, names))
    return sorted(Segment(int(match[1], 16), match[2] == "gap") for match in matches)


def record_head(position: int, time_ns: int, links: Sequence[int], body: Buffer) -> bytes:
    """All of a record that comes before its body."""
    fields = _FIELDS.pack(MAGIC, position, time_ns, len(links), len(body))
    raw_links = b"".join(map(_LINK.pack, links))
    checksum = xxh3_64_intdigest(body, xxh3_64_intdigest(fields + raw_links))
    return fields + checksum.to_bytes(8, "little") + raw_links


def peek(data: Buffer, start: int = 0) -> tuple[int, int, int] | None:
    """The position, time and size that a header claims, unchecked."""
    if len(data) - start < HEADER_BYTES:
        return None
    magic, position, time_ns, links, body_bytes = _FIELDS.unpack_from(data, start)
    size = HEADER_BYTES + links * 8 + body_bytes
    return (position, time_ns, size) if magic == MAGIC and size <= limits.RECORD_BYTES else None


def parse(data: Buffer, start: int = 0) -> Record | None:
    """The record at `start`, if it is whole and its checksum holds."""
    if len(data) - start < HEADER_BYTES:
        return None
    _, position, time_ns, links, body_bytes, checksum = _HEADER.unpack_from(data, start)
    view = memoryview(data)
    body_start = start + HEADER_BYTES + links * 8
    end = body_start + body_bytes
    if end > len(view):
        return None
    raw_links, body = view[start + HEADER_BYTES : body_start], view[body_start:end]
    seed = xxh3_64_intdigest(bytes(view[start : start + _FIELDS.size]) + raw_links)
    if xxh3_64_intdigest(body, seed) != checksum:
        return None
    return Record(position, position + end - start, time_ns, raw_links, body)
