"""The quick way into srun: hand the caller's descriptors to a process that has the code loaded.

Loading ZeroMQ and msgspec takes longer than a whole launch. So where a fabric runs, this process only
passes on signals and the exit code, and the one implementation of srun runs in `warm`. It must import
next to nothing, which is why it uses the bare C modules.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

from xxhash import xxh3_64_hexdigest

from stepwire.daemons.host.home import Home, is_private, runtime_root

DECLINED = b"d"
ACCEPTED = b"a"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ANSWER_SECONDS = 2.0


def socket_path(home: Home) -> str:
    """Another installation, or another version of this one, finds no socket and runs srun itself."""
    installation = f"{sys.prefix} {os.path.realpath(__file__)} {os.stat(__file__).st_mtime_ns}"
    return f"{home.runtime}/warm-{xxh3_64_hexdigest(os.fsencode(installation))}"


def hand_over(argv: list[str]) -> int | None:
    """srun's exit code, or None if this process has to run it."""
    in_real_job = os.environ.get("SLURM_JOB_ID") != os.environ.get("STEPWIRE_JOB_ID")
    if in_real_job or _needs_this_process(argv):  # a real job must not wait for the state folder
        return None
    link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        if not (is_private(runtime_root()) and _offer(link, argv)):
            link.close()
            return None
    except OSError:
        link.close()
        return None
    for name in _PASSED_ON:
        _signal.signal(getattr(_signal, name), lambda number, frame: link.send(bytes([number])))
    if _signal.getsignal(_signal.SIGTSTP) == _signal.SIG_DFL:
        _signal.signal(_signal.SIGTSTP, lambda number, frame: _stop_together(link))
    try:
        link.settimeout(None)
        link.send(b"\0")
        if code := link.recv(1):
            return code[0]
    except OSError:
        pass
    os.write(
        2, b"srun: error: its worker process was killed: `stepwire status` lists the steps that run on\n"
    )
    return 1


def _needs_this_process(argv: list[str]) -> bool:
    """Names for its own descriptors work only here, and only it may change its terminal's mode."""
    if any("/dev/fd/" in word or "/proc/self/" in word or "/dev/tty" in word for word in argv):
        return True
    if not os.isatty(0):
        return False
    try:
        os.tcgetpgrp(0)
    except OSError:
        return True  # not the terminal whose job control the worker would follow
    return any(word.startswith("--pt") for word in argv)


def _stop_together(link: _socket.socket) -> None:
    link.send(bytes([_signal.SIGTSTP]))
    handler = _signal.signal(_signal.SIGTSTP, _signal.SIG_DFL)
    os.kill(os.getpid(), _signal.SIGTSTP)
    _signal.signal(_signal.SIGTSTP, handler)


def _offer(link: _socket.socket, argv: list[str]) -> bool:
    link.settimeout(_ANSWER_SECONDS)
    link.connect(socket_path(Home.local()))
    request = marshal.dumps([os.fsencode(word) for word in argv])
    here = os.open(".", os.O_PATH)
    fds = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (0, 1, 2, here))
    try:
        link.sendmsg([len(request).to_bytes(4, "little")], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
    finally:
        os.close(here)
    link.sendall(request)
    return link.recv(1) == ACCEPTED
