"""The free room where tasks work and write. Any of these calls may hang with its file server."""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress

from stepwire.daemons.host.mounts import mount_on
from stepwire.daemons.host.user_quota import UNLIMITED, quota_left
from stepwire.daemons.node.usage.files import field, read
from stepwire.schemas.usage import Room

_PROCESSES, _DESCRIPTORS, _PLACES = 4, 256, 8
_NO_FILE = re.compile(rb"/(dev(?!/shm/)|proc|sys)/|/memfd:|[^/]")
_PATH_BYTES = 256


def _written_folders(pid: int) -> Iterator[tuple[int, bytes]]:
    """Each with its mount. /proc tells these without a call to a file server."""
    for fd in os.listdir(f"/proc/{pid}/fd")[:_DESCRIPTORS]:
        with suppress(OSError):
            name = os.readlink(link := f"/proc/{pid}/fd/{fd}".encode())
            if not _NO_FILE.match(name) and os.lstat(link).st_mode & stat.S_IWUSR:
                yield field(read(f"/proc/{pid}/fdinfo/{fd}"), b"mnt_id"), os.path.dirname(name)


class Rooms:
    def __init__(self) -> None:
        self._places: dict[object, tuple[bytes, bytes, bool]] = {}
        """The path by which we reach each, the task's name for it, and whether a file was open there."""
        self.asking = b""

    def _find_places(self, pid: int) -> None:
        """They are remembered, since the last look comes when the tasks are gone."""
        is_contained = os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
        root = b"/proc/%d/root" % pid if is_contained else b""
        found: list[tuple[object, bytes, bool]] = [("cwd", os.readlink(b"/proc/%d/cwd" % pid), False)]
        found += [(mount, folder, True) for mount, folder in _written_folders(pid)]
        found += [(folder, folder, False) for folder in (b"/tmp", b"/dev/shm")]
        for key, folder, is_written in found:
            if key in self._places or len(self._places) < _PLACES:
                self._places[key] = root + folder, folder, is_written

    def read(self, pids: Collection[int], ms: int) -> list[Room]:
        for pid in list(pids)[:_PROCESSES]:
            with suppress(OSError):
                self._find_places(pid)
        rooms: dict[int, Room] = {}
        for path, name, is_written in sorted(self._places.values(), key=lambda each: not each[2]):
            self.asking = name
            with suppress(OSError):
                if (device := os.stat(path).st_dev) not in rooms:
                    rooms[device] = _room(
                        path, device, Room(name[:_PATH_BYTES], ms, 0, 0, is_written=is_written)
                    )
        return [room for room in rooms.values() if room.total_bytes]


def _room(path: bytes, device: int, place: Room) -> Room:
    space = os.statvfs(path)
    if space.f_flag & os.ST_RDONLY:
        return place
    # The kernel's own quotas are not asked for: on a frozen disk, not even SIGKILL ends that call.
    quota = quota_left(os.fsdecode(path)) if mount_on(device)[0].startswith(b"nfs") else None
    return Room(
        place.path,
        place.ms,
        space.f_bavail * space.f_frsize,
        space.f_blocks * space.f_frsize,
        space.f_favail if space.f_files else None,
        None if quota == UNLIMITED else quota,
        place.is_written,
    )
