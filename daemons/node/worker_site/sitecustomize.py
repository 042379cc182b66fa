"""Gives a worker of torchrun pipes of its own, so that its lines can be told from its neighbours'.

This runs at the start of the user's Python, which may be any from 3.7 on and need not have Stepwire.
Whatever goes wrong leaves the worker as it was.
"""

from __future__ import annotations

import os
import sys

_ANSWER_SECONDS = 2.0
_STANDBY = 'trap "" HUP INT QUIT USR1 USR2 ALRM TERM; { read -r _ <&3; exec /bin/cat <&4; } &'
"""Once the publisher hangs up or dies, this passes the worker's output on to where it went before."""


def _leave_paths(worker: bool) -> None:
    """A launcher keeps the variables, since its workers need them."""
    here = os.path.dirname(__file__)
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    # A script that appended to an empty PYTHONPATH would have had an empty entry: the current folder.
    was_empty = os.environ.get("STEPWIRE_WORKER_PATH") == "empty" and len(entries) > 1
    instead = [os.getcwd()] if was_empty else []
    sys.path[:] = [new for path in sys.path for new in (instead if path == here else [path])]
    if worker:
        rest = ["" if entry == here else entry for entry in entries if was_empty or entry != here]
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
        for name in ["STEPWIRE_WORKER_PATH", "STEPWIRE_WORKER_SOCKET"] + ["PYTHONPATH"] * (not rest):
            os.environ.pop(name, None)


def _stand_by(link: int, pipe: int, original: int) -> None:
    """As nobody's child, so that the worker's own waiting and torchrun's signals pass it by."""
    import fcntl

    copies = {
        to: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10) for to, fd in ((1, original), (3, link), (4, pipe))
    }
    try:
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, copies[to], to) for to in copies]
        actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 2)]
        shell = os.posix_spawn("/bin/sh", ["sh", "-c", _STANDBY], {}, file_actions=actions, setsid=True)
        if os.waitpid(shell, 0)[1]:
            raise ChildProcessError
    finally:
        for fd in copies.values():
            os.close(fd)


def _offer_pipe(address: str, rank: str, fds: list[int]) -> None:
    """The publisher declines a launcher's, and that of output which goes elsewhere, as to `tee`."""
    import socket
    import struct

    ours, theirs = os.pipe()
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.settimeout(_ANSWER_SECONDS)
            link.connect("\0" + address)
            if (
                struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
                != os.getuid()
            ):
                return
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("2i", fds[0], ours)
            link.sendmsg([rank.encode()], [rights])
            if link.recv(1):
                link.settimeout(None)
                _stand_by(link.fileno(), ours, fds[0])
                for fd in fds:
                    os.dup2(theirs, fd)
    finally:
        os.close(ours)
        os.close(theirs)


def _start() -> None:
    address, worker = os.environ.get("STEPWIRE_WORKER_SOCKET"), "TORCHELASTIC_RUN_ID" in os.environ
    _leave_paths(worker)
    if address and worker and os.access("/bin/cat", os.X_OK):
        for fds in [[1, 2]] if os.path.sameopenfile(1, 2) else [[1], [2]]:
            _offer_pipe(address, os.environ["RANK"], fds)
    elif address:
        with open("/proc/self/cmdline", "rb") as file:
            words = {os.path.basename(word) for word in file.read().split(b"\0")[:4]}
        if words & {b"torchrun", b"torch.distributed.run", b"torch.distributed.launch"}:
            _offer_pipe(address, "launcher", [1])


def _run_the_hidden_one() -> None:
    """The site's or the user's own sitecustomize, which this one stands in front of."""
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _start()
    except Exception:
        pass
    if os.path.dirname(__file__) not in sys.path:
        _run_the_hidden_one()
