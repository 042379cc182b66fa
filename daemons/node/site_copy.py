"""worker_site as a zip file in memory, so that no task's Python waits for the file server that has ours.

Its path leads through /proc, where no other user can put anything, on this node or another.
"""

import os

with open(f"{os.path.dirname(__file__)}/worker_site/sitecustomize.py", "rb") as _file:
    _SOURCE = _file.read()
_NAME = b"worker_site/sitecustomize.py"


def _numbers(*sized: tuple[int, int]) -> bytes:
    return b"".join(number.to_bytes(size, "little") for size, number in sized)


def copy_site() -> bytes:
    """The entry for PYTHONPATH, which serves for as long as this process lives. zipimport checks no CRC."""
    facts = _numbers((2, 20), (12, 0), (4, len(_SOURCE)), (4, len(_SOURCE)), (2, len(_NAME)), (2, 0))
    member = b"PK\3\4" + facts + _NAME + _SOURCE
    directory = b"PK\1\2" + _numbers((2, 20)) + facts + bytes(14) + _NAME
    end = b"PK\5\6" + _numbers((4, 0), (2, 1), (2, 1), (4, len(directory)), (4, len(member)), (2, 0))
    fd = os.memfd_create("worker_site")
    os.write(fd, member + directory + end)
    return b"/proc/%d/fd/%d/worker_site" % (os.getpid(), fd)
