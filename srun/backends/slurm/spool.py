"""Reading what a running collector has and the state folder does not have yet."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from stepwire.daemons.host import processes
from stepwire.daemons.slurm.records import HubAddress
from stepwire.fabric.journal.disk import Files
from stepwire.fabric.journal.records import OUTAGE_FORMAT, Segment, segments_among
from stepwire.fabric.net.client import Client, RemoteFiles
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import StepwireError, Unreachable

T = TypeVar("T")

_ANSWER_SECONDS = 2.0
_NOT_STORED = "the state folder has not taken this part of the journal"


def contact_of(address: HubAddress) -> Contact:
    """The same host need not mean the same /tmp: Slurm can give each job its own."""
    here = address.process.machine == processes.machine()
    visible = here and os.path.exists(address.local.control.removeprefix("ipc://"))
    return address.local if visible else address.remote


def is_listening(address: HubAddress) -> bool:
    from stepwire.daemons.host.addresses import connection_error

    alive = processes.is_alive(address.process)
    if alive is None:  # a collector that got no port has only its local sockets
        return address.remote.remote and connection_error(address.remote) is None
    return alive


class SpoolReader:
    """A collector's files. Nothing is there while it is away, and a silent one gets half of our time."""

    def __init__(self, address: HubAddress) -> None:
        self._address = address
        self._client: Client | None = None
        self._silent_until = 0.0

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        """It connects again if it is used again."""
        if self._client:
            self._client.close()
        self._client = None

    def names(self, folder: str) -> list[str]:
        return self._ask(lambda files: files.names(folder), [])

    def read(self, path: str, offset: int, size: int) -> bytes:
        return self._ask(lambda files: files.read(path, offset, size), b"")

    def _ask(self, question: Callable[[Files], T], nothing: T) -> T:
        began = time.monotonic()
        if began < self._silent_until or processes.is_alive(self._address.process) is False:
            return nothing
        try:
            if self._client is None:
                if not is_listening(self._address):
                    raise Unreachable("nothing listens there")
                self._client = Client(contact_of(self._address))
            return question(RemoteFiles(self._client, _ANSWER_SECONDS))
        except StepwireError:
            self.close()
            self._silent_until = time.monotonic() + (time.monotonic() - began)
            return nothing


class JoinedFiles:
    """One step's journal: what the state folder has, and the rest from the spool, of which it is a copy."""

    def __init__(self, disk: Files, find_spool: Callable[[], SpoolReader | None]) -> None:
        self._disk = disk
        self._find_spool = find_spool
        self._spooled: set[str] = set()
        self._after_drop: str | None = None
        """The outage file of the oldest segment that follows what the spool has dropped."""
        self._was_served = False

    def names(self, folder: str) -> list[str]:
        # The spool first: what leaves it meanwhile is in the state folder by then.
        spool = self._find_spool()
        found = segments_among(spool.names(folder)) if spool else []
        self._spooled = {each.name for each in found if not each.trimmed}
        dropped = next((each.start for each in found if each.trimmed), None)
        later = (each for each in found if dropped is not None and each.start > dropped)
        self._after_drop = next((each.outage_name for each in later), None)
        names = self._spooled.union(self._disk.names(folder))
        self._was_served |= spool is not None
        if self._was_served:
            names.add(Segment(0).name)  # with its collector away and no copy, it has no records for now
        return list(names)

    def read(self, path: str, offset: int, size: int) -> bytes:
        data, name = self._disk.read(path, offset, size), path.rpartition("/")[2]
        if name == self._after_drop:
            return data or OUTAGE_FORMAT.dumps(_NOT_STORED)
        if len(data) < size and name in self._spooled:
            spool = self._find_spool()
            spooled = spool.read(path, offset + len(data), size - len(data)) if spool else b""
            return data + spooled if spooled else self._disk.read(path, offset, size)
        return data
