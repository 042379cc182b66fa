"""The file locks that a task holds, and those that it waits for. It reads only /proc."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count

from msgspec import Struct, msgpack
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.mounts import SERVED_KINDS
from stepwire.daemons.node.look import Look, Sensor, Subject, only_carries_output
from stepwire.daemons.node.sensors.tools.descriptors import descriptors, threads
from stepwire.schemas import limits
from stepwire.schemas.locks import END_OF_FILE, LOCKS, Lock, Locks

_LINE = re.compile(
    rb"\d+: +(-> +)?(FLOCK|POSIX|OFDLCK) +\w+ +(READ|WRITE) +(-?\d+)"
    rb" +([0-9a-f]+):([0-9a-f]+):(\d+) +(\d+) +(\d+|EOF)"
)
_FIELD = re.compile(rb"^(mnt_id|ino):\s+(\d+)", re.MULTILINE)
_NO_FILE = re.compile(rb"/(dev(?!/shm/)|proc|sys)/|/memfd:|[^/]")
_LOCAL_LOCKS = re.compile(rb"\b(nolock|localflock|local_lock=all|nobrl)\b")
_KERNEL_WAIT = re.compile(rb"lock_(inode|file)_wait|setlk|flock|nlmclnt_(block|wait|lock)")
_POLLING_LIBRARY = re.compile(r"acquire\w* \(.*/(filelock|portalocker|fasteners)/")
_POLLING_FUNCTION = re.compile(r"(\w*_)?f?lock(_\w*)? \((?!.*/lib(64)?/)")
"""Of the program's own. Those of libraries are mostly about threads."""
_FLOCK, _FCNTL = {"x86_64": (b"73", b"72"), "aarch64": (b"32", b"25")}.get(os.uname().machine, (b"?", b"?"))
_WAITING_COMMANDS = (b"0x7", b"0x26")
"""F_SETLKW and F_OFD_SETLKW."""
_LOCK_EX = 2
_BOOT = processes.boot_id()[:8]
_TABLE_BYTES = 4 * limits.MIB
_FILES = 256
_WATCHED_PROCESSES = 16
_WATCH_SECONDS = 0.25


class _Entry(Struct, frozen=True):
    """A line of /proc/locks, or of a descriptor's fdinfo."""

    waits: bool
    lock: Lock

    def on(self, file: Lock) -> Lock:
        return replace(self.lock, path=file.path, volume=file.volume, is_shared_volume=file.is_shared_volume)


_Table = dict[tuple[str, int], list[_Entry]]
"""By device and inode."""


def _entries(text: bytes) -> Iterator[_Entry]:
    """Their volume is only the device's number."""
    for waits, kind, mode, pid, major, minor, inode, start, end in _LINE.findall(text):
        lock = Lock(
            b"",
            f"{int(major, 16)}:{int(minor, 16)}",
            inode=int(inode),
            is_flock=kind == b"FLOCK",
            exclusive=mode == b"WRITE",
            start=int(start),
            end=END_OF_FILE if end == b"EOF" else int(end),
            pid=max(0, int(pid)),
        )
        yield _Entry(bool(waits), lock)


def _program(pid: int) -> bytes:
    """Not its command line, which may have a secret."""
    return processes.read_proc(pid, "comm").strip()


class _Process:
    def __init__(self, pid: int, table: _Table) -> None:
        self.pid, self._table = pid, table
        self.held: list[Lock] = []
        self.files: dict[int, Lock] = {}
        self.unlocked: list[Lock] = []
        self._devices: dict[Lock, str] = {}
        opened = descriptors(pid)
        self.free_fd = next(fd for fd in count() if fd not in opened)
        for fd in [fd for fd, path in opened.items() if not _NO_FILE.match(path)][:_FILES]:
            self.note(fd, opened[fd], processes.read_proc(pid, f"fdinfo/{fd}"))

    @cached_property
    def _mounts(self) -> dict[bytes, tuple[str, str]]:
        """The device of each, and its type if its locks reach across nodes."""
        found = {}
        for line in processes.read_proc(self.pid, "mountinfo").splitlines():
            (number, _, device, *_), kind = line.split(), line.partition(b" - ")[2]
            shared = kind.startswith((*SERVED_KINDS, b"ceph", b"fuse.")) and not _LOCAL_LOCKS.search(kind)
            found[number] = device.decode(), kind.split()[0].decode(errors="replace") * shared
        return found

    def note(self, fd: int, path: bytes, info: bytes) -> Lock:
        fields = dict(_FIELD.findall(info))
        device, kind = self._mounts.get(fields.get(b"mnt_id", b""), ("", ""))
        volume = kind or f"{_BOOT} {device}"
        self.files[fd] = file = Lock(path, volume, bool(kind), int(fields.get(b"ino", 0)), pid=self.pid)
        self._devices[file] = device
        held = [replace(each.on(file), pid=self.pid, program=_program(self.pid)) for each in _entries(info)]
        self.held += held
        self.unlocked += [] if held else [file]
        return file

    def note_glimpse(self, path: bytes) -> Lock:
        """Its fdinfo is gone by now. The path tells the mount, and a holder on this node the inode."""
        mounts = [line.split() for line in processes.read_proc(self.pid, "mountinfo").splitlines()]
        above = [each for each in mounts if path.startswith(each[4].rstrip(b"/") + b"/")]
        info = b"mnt_id: %s\n" % max(reversed(above), key=lambda each: len(each[4]), default=[b""])[0]
        holders = {
            each.lock.pid for entries in self._table.values() for each in entries if each.lock.is_flock
        }
        for pid in list(holders)[:_FILES]:
            for fd in [fd for fd, name in descriptors(pid).items() if name == path]:
                for held in _entries(processes.read_proc(pid, f"fdinfo/{fd}")):
                    info += b"ino: %d\n" % held.lock.inode
        return self.note(self.free_fd, path, info)

    def listed(self, file: Lock, *, waits: bool) -> list[Lock]:
        """The node's entries for one of its files."""
        place = (self._devices[file], file.inode)
        return [each.on(file) for each in self._table.get(place, ()) if each.waits == waits]

    def waits(self) -> Iterator[tuple[Lock, list[Lock]]]:
        """Each file for whose lock a thread waits in the kernel, with the request if the node lists it."""
        for thread in threads(self.pid) if self.files else ():
            call = processes.read_proc(self.pid, f"task/{thread}/syscall").split()
            number, fd, command = [*call, b"", b"", b""][:3]
            if number == _FLOCK or (number == _FCNTL and command in _WAITING_COMMANDS):
                if file := self.files.get(int(fd, 16)):
                    exclusive = number == _FCNTL or bool(int(command, 16) & _LOCK_EX)
                    request = replace(file, is_flock=number == _FLOCK, exclusive=exclusive)
                    yield file, self._requests(file) or [request]
            elif not number:  # Yama hides it
                in_kernel = _KERNEL_WAIT.search(processes.read_proc(self.pid, f"task/{thread}/wchan"))
                if in_kernel or thread == str(self.pid):
                    yield from self._hidden_waits(in_kernel=bool(in_kernel))

    def _hidden_waits(self, *, in_kernel: bool) -> Iterator[tuple[Lock, list[Lock]]]:
        """The node does not list who waits for an OFD lock, nor any wait for a server's lock."""
        found = [(file, self._requests(file, ofd=in_kernel)) for file in self.files.values()]
        if listed := [each for each in found if each[1]]:
            yield from listed
        elif in_kernel:
            # Before Linux 5.14, fdinfo has no inode.
            yield from ((file, []) for file in self.unlocked if file.is_shared_volume or not file.inode)

    def _requests(self, file: Lock, *, ofd: bool = True) -> list[Lock]:
        return [
            each for each in self.listed(file, waits=True) if each.pid == self.pid or (ofd and not each.pid)
        ]


def _catch_attempts(pollers: Sequence[_Process]) -> dict[_Process, Lock]:
    """`filelock` has its file open for microseconds at each attempt, as the lowest free descriptor."""
    caught: dict[_Process, Lock] = {}
    links = {each: b"/proc/%d/fd/%d" % (each.pid, each.free_fd) for each in pollers[:_WATCHED_PROCESSES]}
    deadline = time.monotonic() + _WATCH_SECONDS
    while links and time.monotonic() < deadline:
        for each, link in list(links.items()):
            with suppress(OSError):
                if not _NO_FILE.match(path := os.readlink(link)):
                    caught[each] = each.note_glimpse(path)
                    del links[each]
    return caught


def _stranger(lock: Lock) -> Lock:
    job = processes.first_environment(lock.pid).get(b"SLURM_JOB_ID", b"")
    return replace(lock, program=_program(lock.pid), job=int(job) if job.isdigit() and len(job) < 18 else 0)


def _within_limit(found: Locks) -> Locks:
    most = _FILES
    while len(msgpack.encode(found)) > limits.SENSOR_READING_BYTES - limits.KIB:
        most //= 2
        lists = (found.held, found.wanted, found.perhaps_wanted, found.strangers)
        held, wanted, perhaps, strangers = (each[:most] for each in lists)
        found = Locks(held, wanted, perhaps, found.polls, strangers)
    return found


def _polls(subject: Subject) -> bool:
    stacks = [] if subject.workers else subject.probe.stacks
    return any(_POLLING_LIBRARY.search(frame) for stack in stacks for frame in stack[:4])


def _reading(subject: Subject, own: Sequence[_Process], caught: dict[_Process, Lock]) -> Locks:
    polls = _polls(subject)
    tries = polls or any(_POLLING_FUNCTION.match(stack[0]) for stack in subject.probe.stacks if stack)
    wanted: list[Lock] = []
    perhaps: list[Lock] = []
    strangers: list[Lock] = []
    for each in own:
        waits = list(each.waits())
        if each in caught:
            waits.append((caught[each], [replace(caught[each], is_flock=True)]))
        elif tries and not waits and not subject.workers:
            waits = [(file, []) for file in each.unlocked]
        for file, requests in waits:
            wanted += requests
            perhaps += [] if requests else [file]
            strangers += map(_stranger, each.listed(file, waits=False)[:_WATCHED_PROCESSES])
    # A child inherits its parent's flock. The topmost process stands for all.
    held = {replace(lock, pid=0, program=b""): lock for each in reversed(own) for lock in each.held}
    wanted, perhaps, strangers = ([*dict.fromkeys(each)] for each in (wanted, perhaps, strangers))
    return _within_limit(Locks([*held.values()], wanted, perhaps, polls, strangers))


class LockSensor(Sensor):
    format = LOCKS

    def read(self, look: Look) -> dict[Subject, Locks]:
        table: _Table = {}
        with open("/proc/locks", "rb") as file:
            for entry in _entries(file.read(_TABLE_BYTES)):
                table.setdefault((entry.lock.volume, entry.lock.inode), []).append(entry)
        own: dict[Subject, list[_Process]] = {}
        for subject in look.subjects:
            theirs = {pid for worker in subject.workers for pid in worker.pids}
            pids = (pid for pid in subject.pids if pid not in theirs and not only_carries_output(pid))
            own[subject] = [_Process(pid, table) for pid in pids]
        caught = _catch_attempts([each for subject in own if _polls(subject) for each in own[subject]])
        found = {subject: _reading(subject, own[subject], caught) for subject in own}
        return {subject: reading for subject, reading in found.items() if reading != Locks()}
