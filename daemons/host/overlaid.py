"""`python overlaid.py COPY PATH PROGRAM...` runs a program that reads COPY where it opens PATH.

No other process sees that. Where the kernel allows no such namespace, this exits with REFUSED instead.
"""

import os
import sys

REFUSED = 125
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000


def _overlay(copy: bytes, path: bytes) -> bool:
    import ctypes

    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if libc.unshare(_NEW_MOUNTS | (_NEW_USER if user else 0)):
        return False
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items() if user else ():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    mounts = (None, b"/", _RECURSIVE | _SLAVE), (copy, path, _BIND)
    return not any(libc.mount(source, to, None, ctypes.c_ulong(how), None) for source, to, how in mounts)


def main() -> None:
    copy, path, *argv = map(os.fsencode, sys.argv[1:])
    try:
        with open("/proc/self/environ", "rb") as file:  # as it was before Python's start changed it
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
        if _overlay(copy, path):
            os.execve(argv[0], argv, {name: text for name, _, text in entries if name})
    except (OSError, ImportError):
        pass
    sys.exit(REFUSED)


if __name__ == "__main__":
    main()
