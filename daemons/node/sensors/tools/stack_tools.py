"""Reading one process's stack: with py-spy for Python, and with eu-stack or gdb for C and Fortran."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

from msgspec import DecodeError, Struct, json

from stepwire.daemons.host import processes
from stepwire.daemons.host.lending import only_ancestors_may_read, open_memory
from stepwire.daemons.node.sensors.tools.core_file import CoreFile
from stepwire.daemons.node.sensors.tools.machines import MACHINE
from stepwire.daemons.node.sensors.tools.proxied_reads import run_with_proxied_reads
from stepwire.daemons.node.sensors.tools.snapshot import NotSampled, Snapshot, read_mappings, take_snapshot

_FRAMES = 100
_LATE_SECONDS = 1.0
_GUESSES = 4
_SAMPLES = 3
_KEPT_STACKS = 256
_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/usr/libexec/", "/usr/lib/")
_SCIENTIFIC = re.compile(rb"/lib(mpi|mpich|mpi_cray|gfortran|ifcore|nccl)[.-]")
_LAUNCHERS = re.compile(r"srun|mpirun|mpiexec|orte(d|run)|prte(d|run)?|hydra|(ba|da|z)?sh$")
_GDB_FRAME = re.compile(r"^#\d+ +(?:(0x\w+) in )?(.+?) \(.*?\)(?: at (\S+)| from \S+)?$", re.MULTILINE)
_ELFUTILS_FRAME = re.compile(r"^#\d+ +(0x\w+) *(.*)$(?:\n +(\S+?:\d+))?", re.MULTILINE)
_GDB_SETTINGS = [
    f"-iex=set {each}"
    for each in ("auto-load off", "debug-file-directory /dev/null", "print frame-arguments none", "width 0")
]
_OUTERMOST = re.compile(r"(main|MAIN__|_start|__libc_start_\w+)\b")
_MPI_FUNCTION = re.compile(r"(?i)[op]?mpi_")
_SAVED_REGISTERS_BYTES = 48
_CYTHON_PREFIX = re.compile(r"^__pyx_p[wf]_6mpi4py_3MPI_\d+[A-Za-z]+_\d*")
_NOT_SAMPLED = "a process that computes was not paused for its stack: `stepwire why` does that"
_FORBIDDEN = re.compile(r"(?i)permission|not permitted")
_WAY_OUT = (
    "stacks are not permitted: start the job and its steps with Stepwire, or ask an administrator"
    " for `sysctl kernel.yama.ptrace_scope=0`"
)


class _Frame(Struct, frozen=True):
    address: int
    text: str


_unwound: dict[tuple[int, int], list[_Frame]] = {}
"""A thread that stays in one call gives the same snapshot again and again."""


class NoStack(Exception):
    """Says why, in words for the user."""


class _SpyFrame(Struct):
    name: str
    filename: str
    line: int


class _SpyThread(Struct):
    frames: list[_SpyFrame]
    thread_name: str | None = None


def language(pid: int) -> str:
    """python, native, or empty for a shell or another tool of the system, whose stack tells nothing."""
    try:
        program = os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return ""
    name, maps = os.path.basename(program), processes.read_proc(pid, "maps")
    if name.startswith("python") or b"/libpython" in maps:
        return "python"
    if _LAUNCHERS.match(name):
        return ""
    return "native" if _SCIENTIFIC.search(maps) or not program.startswith(_SYSTEM_FOLDERS) else ""


def py_spy() -> str | None:
    """Our own is not on PATH. It is beside our Python, or where `pip --user` or `--target` has put it."""
    packages = os.path.dirname(sys.modules["stepwire"].__path__[0])
    scripts = f"{packages}/../../../bin" if packages.endswith("/site-packages") else f"{packages}/bin"
    folders = os.path.dirname(sys.executable), scripts
    return next(filter(None, (shutil.which(f"{each}/py-spy") for each in folders)), shutil.which("py-spy"))


def python_stack(pid: int, deadline: float, *, may_pause: bool = False) -> list[str]:
    """Of the main thread. Python sees no MPI call, so under mpi4py the native frames come first."""
    if (spy := py_spy()) is None:
        raise NoStack("py-spy is not installed: `stepwire doctor` says how to get it")
    uses_mpi = b"/mpi4py/" in processes.read_proc(pid, "maps")
    for _ in range(2):  # a running stack can change under it
        command = [spy, "dump", "--json", "--nonblocking", "--pid", str(pid)]
        output, complaint = _run(command, deadline, reads=pid)
        try:
            threads = json.decode(output, type=list[_SpyThread])
        except DecodeError:
            continue
        if not threads:
            break
        main = next((thread for thread in threads if thread.thread_name == "MainThread"), threads[-1])
        return (_mpi_call(pid, deadline, may_pause) if uses_mpi else []) + [
            f"{frame.name} ({frame.filename}:{frame.line})"
            if frame.line
            else f"{frame.name} ({frame.filename})"
            for frame in main.frames[:_FRAMES]
        ]
    else:
        if not (uses_mpi and "find a python interpreter" in complaint):
            raise NoStack(_explained("py-spy", complaint))
    # Python has ended, and it may wait in MPI_Finalize.
    return native_stack(pid, deadline, may_pause=may_pause) if uses_mpi else []


def _mpi_call(pid: int, deadline: float, may_pause: bool) -> list[str]:
    """The frames up to the method of mpi4py that the thread is in, if it is in one."""
    try:
        frames = native_stack(pid, deadline, may_pause=may_pause)
    except NoStack:
        return []
    inner = list(takewhile(lambda frame: not frame.startswith("_PyEval_"), frames))
    last = max((index for index, frame in enumerate(inner) if "mpi4py" in frame), default=-1)
    return [_CYTHON_PREFIX.sub("", frame) for frame in inner[: last + 1]]


def native_stack(
    pid: int, deadline: float, *, may_pause: bool = False, callers: set[int] | None = None
) -> list[str]:
    """Of the main thread. `may_pause` matters only if that runs, and the kernel will not sample it.

    If it is in a call of MPI, `callers` gets a digest of the variables of the functions that made the call.
    That tells a rank which is stuck from one which makes the same call again and again.
    """
    if not (tool := shutil.which("eu-stack") or shutil.which("gdb")):
        raise NoStack("stacks of C and Fortran need eu-stack or gdb on the nodes")
    if MACHINE is None:
        raise NoStack("stacks of C and Fortran need an x86-64 or an ARM64 processor")
    try:
        with open(open_memory(pid), "rb", buffering=0) as memory:
            mappings = read_mappings(pid)
            for _ in range(_SAMPLES):  # amid a function's first instructions, the tools can lose the way
                snapshot = take_snapshot(MACHINE, pid, memory.fileno(), mappings, may_pause=may_pause)
                if snapshot is None:
                    raise NoStack("a process could not be caught at a safe moment")
                key = pid, hash(snapshot)
                if (frames := _unwound.get(key)) is None:
                    core = CoreFile(MACHINE, pid, memory.fileno(), mappings, snapshot)
                    frames = _best_frames(tool, core, snapshot, deadline)
                    if len(_unwound) >= _KEPT_STACKS:
                        _unwound.clear()
                    _unwound[key] = frames
                if _is_whole(frames) or not snapshot.complete or len(frames) >= _FRAMES:
                    break
            assert frames and snapshot
            calls = [index for index, frame in enumerate(frames[:-1]) if _MPI_FUNCTION.match(frame.text)]
            if calls and callers is not None:
                at = snapshot.stack.rfind(frames[calls[-1] + 1].address.to_bytes(8, "little"))
                callers.add(hash(snapshot.stack[max(0, at - _SAVED_REGISTERS_BYTES) :]))
            return [frame.text for frame in frames]
    except NotSampled:
        raise NoStack(_NOT_SAMPLED) from None
    except OSError as error:
        raise NoStack(_explained("reading a stack", str(error.strerror))) from None


def _is_whole(frames: list[_Frame]) -> bool:
    return any(_OUTERMOST.match(frame.text) for frame in frames)


def _best_frames(tool: str, core: CoreFile, snapshot: Snapshot, deadline: float) -> list[_Frame]:
    """Without all registers, unwinding ends at the first function that uses its frame pointer."""
    frames = _unwind(tool, core, snapshot.registers, deadline)
    if not (snapshot.complete or _is_whole(frames)):
        for registers in core.guesses(frames[-1].address)[:_GUESSES]:
            if _is_whole(longer := _unwind(tool, core, registers, deadline)):
                return longer
    return frames


def _unwind(tool: str, core: CoreFile, registers: tuple[int, ...], deadline: float) -> list[_Frame]:
    with open(os.memfd_create("core"), "wb") as file:
        file.write(core.content(registers))
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"
        if tool.endswith("eu-stack"):
            command, pattern = [tool, "-s", "-n", str(_FRAMES), f"--core={path}"], _ELFUTILS_FRAME
        else:
            command, pattern = [tool, "-nx", "-batch", *_GDB_SETTINGS, f"--core={path}"], _GDB_FRAME
            for library, shift in core.libraries().items():
                quoted = re.sub(r'["\\]', r"\\\g<0>", os.fsdecode(library))
                command.append(f'-ex=add-symbol-file "{quoted}" -o {shift:#x}')
            command += ["-ex=echo \\nunwound\\n", f"-ex=backtrace {_FRAMES}"]
        output, complaint = _run(command, deadline, file.fileno())
    found = pattern.findall(output.rpartition("\nunwound\n")[2])
    if not found:
        raise NoStack(_explained(os.path.basename(tool), complaint))
    places = ((int(address or "0", 16), name, source) for address, name, source in found)
    return [_Frame(at, f"{name or '??'} ({source or core.file_at(at)})") for at, name, source in places]


def _explained(tool: str, complaint: str) -> str:
    first_line = complaint.strip().partition("\n")[0]
    return _WAY_OUT if _FORBIDDEN.search(complaint) else f"{tool} failed: {first_line[:200]}"


def _run(command: list[str], deadline: float, *descriptors: int, reads: int = 0) -> tuple[str, str]:
    """`reads` is the process whose memory the tool reads."""
    name = os.path.basename(command[0])
    if time.monotonic() >= deadline:
        raise NoStack("there was not enough time for all stacks")
    deadline += _LATE_SECONDS
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(open(os.memfd_create(name), "rb")) for _ in range(2)]
            start: Callable[[], subprocess.Popen[Any]] = partial(
                subprocess.Popen,
                command,
                stdin=subprocess.DEVNULL,
                stdout=files[0],
                stderr=files[1],
                env={**os.environ, "DEBUGINFOD_URLS": ""},
                pass_fds=descriptors,
            )
            if reads and MACHINE and only_ancestors_may_read():
                stack.callback(os.close, memory := open_memory(reads))
                tool = run_with_proxied_reads(MACHINE, start, memory, deadline)
            else:
                tool = start()
        except OSError as error:
            raise NoStack(_explained(name, str(error.strerror))) from None
        try:
            tool.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            tool.kill()
            tool.wait()
            raise NoStack(f"{name} took too long") from None
        for file in files:
            file.seek(0)
        return files[0].read().decode(errors="replace"), files[1].read().decode(errors="replace")
