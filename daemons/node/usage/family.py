"""The processes of each rank, and what they use together."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import add, sub

from msgspec import Struct

from stepwire.daemons.host import processes
from stepwire.daemons.node.usage.files import field, read
from stepwire.daemons.node.worker_ranks import worker_rank
from stepwire.schemas.text import printable

Owner = tuple[int, int | None]
"""A task, and the rank if it is one of that task's workers."""
Counters = tuple[int, ...]
"""CPU time in ms, bytes read and bytes written, with those of the children that were waited for."""

_NOTHING: Counters = (0, 0, 0)
_MS_PER_TICK = 1000 / os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40
_STATUS = re.compile(rb"VmHWM:\s+(\d+).*?RssAnon:\s+(\d+).*?RssFile:\s+(\d+).*?RssShmem:\s+(\d+)", re.DOTALL)
_CORES = re.compile(rb"Cpus_allowed_list:\s+(\S+)")
_PAGE_WALKS_SHARE, _FIRST_PAGE_WALKS_SECONDS = 0.001, 0.03


class Reading(Struct):
    """Of one rank, now."""

    pids: list[int]
    """Its main process first."""
    counters: Counters = _NOTHING
    queued_ms: int = 0
    memory_kib: int = 0
    children_kib: int = 0
    peak_kib: int = 0
    working: int = 0
    state: str = ""
    """busy, disk, or nothing if it waits for another process."""
    program: str = ""
    children: str = ""
    cores: str = ""


def _stat(pid: int) -> tuple[bytes, list[bytes]]:
    head, _, rest = read(f"/proc/{pid}/stat").rpartition(b") ")
    return head.partition(b"(")[2], rest.split()


def _is_ours(name: bytes) -> bool:
    return name.startswith(b"stepwire") or name == b"srun"


def _traffic(path: str) -> Counters:
    words = read(path).split(None, 4)
    return (int(words[1]), int(words[3])) if words else ()


def _counters(pid: int, name: bytes, fields: list[bytes], before: Counters) -> Counters:
    """Of a task's parent, only what the task has left it."""
    traffic = _traffic(f"/proc/{pid}/io") or before[1:]
    if _is_ours(name) and (own := _traffic(f"/proc/{pid}/task/{pid}/io")):
        traffic = tuple(max(0, each) for each in map(sub, traffic, own))
    ticks = fields[13:15] if _is_ours(name) else fields[11:15]
    return int(sum(map(int, ticks)) * _MS_PER_TICK), *traffic


def last_counters(pid: int) -> Counters:
    """Of a task that has ended and is not yet reaped, or of its parent."""
    name, fields = _stat(pid)
    return _counters(pid, name, fields, _NOTHING) if fields else _NOTHING


class _Process:
    def __init__(self, pid: int, task: int, parent: "_Process | None") -> None:
        self.pid, self.parent = pid, parent
        self.owner: Owner = task, parent.owner[1] if parent else None
        self.name = self.started = self.state = self.status = b""
        self.image: object = None
        self.is_copy = self.is_hidden = self.is_orphan = self.is_gone = False
        self.counters = _NOTHING
        self.spells = 0
        """In how many samples in a row it has used a CPU."""
        self.queued_ms = self.newly_queued_ms = 0
        self.anonymous_kib = self.shmem_kib = self.highest_kib = self._mapped_kib = 0
        self.inherited_kib: int | None = None
        """Of a copy, what it still shares with its parent."""
        self.walked_at = 0.0

    @property
    def private_kib(self) -> int:
        inherited = self.inherited_kib
        if inherited is None:
            inherited = self.parent.anonymous_kib if self.parent else 0
        return max(0, self.anonymous_kib - inherited) if self.is_copy else self.anonymous_kib

    def refresh(self) -> None:
        pid, (name, fields) = self.pid, _stat(self.pid)
        if not fields or self.started not in (b"", fields[19]):
            self.is_gone = True
            return
        self.name, self.state, self.started = name, fields[0], fields[19]
        self.is_copy = bool(self.parent and int(fields[6]) & _FORKED_WITHOUT_EXEC)
        self.is_orphan = bool(self.parent and self.parent.pid != int(fields[1]))
        self.is_hidden = bool(self.parent and (_is_ours(name) or self.parent.is_hidden))
        if self.is_hidden:
            return
        if self.parent and self.owner[1] is None:
            self.owner = self.parent.owner
        before, self.counters = self.counters, _counters(pid, name, fields, self.counters)
        self.spells = self.spells + 1 if self.counters[0] > before[0] and not _is_ours(name) else 0
        self.newly_queued_ms = 0
        if _is_ours(name):
            return
        if self.image != (image := (self.is_copy, fields[25])):  # the stack moves with each exec
            self.image, self._mapped_kib = image, 0
            if self.parent and self.owner[1] is None and not self.is_copy:
                self.owner = self.owner[0], worker_rank(pid)
        self.status = read(f"/proc/{pid}/status")
        sizes = map(int, match.groups()) if (match := _STATUS.search(self.status)) else (0, 0, 0, 0)
        highest, self.anonymous_kib, mapped, self.shmem_kib = sizes
        self._mapped_kib = max(self._mapped_kib, mapped)
        self.highest_kib = highest - self._mapped_kib
        if self.spells and (waits := read(f"/proc/{pid}/schedstat").split()):
            queued_ms = int(waits[1]) // 1_000_000
            self.queued_ms, self.newly_queued_ms = queued_ms, queued_ms - self.queued_ms

    def walk_pages(self) -> None:
        """Only its page tables tell what a copy, such as a loader's worker, has made its own."""
        if text := read(f"/proc/{self.pid}/smaps_rollup"):
            own_kib = min(field(text, b"Private_Dirty"), field(text, b"Pss_Anon") or self.anonymous_kib)
            self.inherited_kib = max(0, field(text, b"Anonymous") - own_kib)

    def is_below(self, other: "_Process") -> bool:
        parent = self.parent
        while parent and parent is not other:
            parent = parent.parent
        return parent is other


def _state(process: _Process) -> str:
    if process.state == b"D":
        return "disk"
    is_busy = process.state == b"R" or b"nanosleep" in read(f"/proc/{process.pid}/wchan")
    return "busy" if is_busy else ""


def _reading(members: list[_Process]) -> Reading:
    """A shell or a wrapper may stand above the program, which is the largest process that is no copy."""
    main = max(members, key=lambda each: (not each.is_copy, each.anonymous_kib))
    children = [each for each in members if each.is_below(main)]
    memory_kib = sum(each.private_kib for each in members) + max(each.shmem_kib for each in members)
    largest = max(children, key=lambda each: each.private_kib, default=None)
    cores = _CORES.search(main.status)
    return Reading(
        [main.pid, *(each.pid for each in members if each is not main)],
        queued_ms=sum(each.newly_queued_ms for each in members),
        memory_kib=memory_kib,
        children_kib=sum(each.private_kib for each in children),
        peak_kib=max(memory_kib, main.highest_kib),
        working=sum(each.spells > 1 for each in members),
        state=_state(main),
        program=printable(main.name),
        children=printable(largest.name) if largest else "",
        cores=cores[1].decode() if cores else "",
    )


def _change(
    counters: dict[Owner, Counters], owner: Owner, how: Callable[[int, int], int], amount: Counters
) -> None:
    counters[owner] = tuple(map(how, counters[owner], amount))


class Families:
    """A process stays with its rank when it becomes an orphan."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        """Of all processes of the node, so that each stranger is read only once."""
        self._members: dict[int, _Process] = {}
        """Parents before children."""
        self._carried: dict[Owner, Counters] = defaultdict(lambda: _NOTHING)
        """What the counters of the living lack, or have of other ranks."""
        self._counted: dict[Owner, Counters] = defaultdict(lambda: _NOTHING)
        """What is known already of the last counters of each task."""
        self._walked_seconds = 0.0

    def read(
        self, roots: Mapping[int, int], ended: Mapping[int, Counters], seconds: float
    ) -> dict[Owner, Reading]:
        """`roots` has the process of each task that runs, and `ended` the last counters of others."""
        if roots:
            self._adopt(roots)
        for process in self._members.values():
            if process.parent or process.owner[0] in roots:
                process.refresh()
            else:  # its last counters come with `ended`, and hold those of the children that are buried now
                process.is_gone = True
        self._bury(ended)
        self._walk_pages(seconds)
        by_owner: dict[Owner, list[_Process]] = defaultdict(list)
        for process in self._members.values():
            if not process.is_hidden:
                by_owner[process.owner].append(process)
        found = {owner: _reading(members) for owner, members in by_owner.items()}
        found |= {(task, None): Reading([]) for task in ended if (task, None) not in found}
        for owner, reading in found.items():
            living = (each.counters for each in by_owner.get(owner, ()))
            reading.counters = tuple(map(sum, zip(self._carried[owner], *living, strict=True)))
        return found

    def _adopt(self, roots: Mapping[int, int]) -> None:
        members, known, newcomers = self._members, self._parents, []
        self._parents = {}
        for pid in processes.all_pids():
            if pid in known:
                self._parents[pid] = known[pid]
            elif fields := _stat(pid)[1]:
                self._parents[pid] = int(fields[1])
                newcomers.append(pid)
        for task, pid in roots.items():
            if pid not in members:
                members[pid], newcomers = _Process(pid, task, None), list(self._parents)
        while born := [pid for pid in newcomers if pid not in members and self._parents[pid] in members]:
            for pid in born:
                parent = members[self._parents[pid]]
                members[pid] = _Process(pid, parent.owner[0], parent)

    def _bury(self, ended: Mapping[int, Counters]) -> None:
        """The counters of the dead pass to the ancestor that has waited for them, and must count once."""
        for process in [each for each in self._members.values() if each.is_gone]:
            del self._members[process.pid]
            _change(self._carried, process.owner, add, process.counters)
            heir = process
            while heir.is_gone and heir.parent and not heir.is_orphan:
                heir = heir.parent
            if not heir.is_gone:
                _change(self._carried, heir.owner, sub, process.counters)
            elif not heir.parent:
                _change(self._counted, (heir.owner[0], None), add, process.counters)
        for task, counters in ended.items():
            rest = tuple(max(0, each) for each in map(sub, counters, self._counted[task, None]))
            _change(self._carried, (task, None), add, rest)

    def _walk_pages(self, seconds: float) -> None:
        """In turns, since it takes some milliseconds for each GiB. A rank's main process is never walked."""
        copies = [each for each in self._members.values() if each.is_copy and not each.is_hidden]
        for process in sorted(copies, key=lambda each: each.walked_at):
            if self._walked_seconds > _FIRST_PAGE_WALKS_SECONDS + _PAGE_WALKS_SHARE * seconds:
                break
            began = time.thread_time()
            process.walk_pages()
            process.walked_at = seconds
            self._walked_seconds += time.thread_time() - began
