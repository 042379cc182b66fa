"""A name for a file that is the same on every node that sees it, and survives a rename."""

import os
from functools import cache

from xxhash import xxh3_128_hexdigest

from stepwire.daemons.host.processes import boot_id

_SHARED = (
    "nfs",
    "lustre",
    "gpfs",
    "cifs",
    "smb",
    "ceph",
    "beegfs",
    "panfs",
    "wekafs",
    "fuse.",
    "9p",
    "virtiofs",
)


@cache
def _file_system(device: int) -> bytes:
    """Device numbers differ from client to client, so a network file system goes by its server's export."""
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with open("/proc/self/mountinfo", "rb") as mounts:
        for line in mounts:
            kind, source = line.partition(b" - ")[2].split()[:2]
            if line.split()[2] == number and kind.decode(errors="replace").startswith(_SHARED):
                return source
    return boot_id().encode() + number


def file_identity(status: os.stat_result) -> str:
    return xxh3_128_hexdigest(b"%b %d" % (_file_system(status.st_dev), status.st_ino))
