"""The memory limit above a process, and what counts against it, in cgroups of version 1 or 2."""

import os
import re
from typing import NamedTuple

from stepwire.daemons.host.processes import read_proc
from stepwire.daemons.node.usage.files import field, number_in, read

_OF_A_JOB = re.compile(r"/slurm|/job_\d")


class Memory(NamedTuple):
    held_kib: int
    capacity_kib: int
    limit_kib: int = 0
    oom_kills: int = 0


def folders_of(memberships: bytes, mounts: bytes) -> list[str]:
    """From /proc/PID/cgroup and mountinfo: the memory cgroup, then those above it."""
    paths = {}
    for line in os.fsdecode(memberships).splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    for line in os.fsdecode(mounts).splitlines():
        words = line.split()
        root, point, kind, options = words[3], words[4], words[-3], words[-1].split(",")
        if (kind == "cgroup" and "memory" in options) if "memory" in paths else kind == "cgroup2":
            parts = os.path.relpath(paths.get("memory") or paths.get("") or "/", root).split("/")
            if parts[0] != "..":
                parts = [part for part in parts if part != "."]
                return ["/".join([point, *parts[:depth]]) for depth in range(len(parts), -1, -1)]
    return []


def _limit_bytes(folder: str) -> int | None:
    return number_in(f"{folder}/memory.max") or number_in(f"{folder}/memory.limit_in_bytes")


class MemoryGauge:
    def __init__(self, folders: list[str], meminfo: str = "/proc/meminfo") -> None:
        """Of equal limits the outer one counts, since the job's other steps share it."""
        self._meminfo = meminfo
        total_bytes = field(read(meminfo), b"MemTotal") * 1024
        limited = [(limit, each) for each in folders if (limit := _limit_bytes(each)) and limit < total_bytes]
        self._folder = min(reversed(limited), key=lambda each: each[0], default=(0, ""))[1]
        self._is_the_jobs = bool(_OF_A_JOB.search(self._folder))
        self._of_the_step = [each for each in folders if "/step_" in each]

    @classmethod
    def above(cls, pid: int) -> "MemoryGauge":
        return cls(folders_of(read_proc(pid, "cgroup"), read_proc(os.getpid(), "mountinfo")))

    def read(self, ranks_kib: int) -> Memory:
        """File cache does not count: the kernel takes it back before it kills."""
        limit_kib = held_kib = 0
        if self._folder and (stat := read(f"{self._folder}/memory.stat")):
            limit_kib = (_limit_bytes(self._folder) or 0) // 1024
            held_kib = sum(field(stat, name) for name in _held_fields(stat)) // 1024
        if limit_kib and self._is_the_jobs:
            return Memory(held_kib, limit_kib, limit_kib, self._oom_kills())
        free_kib = field(read(self._meminfo), b"MemAvailable")
        free_kib = min(free_kib, max(0, limit_kib - held_kib)) if limit_kib else free_kib
        return Memory(ranks_kib, ranks_kib + free_kib, 0, self._oom_kills())

    def _oom_kills(self) -> int:
        """Version 2 counts them in each cgroup above the victim, and version 1 only in its own."""
        events = (
            read(f"{each}/memory.events") or read(f"{each}/memory.oom_control") for each in self._of_the_step
        )
        return max((field(each, b"oom_kill") for each in events), default=0)


def _held_fields(stat: bytes) -> tuple[bytes, bytes]:
    return (b"total_rss", b"total_shmem") if b"total_rss" in stat else (b"anon", b"shmem")
