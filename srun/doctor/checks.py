"""The checks that need no job, and are the same for every back end."""

import os
import shutil
import tempfile

from stepwire.daemons.host.home import Home
from stepwire.daemons.host.settings import read_settings
from stepwire.daemons.node.sensors.tools.stack_tools import py_spy
from stepwire.daemons.store.retention import measure
from stepwire.daemons.store.room import RoomGauge
from stepwire.fabric.journal.disk import make_private_folder
from stepwire.schemas import limits
from stepwire.schemas.text import size_text
from stepwire.srun.backends.base import Check

_LITTLE_ROOM_BYTES = 100 * limits.MIB


def check_home(home: Home) -> Check:
    try:
        make_private_folder(home.root)
        with tempfile.TemporaryFile(dir=home.root, buffering=0) as file:
            file.write(b".")
            os.fsync(file.fileno())
    except OSError as error:
        advice = "make room there, or set STEPWIRE_HOME to a folder that the nodes share"
        return Check("home", "failed", f"{home.root} cannot be written: {error.strerror}", advice)
    used, settings = measure(home.jobs)[1], read_settings()
    room = RoomGauge(home.root).measure(used, None)
    share = min(settings.total_quota_bytes, room.share(settings, used, 0))
    text = f"journals take {size_text(used)} of {size_text(share)} in {home.root}"
    if share < _LITTLE_ROOM_BYTES and share < settings.total_quota_bytes:
        return Check("home", "warning", text, "to keep more, make room there, or move STEPWIRE_HOME")
    if not room.knows_quota and share < settings.total_quota_bytes:
        advice = "set STEPWIRE_TOTAL_QUOTA to about a tenth of the room that `quota -s` shows"
        return Check("home", "warning", f"{text}, whose quota is unknown", advice)
    return Check("home", "ok", text)


def check_stack_tools() -> Check:
    """On this host. The nodes are mostly alike."""
    if py_spy() is None:
        advice = "install Stepwire again, or put a py-spy on PATH: `cargo install py-spy` builds one"
        return Check("stacks", "warning", "py-spy is missing: a hang names no line", advice)
    if not (shutil.which("eu-stack") or shutil.which("gdb")):
        return Check(
            "stacks", "warning", "there are tools for Python only", "for C and Fortran, load gdb or elfutils"
        )
    return Check("stacks", "ok", "there are tools for Python, C and Fortran")
