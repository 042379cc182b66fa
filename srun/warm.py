"""Workers that run srun for `front`, each forked ahead of time from a process with the code loaded."""

import gc
import marshal
import os
import resource
import select
import signal
import socket
import struct
import threading
import time
from functools import partial

import zmq

import stepwire.srun.backends.local.backend  # noqa: F401 (loaded here so that no worker has to)
from stepwire.daemons.host import processes
from stepwire.daemons.host.home import Home
from stepwire.daemons.host.settings import local_contact
from stepwire.fabric.journal.disk import remove_file
from stepwire.fabric.net import sockets
from stepwire.schemas import wire
from stepwire.srun import front
from stepwire.srun.backends.choice import backend_name
from stepwire.srun.commands.slurm_names import srun
from stepwire.srun.dispatch import guarded
from stepwire.srun.options import backend_flag, job_spec, parse_command_line, step_spec

_SPARE_DELAY_SECONDS = 0.2
_STOP_CHECK_SECONDS = 0.05
_HANDSHAKE_SECONDS = 60.0
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


def serve(home: Home) -> None:
    path = front.socket_path(home)
    remove_file(path)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    listener.bind(path)
    listener.listen(1024)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _rehearse()
    wire.prepare_codecs()
    gc.freeze()
    while True:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                work = partial(_work, home, listener, theirs)
                processes.fork("srun", work, keep=[listener.fileno(), theirs.fileno()])
            if ours.recv(1):
                # Leave the cores to the launch, until it is over or another caller waits.
                select.select([listener, ours], [], [], _SPARE_DELAY_SECONDS)
            else:
                time.sleep(_SPARE_DELAY_SECONDS)  # the spare has died


def _rehearse() -> None:
    """Fills the caches that a first run would."""
    options = parse_command_line("srun", ["-N1", "-l", "true"], {})
    wire.pack([job_spec(options, {}, b"/"), step_spec(options, {}, b"/", inside_job=False)])


def _work(home: Home, listener: socket.socket, parent: socket.socket) -> None:
    contact = local_contact(home.runtime)
    sockets.connect_ahead(zmq.DEALER, contact.control, contact)
    _rehearse()  # again, to take the page faults of a fresh fork now
    if parent in select.select([listener, parent], [], [])[0]:
        return
    link = listener.accept()[0]
    listener.close()
    parent.send(b".")
    link.settimeout(_HANDSHAKE_SECONDS)
    caller = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    size, fds, _, _ = socket.recv_fds(link, 4, 4)
    with link.makefile("rb") as stream:
        argv = [os.fsdecode(word) for word in marshal.loads(stream.read(int.from_bytes(size, "little")))]
    try:
        _become(caller, fds)
        accepted = backend_name(backend_flag("srun", argv)) == "local"
    except Exception:
        accepted = False  # the caller runs it, and reports the fault if it is one
    link.send(front.ACCEPTED if accepted else front.DECLINED)
    if not (accepted and link.recv(1)):  # the caller may have lost patience and run it itself
        return
    link.settimeout(None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stop_with = _StopWith(caller)
    signal.signal(signal.SIGTSTP, lambda number, frame: stop_with.expect_stop())
    threading.Thread(target=_mirror_signals, args=[link], daemon=True).start()
    code = guarded("srun", lambda: srun.main(argv, stop_with, caller))
    os.closerange(0, 3)
    link.send(bytes([code & 255]))


def _become(caller: int, fds: list[int]) -> None:
    """Takes on the caller's descriptors, directory, environment, umask and limits."""
    if any(
        os.readlink(f"/proc/{caller}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
        for kind in ("mnt", "pid")
    ):
        raise OSError("the caller sees other files or processes")
    os.fchdir(fds[3])
    os.environ.clear()
    os.environb.update(processes.first_environment(caller))
    time.tzset()
    os.umask(int(processes.read_proc(caller, "status").partition(b"Umask:")[2].split()[0], 8))
    for limit in _LIMITS:
        resource.setrlimit(limit, (resource.prlimit(caller, limit)[0], resource.getrlimit(limit)[1]))
    for target, fd in enumerate(fds[:3]):
        os.dup2(fd, target)
    for fd in fds:
        os.close(fd)
    processes.stop_log()


def _mirror_signals(link: socket.socket) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        while number := link.recv(1):
            os.kill(os.getpid(), number[0])
    finally:
        os._exit(1)  # the caller was killed, so this is too


class _StopWith:
    """Keeps a worker from writing while the process that the user knows as srun is stopped."""

    def __init__(self, caller: int) -> None:
        self._caller = caller
        self._check_at = time.monotonic() + _STOP_CHECK_SECONDS

    def expect_stop(self) -> None:
        """The caller says so just before it stops itself."""
        time.sleep(_STOP_CHECK_SECONDS)
        self._check_at = 0
        self()

    def __call__(self) -> None:
        if time.monotonic() >= self._check_at:
            while (processes.stat_fields(self._caller) or [b""])[0] == b"T":
                time.sleep(_STOP_CHECK_SECONDS)
            self._check_at = time.monotonic() + _STOP_CHECK_SECONDS
