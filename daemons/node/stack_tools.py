"""Reading one process's stack: with py-spy for Python, and with eu-stack or gdb for C and Fortran."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

from msgspec import DecodeError, Struct, json

from stepwire.daemons.host import processes

_FRAMES = 100
_DETACH_SECONDS = 1.0
_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/usr/libexec/", "/usr/lib/")
_SCIENTIFIC = re.compile(rb"/lib(mpi|mpich|mpi_cray|gfortran|ifcore|nccl)[.-]")
_LAUNCHERS = re.compile(r"srun|mpirun|mpiexec|orte(d|run)|prte(d|run)?|hydra|(ba|da|z)?sh$")
_GDB_FRAME = re.compile(r"^#\d+ +(?:0x\w+ in )?(.+?) \(.*?\)(?: at (\S+)| from (\S+))?$", re.MULTILINE)
_ELFUTILS_FRAME = re.compile(r"^#\d+ +0x\w+ +(\S*?) ?(?:- (\S+))?$(?:\n +(\S+?:\d+))?", re.MULTILINE)
_OUR_TOOL = re.compile(rb"py-spy\0|eu-stack\0|gdb\0-nx\0-batch")
_FORBIDDEN = re.compile(r"(?i)permission|not permitted")
_WAY_OUT = (
    "stacks are not permitted: ask an administrator for `sysctl kernel.yama.ptrace_scope=0`,"
    " or call prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY) in the program"
)


class NoStack(Exception):
    """Says why, in words for the user."""


class _SpyFrame(Struct):
    name: str
    filename: str
    line: int
    module: str | None = None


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


def python_stack(pid: int, deadline: float) -> list[str]:
    """Of the main thread. Only a process that uses mpi4py is paused, since Python sees no MPI call."""
    spy = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")
    if spy is None:
        raise NoStack("py-spy is not installed: add Stepwire's `stacks` extra")
    uses_mpi = b"/mpi4py/" in processes.read_proc(pid, "maps") and not _is_stopped(pid)
    for mode in ["--native"] * uses_mpi + ["--nonblocking"] * 2:  # a running stack can change under it
        output, complaint = _run([spy, "dump", "--json", mode, "--pid", str(pid)], pid, deadline)
        try:
            threads = json.decode(output, type=list[_SpyThread])
        except DecodeError:
            continue
        if not threads:
            return []
        main = next((thread for thread in threads if thread.thread_name == "MainThread"), threads[-1])
        return [
            f"{frame.name} ({frame.filename}:{frame.line})"
            if frame.line
            else f"{frame.name} ({frame.filename})"
            for frame in main.frames[:_FRAMES]
        ]
    if uses_mpi and "find a python interpreter" in complaint:  # it has ended, and waits in MPI_Finalize
        return native_stack(pid, deadline)
    raise NoStack(_explained("py-spy", complaint))


def native_stack(pid: int, deadline: float) -> list[str]:
    """Of the main thread. The process is paused meanwhile."""
    if tool := shutil.which("eu-stack"):
        command, pattern = [tool, "-1", "-m", "-s", "-n", str(_FRAMES), "-p", str(pid)], _ELFUTILS_FRAME
    elif tool := shutil.which("gdb"):
        # The system's own debugging symbols would double the pause.
        settings = (
            "auto-load off",
            "debug-file-directory /dev/null",
            "print frame-arguments none",
            "width 0",
        )
        command = [tool, "-nx", "-batch", *(f"-iex=set {each}" for each in settings), "-p", str(pid)]
        command, pattern = [*command, f"-ex=backtrace {_FRAMES}"], _GDB_FRAME
    else:
        raise NoStack("stacks of C and Fortran need eu-stack or gdb on the nodes")
    output, complaint = _run(command, pid, deadline)
    frames = [f"{name or '??'} ({second or first})" for name, first, second in pattern.findall(output)]
    if not frames:
        raise NoStack(_explained(os.path.basename(tool), complaint))
    return frames


def held_by_a_debugger(pid: int) -> bool:
    """By a user's, and not for a moment by another look of ours."""
    tracer = re.search(rb"TracerPid:\s+([1-9]\d*)", processes.read_proc(pid, "status"))
    return tracer is not None and not _OUR_TOOL.search(processes.read_proc(int(tracer[1]), "cmdline"))


def _explained(tool: str, complaint: str) -> str:
    first_line = complaint.strip().partition("\n")[0]
    return _WAY_OUT if _FORBIDDEN.search(complaint) else f"{tool} failed: {first_line[:200]}"


def _is_stopped(pid: int) -> bool:
    return (processes.stat_fields(pid) or [b""])[0] == b"T"


def _run(command: list[str], pid: int, deadline: float) -> tuple[str, str]:
    name, was_stopped = os.path.basename(command[0]), _is_stopped(pid)
    if time.monotonic() >= deadline:
        raise NoStack("there was not enough time for all stacks")
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=deadline + _DETACH_SECONDS - time.monotonic(),
            env={**os.environ, "DEBUGINFOD_URLS": ""},
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise NoStack(f"{name} failed: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        if _is_stopped(pid) and not was_stopped:  # a debugger that is killed may leave its SIGSTOP behind
            processes.signal_all([pid], signal.SIGCONT)
        raise NoStack(f"{name} took too long") from None
    return done.stdout, done.stderr
