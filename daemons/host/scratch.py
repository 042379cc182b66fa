"""How much of a node's own disk we may use. A task's parent imports this, so it is small."""

import os

from stepwire.daemons.host.stand_in import read_proc

_SHARE_OF_FREE = 4


def scratch_bytes(folder: str, *, on_disk: int, in_memory: int) -> int:
    """At most a quarter of what is free. A memory file system counts against the job's memory limit."""
    device = os.stat(folder).st_dev
    number = b"%d:%d" % (os.major(device), os.minor(device))
    mounts = read_proc(os.getpid(), "mountinfo").splitlines()
    is_memory = any(line.split()[2] == number and b" - tmpfs " in line for line in mounts)
    space = os.statvfs(folder)
    return min(in_memory if is_memory else on_disk, space.f_bavail * space.f_frsize // _SHARE_OF_FREE)
