"""A small state that is saved in place, so that neither a full disk nor a kill in mid-write loses it."""

import os
import struct

from xxhash import xxh3_64_intdigest

from stepwire.daemons.node.echo import open_reserved
from stepwire.schemas import limits

_SLOT_BYTES = 128 * limits.KIB
_HEAD = struct.Struct("<QQQ")
"""The number of the save, its length and its xxh3."""


class CheckpointFile:
    """Saves go to two slots in turn. Raises OSError if there is no room for them."""

    def __init__(self, path: str) -> None:
        self._fd = open_reserved(path, 2 * _SLOT_BYTES)
        self._count, self.found = max(map(self._read_slot, (0, 1)))

    def save(self, data: bytes) -> None:
        if _HEAD.size + len(data) <= _SLOT_BYTES:
            self._count += 1
            head = _HEAD.pack(self._count, len(data), xxh3_64_intdigest(data))
            os.pwrite(self._fd, head + data, self._count % 2 * _SLOT_BYTES)

    def _read_slot(self, slot: int) -> tuple[int, bytes]:
        content = os.pread(self._fd, _SLOT_BYTES, slot * _SLOT_BYTES)
        count, length, digest = _HEAD.unpack_from(content)
        data = content[_HEAD.size :][:length]
        return (count, data) if xxh3_64_intdigest(data) == digest else (0, b"")
