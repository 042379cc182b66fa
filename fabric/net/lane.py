"""Large messages to a hub on the same host wait in shared memory, and only a ticket crosses the socket.

A ticket keeps its message's place in the order, and may be lost like any message. Each slot has a flag that
the sender sets and the hub clears, so neither ever waits for the other: without a free slot, the message
itself is sent.
"""

import mmap
import os

from stepwire.fabric.net import shared_memory
from stepwire.schemas import limits, wire
from stepwire.schemas.contact import SharedMemory
from stepwire.schemas.errors import Malformed
from stepwire.schemas.frames import Ticket
from stepwire.schemas.wire import Buffer, Codec

TICKET_BYTES = 64
TICKET_PREFIX = wire.encode(Ticket(SharedMemory(0, 0, 0, 0)))[: len(wire.PREFIX) + 2]
_TICKET: Codec[Ticket] = Codec(Ticket)
_SLOTS = 5
_ACCEPTED = _SLOTS
"""The flag after those of the slots."""
_FLAG_BYTES = 4 * limits.KIB
_SLOT_BYTES = limits.FRAME_BYTES + 16 * limits.KIB
_LANE_BYTES = _FLAG_BYTES + _SLOTS * _SLOT_BYTES


class Lane:
    """The sender's end. It carries nothing until the hub has accepted its `offer`."""

    def __init__(self) -> None:
        self._memory = shared_memory.create(_LANE_BYTES)
        try:
            self._map = mmap.mmap(self._memory.fd, _LANE_BYTES)
        except OSError:
            os.close(self._memory.fd)
            raise
        self.offer = wire.encode(Ticket(self._memory))

    def close(self) -> None:
        self._map.close()
        os.close(self._memory.fd)

    def carry(self, message: Buffer) -> Buffer:
        """What to send in the message's place."""
        slot = self._map.find(b"\0", 0, _SLOTS)
        if slot < 0 or not self._map[_ACCEPTED] or len(message) > _SLOT_BYTES:
            return message
        start = _FLAG_BYTES + slot * _SLOT_BYTES
        self._map[start : start + len(message)] = message
        self._map[slot] = 1
        return wire.encode(Ticket(self._memory, slot, len(message)))


class Lanes:
    """The hub's ends. A ticket names its lane in full, so any of them may be let go at any time."""

    def __init__(self) -> None:
        self._maps: dict[SharedMemory, mmap.mmap] = {}
        self._used: set[SharedMemory] = set()
        self._lent: tuple[mmap.mmap, int] | None = None
        os.register_at_fork(after_in_child=self._forget)  # or each logger would keep the memory

    def redeem(self, message: Buffer) -> memoryview | None:
        """The ticket's message, valid until `release`. None for an offer, or if the lane is gone."""
        ticket = _TICKET.decode(message)
        if ticket.lane.size != _LANE_BYTES or ticket.slot >= _SLOTS or ticket.size > _SLOT_BYTES:
            raise Malformed("no such slot")
        if not ticket.size and len(self._maps) >= limits.LANES:
            return None
        if (lane := self._maps.get(ticket.lane) or self._open(ticket.lane)) is None:
            return None
        self._used.add(ticket.lane)
        if not ticket.size:
            lane[_ACCEPTED] = 1
            return None
        self._lent = lane, ticket.slot
        start = _FLAG_BYTES + ticket.slot * _SLOT_BYTES
        return memoryview(lane)[start : start + ticket.size]

    def release(self) -> None:
        if self._lent:
            (lane, slot), self._lent = self._lent, None
            lane[slot] = 0

    def drop_idle(self) -> None:
        """Lets go of those that have carried nothing since the last call."""
        self.release()
        self._maps = {memory: lane for memory, lane in self._maps.items() if memory in self._used}
        self._used.clear()

    def _forget(self) -> None:
        self._maps, self._lent = {}, None

    def _open(self, memory: SharedMemory) -> mmap.mmap | None:
        if (fd := shared_memory.borrow(memory)) is None:
            return None
        if len(self._maps) >= limits.LANES:
            del self._maps[next(iter(self._maps))]
        try:
            self._maps[memory] = mmap.mmap(fd, _LANE_BYTES)
        except OSError:
            return None
        finally:
            os.close(fd)
        return self._maps[memory]
