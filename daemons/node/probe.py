"""Finding out what tasks are doing, without any help from them."""

import os
import re
import sys
import time
from collections.abc import Collection, Mapping

from msgspec import Struct, json

from stepwire.daemons.host import processes
from stepwire.schemas.status import TaskProbe

_SAMPLE_SECONDS = 0.25
_BUSY_SHARE = 0.1
_SPY_SECONDS = 10
_SPIED_PROCESSES = 64
_FRAMES = 100
_OUR_COMMAND = re.compile(r"/srun/(front|entry)\.py:")
"""An srun that a script waits for says nothing about the job."""


class _SpyFrame(Struct):
    name: str
    filename: str
    line: int


class _SpyThread(Struct):
    frames: list[_SpyFrame]
    thread_name: str | None = None


def probe_tasks(
    roots: Mapping[int, int], held_up: Collection[int], stacks: bool, ignored: Collection[int] = ()
) -> list[TaskProbe]:
    """Blocks for a moment. `roots` has each task's process; `held_up` are tasks that we keep waiting."""
    children = processes.process_tree()
    families = {task: sorted(processes.family([pid], children) - {*ignored}) for task, pid in roots.items()}
    before = {pid: _cpu_ticks(pid) for pids in families.values() for pid in pids}
    time.sleep(_SAMPLE_SECONDS)
    probes = []
    for task, pids in families.items():
        ticks = sum(max(0, _cpu_ticks(pid) - before[pid]) for pid in pids)
        activity = _activity(pids, ticks, task in held_up)
        probes.append(TaskProbe(task=task, pid=roots[task], activity=activity, suspended=_all_stopped(pids)))
    return _with_stacks(probes, families) if stacks else probes


def _all_stopped(pids: list[int]) -> bool:
    return {fields[0] for pid in pids if (fields := processes.stat_fields(pid))} - {b"Z"} == {b"T"}


def _cpu_ticks(pid: int) -> int:
    fields = processes.stat_fields(pid)
    return sum(map(int, fields[11:15])) if fields else 0


def _activity(pids: list[int], ticks: int, held_up: bool) -> str:
    states = {fields[0] for pid in pids if (fields := processes.stat_fields(pid))} - {b"Z"}
    if not states:
        return "gone"
    if states & {b"T", b"t"}:
        return "stopped"
    if ticks >= _BUSY_SHARE * _SAMPLE_SECONDS * os.sysconf("SC_CLK_TCK") or _stays(b"R", pids):
        return "computing"
    if held_up:
        return "back-pressure"
    return "disk" if b"D" in states and _stays(b"D", pids) else "sleeping"


def _stays(state: bytes, pids: list[int]) -> bool:
    """One look may catch a process that only passes through the state."""
    for _ in range(3):
        pids = [pid for pid in pids if (processes.stat_fields(pid) or [b""])[0] == state]
        if not pids:
            return False
        time.sleep(0.005)
    return True


def _with_stacks(probes: list[TaskProbe], families: Mapping[int, list[int]]) -> list[TaskProbe]:
    import shutil
    from concurrent.futures import ThreadPoolExecutor

    from msgspec.structs import replace

    spy = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")

    def add_stacks(probe: TaskProbe) -> TaskProbe:
        pythons = [pid for pid in families[probe.task] if _runs_python(pid)][:_SPIED_PROCESSES]
        if spy is None:
            return replace(probe, stack_error="py-spy is not installed: add Stepwire's `stacks` extra")
        found = [_dump(spy, pid) for pid in pythons]
        error = next((each for each in found if isinstance(each, str)), "")
        stacks = [
            each for each in found if isinstance(each, list) and not any(map(_OUR_COMMAND.search, each))
        ]
        return replace(probe, stacks=stacks, stack_error=error)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(add_stacks, probes))


def _runs_python(pid: int) -> bool:
    try:
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False
    return program.startswith("python") or b"/libpython" in processes.read_proc(pid, "maps")


def _dump(spy: str, pid: int) -> list[str] | str:
    """The main thread's frames, or why there are none."""
    import subprocess

    command = [spy, "dump", "--json", "--nonblocking", "--pid", str(pid)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SPY_SECONDS)
        threads = json.decode(done.stdout, type=list[_SpyThread]) if done.stdout else []
    except (OSError, subprocess.TimeoutExpired, ValueError) as error:
        return f"py-spy failed: {type(error).__name__}"
    if not threads:
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        if "permission" in complaint.lower() or "not permitted" in complaint.lower():
            return "py-spy is not permitted to read the process: see kernel.yama.ptrace_scope"
        return f"py-spy failed: {complaint[:200]}"
    main = next((thread for thread in threads if thread.thread_name == "MainThread"), threads[-1])
    return [f"{frame.name} ({frame.filename}:{frame.line})" for frame in main.frames[:_FRAMES]]
