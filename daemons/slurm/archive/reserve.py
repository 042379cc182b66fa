"""Room that is kept back for the last records of a job that uses up the quota. They say why it failed."""

import os
from contextlib import suppress

from stepwire.daemons.host.home import Home
from stepwire.fabric.journal.disk import create_file, remove_file
from stepwire.schemas import limits

_MOST_BYTES = 256 * limits.KIB
_LEAST_BYTES = 32 * limits.KIB
_ROOM_DIVISOR = 8


def keep_reserve(home: Home, room_bytes: int) -> None:
    """One serves all jobs of a state folder."""
    path, size = f"{home.root}/reserve", min(_MOST_BYTES, room_bytes // _ROOM_DIVISOR)
    if size >= _LEAST_BYTES and not os.path.exists(path):
        with suppress(OSError):
            create_file(path, os.urandom(size))  # a server may compress zeros away


def give_up_reserve(home: Home) -> bool:
    """Whether there was one."""
    if found := os.path.exists(path := f"{home.root}/reserve"):
        remove_file(path)
    return found
