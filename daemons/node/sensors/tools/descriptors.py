"""What a process has open, from /proc alone. No file is touched, so no server is asked."""

import os
from contextlib import suppress

_MOST = 4096


def descriptors(pid: int) -> dict[int, bytes]:
    """Each one's path, or a name such as `socket:[4711]`."""
    found = {}
    with suppress(OSError):
        for fd in os.listdir(folder := b"/proc/%d/fd/" % pid)[:_MOST]:
            with suppress(OSError):
                found[int(fd)] = os.readlink(folder + fd)
    return found


def threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")[:_MOST]
    except OSError:
        return []
