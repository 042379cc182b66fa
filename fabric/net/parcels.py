"""A large chunk of input for nodes on the sender's host, as a memory file that they splice into the pipes.

Each chunk has a file of its own: a pipe goes on pointing at its pages, so they must never be written again.
"""

import os

from msgspec.structs import replace

from stepwire.fabric.journal.disk import write_all
from stepwire.fabric.net import shared_memory
from stepwire.schemas import limits
from stepwire.schemas.contact import SharedMemory
from stepwire.schemas.messages import Feed

_OPEN_PARCELS = 16
_COPIED_BYTES = 256 * limits.KIB


class Parcels:
    """The sender's end."""

    def __init__(self) -> None:
        self._by_offset: dict[int, SharedMemory] = {}
        self._sample = _pack(memoryview(b""))

    def offer(self, feed: Feed) -> Feed:
        """A poll with an empty parcel, by which each node finds out whether it can open ours."""
        return replace(feed, parcel=self._sample)

    def wrap(self, feed: Feed) -> Feed:
        parcel = self._by_offset.get(feed.offset)
        large = len(feed.data) >= limits.LEAST_SHARED_BYTES
        if parcel is None and large and len(self._by_offset) < _OPEN_PARCELS:
            parcel = _pack(feed.data)
        if parcel is None:
            return feed
        self._by_offset[feed.offset] = parcel
        return replace(feed, data=memoryview(b""), parcel=parcel)

    def release(self, before: int) -> None:
        for offset in [offset for offset in self._by_offset if offset < before]:
            os.close(self._by_offset.pop(offset).fd)

    def close(self) -> None:
        for parcel in filter(None, [self._sample, *self._by_offset.values()]):
            os.close(parcel.fd)


class Parcel:
    """A node's hold on one."""

    def __init__(self, fd: int, size: int) -> None:
        self._fd = fd
        self._size = size

    @classmethod
    def open(cls, memory: SharedMemory) -> "Parcel | None":
        fd = shared_memory.borrow(memory)
        return None if fd is None else cls(fd, memory.size)

    def __len__(self) -> int:
        return self._size

    def __del__(self) -> None:
        os.close(self._fd)

    def write_to(self, fd: int, start: int) -> int:
        """Like os.write of the bytes from `start` on."""
        size = self._size - start
        try:
            return os.splice(self._fd, fd, size, start, flags=os.SPLICE_F_NONBLOCK)
        except (BlockingIOError, BrokenPipeError):
            raise
        except (OSError, AttributeError):  # a terminal, or a Python without splice
            return os.write(fd, os.pread(self._fd, min(size, _COPIED_BYTES), start))


def _pack(data: memoryview) -> SharedMemory | None:
    try:
        memory = shared_memory.create(len(data))
    except OSError:
        return None
    try:
        write_all(memory.fd, [data])
    except OSError:
        os.close(memory.fd)
        return None
    return memory
