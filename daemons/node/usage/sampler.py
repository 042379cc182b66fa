"""One sample of all sources, added to the node's history."""

import os
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from stepwire.daemons.host import processes
from stepwire.daemons.node.usage.amd import AmdGpus
from stepwire.daemons.node.usage.cgroup import MemoryGauge
from stepwire.daemons.node.usage.family import Counters, Families, Owner, Reading, last_counters
from stepwire.daemons.node.usage.gpus import Gpu, record_gpus
from stepwire.daemons.node.usage.history import ReportPace, extend, pause_seconds, points_kept
from stepwire.daemons.node.usage.nvidia import NvidiaGpus, may_have_nvidia
from stepwire.daemons.node.usage.rooms import Rooms
from stepwire.daemons.node.usage.slow import Slow
from stepwire.schemas import limits
from stepwire.schemas.text import printable
from stepwire.schemas.usage import NodePoint, NodeUsage, RankPoint, RankSeries, Request, Room, pack_usage

_ROOM_SECONDS = 120.0
_GPU_START_SECONDS = 2.0
_WAITING_MS, _WAITING_CPU_MS, _WAITING_KIB = 120_000, 1000, 8192
_SURGE = 0.2
"""The share of the memory that was left at the last report."""


def request_in(environment: Mapping[bytes, bytes], *, is_script: bool) -> Request:
    def number(name: str) -> int:
        text = environment.get(b"SLURM_" + name.encode(), b"")
        return int(text) if text.isdigit() and len(text) < 12 else 0

    cpus, per_cpu, gpus = number("CPUS_ON_NODE"), number("MEM_PER_CPU"), number("GPUS_ON_NODE")
    memory = number("MEM_PER_NODE") or per_cpu * cpus or number("MEM_PER_GPU") * gpus
    first = re.match(rb"[0-9]{1,6}", environment.get(b"SLURM_TASKS_PER_NODE", b""))  # as in 4(x2),3
    # Without a number of tasks, that variable may count the node's CPUs.
    tasks = int(first[0]) if first and is_script and number("NTASKS") else 0
    return Request(memory * 1024, per_cpu * 1024, cpus, number("CPUS_PER_TASK"), gpus, tasks)


class Sampler:
    def __init__(self, pid: int, *, is_script: bool) -> None:
        """`pid` is one of the tasks."""
        environment = processes.first_environment(pid)
        self.usage = NodeUsage(
            request=request_in(environment, is_script=is_script), cores=os.cpu_count() or 0
        )
        self._is_script, self._wants_nvidia = is_script, may_have_nvidia(environment)
        self._families, self._gauge = Families(), MemoryGauge.above(pid)
        self._ranks: dict[Owner, RankSeries] = {}
        self._rooms, self._room_calls, self._rooms_at = Rooms(), Slow[list[Room]](), 0.0
        self._amd, self._amd_calls = AmdGpus(), Slow[list[Gpu]]()
        self._has_amd = self._amd.present
        self._nvidia: NvidiaGpus | None = None
        self._costs: deque[float] = deque(maxlen=5)
        self._pace = ReportPace()
        self._reported: tuple[NodePoint, object] = NodePoint(0), None
        self._marked = RankPoint(0)

    last_counters = staticmethod(last_counters)

    def pause_seconds(self, cost_seconds: float) -> float:
        self._costs.append(cost_seconds)
        return pause_seconds(self.usage.ms / 1000, self._costs)

    def report(self, *, asked: bool, is_last: bool) -> bytes:
        """Empty if none is due. News of the kind that comes shortly before a job's end goes at once."""
        usage, (then, alarms), seconds = self.usage, self._reported, self.usage.ms / 1000
        grown_kib = usage.points[-1].memory_kib - then.memory_kib
        has_news = (
            grown_kib > _SURGE * max(0, then.capacity_kib - then.memory_kib) or alarms != self._alarms()
        )
        if not (is_last or asked or has_news) and self._only_waits():
            return b""
        if not (is_last or self._pace.is_due(seconds, len(usage.ranks), urgent=asked or has_news)):
            return b""
        self._marked = self._totals()
        data, self._reported = pack_usage(usage), (usage.points[-1], self._alarms())
        self._pace.reported(seconds, len(data))
        return data if len(data) <= limits.USAGE_BYTES else b""

    def _totals(self) -> RankPoint:
        points = [each.points[-1] for each in self.usage.ranks]
        memory_kib, cpu_ms = sum(each.memory_kib for each in points), sum(each.cpu_ms for each in points)
        return RankPoint(self.usage.ms, memory_kib, cpu_ms=cpu_ms)

    def _only_waits(self) -> bool:
        """A script that waits for its steps has no news, and each report costs the file server calls."""
        now, then = self._totals(), self._marked
        return (
            self._is_script
            and 0 < then.ms > now.ms - _WAITING_MS
            and now.cpu_ms - then.cpu_ms < _WAITING_CPU_MS
            and now.memory_kib - then.memory_kib < _WAITING_KIB
        )

    def _alarms(self) -> object:
        usage = self.usage
        is_full = any(not each.free_bytes or each.quota_bytes == 0 for each in usage.rooms)
        return usage.oom_kills, sum(len(each.xids) + len(each.faults) for each in usage.gpus), is_full

    def sample(
        self, roots: Mapping[int, int], ended: Mapping[int, Counters], seconds: float, failed: bool
    ) -> None:
        usage = self.usage
        usage.ms, usage.notes = int(seconds * 1000), []
        readings = self._families.read(roots, ended, seconds)
        most = points_kept(len(readings.keys() | self._ranks.keys()))
        for owner, reading in readings.items():
            if owner not in self._ranks and reading.pids and len(self._ranks) < 2 * limits.TASKS_PER_NODE:
                usage.ranks.append(self._ranks.setdefault(owner, RankSeries(task=owner[0], worker=owner[1])))
            if owner in self._ranks:
                _record(self._ranks[owner], reading, usage.ms, most)
        memory = self._gauge.read(sum(each.memory_kib for each in readings.values()))
        usage.limit_kib, usage.oom_kills = (
            memory.limit_kib or usage.limit_kib,
            max(usage.oom_kills, memory.oom_kills),
        )
        extend(usage.points, NodePoint(usage.ms, memory.held_kib, memory.capacity_kib >> 10 << 10), most)
        known = {owner: each for owner, each in readings.items() if each.pids and owner in self._ranks}
        by_pid = {pid: self._ranks[owner] for owner, each in known.items() for pid in each.pids}
        if (gpus := self._read_gpus(list(by_pid), seconds)) is not None:
            record_gpus(usage, gpus, by_pid, most)
        if failed or (roots and seconds >= self._rooms_at and not self._only_waits()):
            self._rooms_at = seconds + min(_ROOM_SECONDS, 2 * seconds + 1)
            largest = sorted(known.values(), key=lambda each: -each.memory_kib)
            self._room_calls.ask(
                partial(self._rooms.read, [each.pids[0] for each in largest], usage.ms), seconds
            )
        usage.rooms = self._room_calls.newest or []
        if self._room_calls.hangs(seconds):
            usage.notes.append(f"the file system of {printable(self._rooms.asking)} does not answer")

    def _read_gpus(self, pids: list[int], seconds: float) -> list[Gpu] | None:
        usage = self.usage
        if self._has_amd:
            self._amd_calls.ask(partial(self._amd.read, pids), seconds)
            if self._amd_calls.hangs(seconds):
                usage.notes.append("GPUs are left out: AMD's driver does not answer")
                return None
            if self._amd_calls.newest:
                return self._amd_calls.newest
        # A script that only starts steps needs no second process beside theirs.
        worked_seconds = sum(each.points[-1].cpu_ms for each in usage.ranks) / 1000
        if (
            self._wants_nvidia
            and pids
            and (worked_seconds if self._is_script else seconds) >= _GPU_START_SECONDS
        ):
            self._wants_nvidia = False
            with suppress(OSError):
                self._nvidia = NvidiaGpus(seconds)
        gpus = self._nvidia.read(seconds) if self._nvidia else None
        if self._nvidia and self._nvidia.trouble:
            usage.notes.append(f"GPUs are left out: NVML: {self._nvidia.trouble}")
        return gpus

    def close(self) -> None:
        """From any thread."""
        self._wants_nvidia = False
        if self._nvidia:
            self._nvidia.close()


def _record(series: RankSeries, reading: Reading, ms: int, most_points: int) -> None:
    """A counter never falls, though a child that nobody waited for takes its own along."""
    last = series.points[-1] if series.points else RankPoint(ms)
    cpu_ms, read_bytes, written_bytes = reading.counters
    point = RankPoint(
        ms,
        reading.memory_kib,
        reading.children_kib,
        max(last.cpu_ms, cpu_ms),
        last.queued_ms + reading.queued_ms,
        max(last.read_kib, read_bytes // 1024),
        max(last.written_kib, written_bytes // 1024),
        last.looks + bool(reading.pids),
        last.busy_looks + bool(reading.state),
        last.disk_looks + (reading.state == "disk"),
    )
    extend(series.points, point, most_points)
    series.processes = max(series.processes, reading.working)
    if reading.peak_kib >= series.peak_kib and reading.pids:
        series.peak_kib, series.program, series.children = reading.peak_kib, reading.program, reading.children
    if reading.program == series.program:  # what outlives it, such as a helper of ours, may be unbound
        series.cores = reading.cores or series.cores
