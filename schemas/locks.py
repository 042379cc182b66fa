"""File locks, as a node reports them."""

import os

from msgspec import Struct

from stepwire.schemas.readings import ReadingFormat

END_OF_FILE = 2**63 - 1


class Lock(Struct, frozen=True, omit_defaults=True):
    """One that is held, or wanted. What is not known of it has the default, which conflicts with most."""

    path: bytes
    volume: str
    """A node's device, or the type of a file system whose locks reach across nodes."""
    is_shared_volume: bool = False
    inode: int = 0
    is_flock: bool | None = None
    exclusive: bool = True
    start: int = 0
    end: int = END_OF_FILE
    pid: int = 0
    program: bytes = b""
    job: int = 0
    """Of a process that is not of this step."""

    def is_of_same_file(self, other: "Lock") -> bool:
        if self.volume != other.volume:
            return False
        if self.is_shared_volume:
            same_name = os.path.basename(self.path) == os.path.basename(other.path)
            return self.path == other.path or (same_name and self.inode == other.inode != 0)
        return self.inode == other.inode if self.inode and other.inode else self.path == other.path

    def is_kept_out_by(self, held: "Lock") -> bool:
        # A node keeps flock and fcntl apart, and a file server does not.
        same_kind = self.is_shared_volume or self.is_flock in (None, held.is_flock)
        overlaps = self.start <= held.end and held.start <= self.end
        return self.is_of_same_file(held) and same_kind and overlaps and (self.exclusive or held.exclusive)


class Locks(Struct, frozen=True, omit_defaults=True):
    held: list[Lock] = []
    wanted: list[Lock] = []
    perhaps_wanted: list[Lock] = []
    """It waits for a lock, the kernel does not say for which, and it has these files open."""
    polls: bool = False
    """Its stack is in a library that tries a lock again and again."""
    strangers: list[Lock] = []
    """The node's other locks on the files that it may want."""


LOCKS = ReadingFormat("locks", 1, Locks)
