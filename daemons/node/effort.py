"""What a node remembers between looks at its tasks: since when each is at rest, and what it writes."""

import os
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.node.written_files import WrittenFiles, open_files
from stepwire.schemas import limits
from stepwire.schemas.status import TaskProbe

_SILENT_SHARE = 0.02
_POLLING_SHARE = 0.1
"""Of a CPU. Heartbeats, retries and a launcher's watch over its workers cost something too."""
_LEAST_CPU_SECONDS = 0.05
_STRETCH_SECONDS = 5.0
_READ_BYTES_PER_SECOND = limits.MIB // 2
_DIRTIED_SLACK_BYTES = 4 * limits.MIB
"""The kernel counts whole pages, and large ones, for a line that is appended to a file."""
_PIPE_SECONDS = 0.1
_FILES_SECONDS = 1.0
_COUNTER = re.compile(rb"^(rchar|wchar|write_bytes): (\d+)", re.MULTILINE)
_CARRIER = re.compile(rb"stepwire|srun\n|wandb")
_OUR_COMMAND = re.compile(rb"/stepwire\0|/thin_srun\.py\0|stepwire\.(srun|daemons)\.")


class _Counts(Struct, frozen=True):
    read: int = 0
    written: int = 0
    written_aside: int = 0
    """Of that, by other threads than the main ones. Those also talk to servers and wake each other."""
    dirtied: int = 0
    output: int = 0


def cpu_ticks(pid: int) -> int:
    """With those of the children that it has waited for."""
    fields = processes.stat_fields(pid)
    return sum(map(int, fields[11:15])) if fields else 0


def _io(pid: int, file: str) -> dict[bytes, int]:
    return {name: int(count) for name, count in _COUNTER.findall(processes.read_proc(pid, file))}


def _count(pids: Collection[int], output: int) -> _Counts:
    totals, aside = [_io(pid, "io") for pid in pids], 0
    for pid in pids:
        with suppress(OSError):
            threads = set(os.listdir(f"/proc/{pid}/task")) - {str(pid)}
            aside += sum(_io(pid, f"task/{thread}/io").get(b"wchar", 0) for thread in threads)
    read, written, dirtied = (
        sum(each.get(name, 0) for each in totals) for name in (b"rchar", b"wchar", b"write_bytes")
    )
    return _Counts(read, written, aside, dirtied, output)


def _only_carries_output(pid: int) -> bool:
    name, command = processes.read_proc(pid, "comm"), processes.read_proc(pid, "cmdline")
    return bool(_CARRIER.match(name) or _OUR_COMMAND.search(command))


class Rest:
    """Since when some processes have used next to no CPU. It has no clock."""

    def __init__(self, now: float, cpu_seconds: float) -> None:
        self.since = now
        self._stretch = now, cpu_seconds

    def observe(self, now: float, cpu_seconds: float, share: float) -> None:
        seconds, used = now - self._stretch[0], cpu_seconds - self._stretch[1]
        if worked := used >= max(_LEAST_CPU_SECONDS, share * seconds):
            self.since = now
        if worked or used < 0 or seconds >= _STRETCH_SECONDS:
            self._stretch = now, cpu_seconds


class _Task:
    def __init__(self) -> None:
        self.files = WrittenFiles()
        self.rests: dict[int | None, Rest] = {}
        """By the worker's rank. None stands for the task's other processes."""
        self.moved_data = self.repeated = 0.0
        self._gained_early = 0
        self._last: tuple[float, _Counts] | None = None

    def follow_data(
        self, root: int, pids: set[int], carriers: set[int], counts: _Counts, output: int
    ) -> None:
        """`output` is read a moment after `counts`, when what was in the pipes has been taken."""
        now = time.monotonic()
        then, before = self._last or (now, counts)
        self._last = now, counts
        written, said = counts.written - before.written, output - before.output
        parent = int((processes.stat_fields(root) or [b"", b"0"])[1])
        outputs = [file for pid in (parent, *carriers) for file in open_files(pid, (b"1", b"2"))]
        gained = self.files.look(pids, outputs, written - said)
        # Files are read after the counters, so a gain may be of a write that only the next look counts.
        gained, self._gained_early = (
            gained + self._gained_early,
            max(0, gained - max(0, written - said - self._gained_early)),
        )
        if said or gained:
            self.repeated = now
        # A line may pass through a pipe or two on its way.
        unseen = written - max(0, counts.written_aside - before.written_aside) > 3 * (said + gained)
        slack = _DIRTIED_SLACK_BYTES if gained or (said and outputs) else 0
        unseen |= counts.dirtied - before.dirtied > gained + slack
        if unseen or counts.read - before.read > _READ_BYTES_PER_SECOND * max(1, now - then):
            self.moved_data = now


class Efforts:
    def __init__(self) -> None:
        self._tasks: dict[int, _Task] = {}
        self._follower: threading.Thread | None = None
        self._lock = threading.Lock()

    def add_to(
        self,
        probes: list[TaskProbe],
        families: Mapping[tuple[int, int | None], list[int]],
        output_bytes: Callable[[int], int],
    ) -> list[TaskProbe]:
        """`families` has the processes of each task under None, and those of its workers by their ranks."""
        with self._lock:
            self._tasks = {probe.task: self._tasks.get(probe.task) or _Task() for probe in probes}
            carriers = {pid for pids in families.values() for pid in pids if _only_carries_output(pid)}

            def follow(tasks: Mapping[int, _Task]) -> None:
                own = {task: set(families[task, None]) - carriers for task in tasks}
                counts = {task: _count(own[task], output_bytes(task)) for task in tasks}
                time.sleep(_PIPE_SECONDS)
                for probe in probes:
                    task, others = probe.task, carriers.intersection(families[probe.task, None])
                    tasks[task].follow_data(probe.pid, own[task], others, counts[task], output_bytes(task))

            # A file server that hangs must not keep the answer back.
            if not (self._follower and self._follower.is_alive()):
                self._follower = threading.Thread(target=follow, args=[self._tasks], daemon=True)
                self._follower.start()
                self._follower.join(_FILES_SECONDS)
            return [self._with_effort(probe, families, carriers) for probe in probes]

    def _with_effort(
        self, probe: TaskProbe, families: Mapping[tuple[int, int | None], list[int]], carriers: set[int]
    ) -> TaskProbe:
        task, now = self._tasks[probe.task], time.monotonic()
        polls = now - task.repeated < _STRETCH_SECONDS

        def rested_seconds(rank: int | None, pids: set[int], share: float) -> float:
            cpu_seconds = sum(map(cpu_ticks, pids - carriers)) / os.sysconf("SC_CLK_TCK")
            rest = task.rests.setdefault(rank, Rest(now, cpu_seconds))
            rest.observe(now, cpu_seconds, share)
            return now - max(rest.since, task.moved_data if rank is None else 0)

        share = _POLLING_SHARE if polls else _SILENT_SHARE
        workers, others = [], set(families[probe.task, None])
        for worker in probe.workers:
            others -= (pids := set(families[probe.task, worker.rank]))
            workers.append(replace(worker, rested_seconds=rested_seconds(worker.rank, pids, share)))
        moment, name = task.files.advanced or (now, "")
        return replace(
            probe,
            workers=workers,
            rested_seconds=rested_seconds(None, others, _POLLING_SHARE if workers else share),
            file=name,
            file_seconds=max(0, now - moment),
        )
