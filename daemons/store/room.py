"""How much of the state folder's disk the journals may take. Jobs need the rest for their own files."""

import math
import os
import time

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.host.user_quota import UNLIMITED, quota_left
from stepwire.schemas import limits
from stepwire.schemas.stored import Settings

_QUOTA_SECONDS = 5.0
_UNKNOWN_QUOTA_SECONDS = 600.0
_DOUBLING_SECONDS = 3600.0
_BLOCKS_OF_A_STEP_BYTES = 16 * limits.KIB
"""What the folders and files of a step take, however little it writes."""


class Refusal(Struct, frozen=True):
    """A write ran into a quota that could not be seen."""

    time: float
    used_bytes: int


class Room(Struct, frozen=True, kw_only=True):
    free_bytes: int
    knows_quota: bool = True
    refusal: Refusal | None = None

    def share(self, settings: Settings, used_bytes: int, now: float) -> int:
        """Of what would be free without the journals, which now take `used_bytes`."""
        if (percent := settings.disk_share_percent) == 100:
            return UNLIMITED
        share = (self.free_bytes + used_bytes) * percent // 100
        if not self.knows_quota and settings.total_quota_bytes == limits.TOTAL_QUOTA_BYTES:
            share = min(share, limits.UNKNOWN_QUOTA_SHARE_BYTES)
        if self.refusal:  # only growing again can show that the user has made room
            then = max(limits.LEAST_ROOM_BYTES, self.refusal.used_bytes * percent // 100)
            share = min(share, then << min(32, max(0, int((now - self.refusal.time) / _DOUBLING_SECONDS))))
        return max(limits.LEAST_ROOM_BYTES, share)


def within(settings: Settings, share_bytes: int) -> Settings:
    return replace(
        settings,
        total_quota_bytes=min(settings.total_quota_bytes, share_bytes),
        kept_steps=min(settings.kept_steps, share_bytes // _BLOCKS_OF_A_STEP_BYTES),
    )


class RoomGauge:
    """Its calls may block, as any on the state folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._quota_bytes: int | None = None
        self._used_bytes = 0
        self._ask_at = -math.inf

    def refusal(self, used_bytes: int) -> Refusal | None:
        """For a write that has run into a quota. None if the quota that we know explains that."""
        if self._quota_bytes is not None:
            self._ask_at = -math.inf
        is_seen = self.measure(used_bytes, None).free_bytes < limits.SEGMENT_BYTES
        return None if is_seen and self._quota_bytes is not None else Refusal(time.time(), used_bytes)

    def measure(self, used_bytes: int, refusal: Refusal | None) -> Room:
        folder = self._folder
        while not os.path.exists(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        if time.monotonic() >= self._ask_at:
            self._quota_bytes, self._used_bytes = quota_left(folder or "."), used_bytes
            pause = _UNKNOWN_QUOTA_SECONDS if self._quota_bytes is None else _QUOTA_SECONDS
            self._ask_at = time.monotonic() + pause
        space = os.statvfs(folder or ".")
        free_bytes = (
            space.f_bavail * space.f_frsize if space.f_blocks else UNLIMITED
        )  # some FUSE mounts say 0
        if self._quota_bytes is not None:
            free_bytes = min(free_bytes, max(0, self._quota_bytes - max(0, used_bytes - self._used_bytes)))
        return Room(free_bytes=free_bytes, knows_quota=self._quota_bytes is not None, refusal=refusal)
