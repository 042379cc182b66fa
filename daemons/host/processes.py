"""Starting, recognising and ending processes. Nothing here ever picks a process by its name."""

import errno
import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING

from stepwire.daemons.host.stand_in import first_environment as first_environment
from stepwire.daemons.host.stand_in import ignore_signals as ignore_signals
from stepwire.daemons.host.stand_in import read_proc as read_proc
from stepwire.daemons.host.stand_in import set_title as set_title
from stepwire.daemons.host.stand_in import use_all_cpus as use_all_cpus
from stepwire.schemas.specs import Owner

if TYPE_CHECKING:
    from subprocess import CompletedProcess

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_LOG_BYTES = 4 << 20


def stat_fields(pid: int) -> list[bytes] | None:
    """/proc/PID/stat from the state on: 0 state, 1 parent, 2 group, 3 session, 5 the terminal's foreground
    group, 11-12 CPU ticks, 19 start.
    """
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(fd, 1024).rpartition(b") ")[2].split() or None
        finally:
            os.close(fd)
    except OSError:
        return None


def start_time(pid: int) -> int | None:
    """With the id, this names a process for good. None if it has ended."""
    fields = stat_fields(pid)
    return int(fields[19]) if fields and fields[0] != b"Z" else None


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


@cache
def machine() -> str:
    return f"{boot_id()}:{os.stat('/proc/self/ns/pid').st_ino}"


def identify(pid: int) -> Owner:
    return Owner(machine=machine(), pid=pid, started=start_time(pid) or 0)


def this_process() -> Owner:
    return identify(os.getpid())


def is_alive(owner: Owner) -> bool | None:
    """None where this process cannot see the owner's."""
    return start_time(owner.pid) == owner.started if owner.machine == machine() else None


def ancestors(pid: int) -> Iterator[int]:
    """The parent first, and without process 1."""
    while (fields := stat_fields(pid)) and (pid := int(fields[1])) > 1:
        yield pid


def process_tree() -> dict[int, list[int]]:
    """The children of each process."""
    children: dict[int, list[int]] = {}
    for pid in all_pids():
        if fields := stat_fields(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    return children


def family(roots: Iterable[int], children: dict[int, list[int]] | None = None) -> set[int]:
    """The live ones among these processes and all their descendants."""
    children = process_tree() if children is None else children
    found, queue = set(), list(roots)
    while queue:
        pid = queue.pop()
        if pid not in found:
            found.add(pid)
            queue += children.get(pid, ())
    return {pid for pid in found if start_time(pid) is not None}


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def undo_locale_coercion() -> None:
    """In the C locale Python sets LC_CTYPE for itself, and tasks would inherit that."""
    if "LC_CTYPE" in os.environ:
        if (given := first_environment(os.getpid()).get(b"LC_CTYPE")) is not None:
            os.environb[b"LC_CTYPE"] = given
        else:
            del os.environ["LC_CTYPE"]


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            pass


def reap(last_look: Callable[[int], None] = lambda pid: None) -> tuple[dict[int, int], bool]:
    """The return codes of the children that have ended, and whether any child is left.

    `last_look` gets each one while /proc still has it.
    """
    ended: dict[int, int] = {}
    try:
        while found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            last_look(found.si_pid)
            ended[found.si_pid] = os.waitstatus_to_exitcode(os.waitpid(found.si_pid, 0)[1])
    except ChildProcessError:
        return ended, False
    return ended, True


@cache
def libc_function(name: str) -> Callable[..., int]:
    """For calls that the standard library lacks. One that this C library lacks too does nothing."""
    import ctypes

    return getattr(ctypes.CDLL(None), name, lambda *arguments: 0)


@cache
def keep_freed_buffers() -> None:
    """By default glibc returns each large buffer to the kernel, and pays page faults for the next one."""
    libc_function("mallopt")(_M_MMAP_THRESHOLD, 4 << 20)
    libc_function("mallopt")(_M_TRIM_THRESHOLD, 16 << 20)


def become_subreaper() -> None:
    libc_function("prctl")(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    libc_function("prctl")(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def reset_signals() -> None:
    """Tasks must not inherit what the command that started the fabric happened to ignore."""
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


class ResumeTimer:
    """Has the kernel send this process SIGCONT unless it is postponed, so a stray SIGSTOP lasts seconds."""

    def __init__(self) -> None:
        import ctypes

        self._timer = ctypes.c_void_p()
        self._times = (ctypes.c_long * 4)()  # struct itimerspec: the interval, then the first expiry
        self._library = ctypes.CDLL("librt.so.1")
        event = (ctypes.c_int * 16)()  # struct sigevent: a pointer's worth, the signal, and 0 for "send it"
        event[ctypes.sizeof(ctypes.c_void_p) // 4] = signal.SIGCONT
        self._made = not self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer))
        self.postpone()

    def postpone(self, seconds: int = 2) -> None:
        self._times[0] = self._times[2] = seconds
        if self._made:
            self._library.timer_settime(self._timer, 0, self._times, None)


def raise_file_limit() -> int:
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = min(hard, 1 << 16) if hard > 0 else 1 << 16
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def signal_pipe(numbers: Iterable[int]) -> int:
    """A descriptor from which these signals can be read, a byte for each."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda number, frame: None)
    return readable


def read_available(fd: int) -> bytes:
    try:
        return os.read(fd, 4096)
    except BlockingIOError:
        return b""


def try_lock(path: str) -> int | None:
    """A descriptor that holds the lock until its last copy is closed; None if another has it."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                return fd
        except BlockingIOError:
            os.close(fd)
            return None
        except FileNotFoundError:
            pass  # its last holder removed it
        os.close(fd)


def close_descriptors(keep: Collection[int] = ()) -> None:
    start = 3
    for fd in sorted(fd for fd in keep if fd >= 3):
        os.closerange(start, fd)
        start = fd + 1
    os.closerange(start, max(start, *map(int, os.listdir("/proc/self/fd"))) + 1)


def fork(title: str, run: Callable[[], int | None], *, keep: Collection[int] = ()) -> int:
    """Runs a daemon in a copy of this process, with none of its descriptors but 0-2 and `keep`."""
    pid = os.fork()
    if pid:
        return pid
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        close_descriptors(keep)
        os.setsid()
        set_title(title)
        code = run() or 0
    except BaseException as error:
        log_failure(title, error)
    finally:
        os._exit(code)


def ask(
    command: list[str], seconds: float, environment: Mapping[str, str] | None = None
) -> "CompletedProcess[bytes]":
    """Runs a command for its answer. Raises TimeoutError, or another OSError if it cannot start."""
    import subprocess

    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None


def log(text: str) -> None:
    """One line in the daemon's log, which is its stderr. Never give it a command or an environment."""
    try:
        if _owns_stderr and os.fstat(2).st_size > _LOG_BYTES:
            os.ftruncate(2, 0)
        os.write(2, f"{time.strftime('%FT%T')} [{os.getpid()}] {text}\n".encode(errors="backslashreplace"))
    except OSError:
        pass


def log_failure(title: str, error: BaseException) -> None:
    import traceback

    log(f"{title} failed: " + "".join(traceback.format_exception(error)))


_owns_stderr = False


def leave_log() -> None:
    """For a daemon's copy whose stderr is to be somebody else's."""
    global _owns_stderr
    _owns_stderr = False


def let_go_of_caller() -> None:
    """Whoever reads the caller's pipes must not wait for this process."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nothing, fd)
    os.close(nothing)


def log_to(path: str) -> None:
    """Lets go of the caller's pipes and terminal."""
    global _owns_stderr
    sys.stderr.flush()
    nothing, file = (
        os.open(os.devnull, os.O_RDWR),
        os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600),
    )
    for target, source in enumerate((nothing, nothing, file)):
        os.dup2(source, target)
    os.close(nothing)
    os.close(file)
    _owns_stderr = True
