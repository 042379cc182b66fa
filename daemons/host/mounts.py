"""What kind of file system a path lies on."""

import os

from stepwire.daemons.host.stand_in import read_proc

SERVED_KINDS = (b"nfs", b"lustre", b"gpfs", b"beegfs", b"panfs", b"cifs", b"smb", b"wekafs")
"""Those whose server keeps the quotas."""


def mount_of(path: str) -> list[bytes]:
    """Its type, its source and its options. A path that is yet to be made counts as its parent."""
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    device = os.stat(path or ".").st_dev
    number = b"%d:%d" % (os.major(device), os.minor(device))
    for line in read_proc(os.getpid(), "mountinfo").splitlines():
        if line.split()[2] == number:
            return line.partition(b" - ")[2].split(b" ")[:3]
    return [b"", b"", b""]


def is_on_file_server(path: str) -> bool:
    """Each touch of such a path is a call to somebody else, and may hang."""
    try:
        return mount_of(path)[0].startswith((*SERVED_KINDS, b"ceph", b"fuse"))
    except OSError:
        return False
