"""Telling the follower of a batch script's output file which of its bytes are not the script's.

A step's lines land in that file too, and are in the step's journal already. So whoever writes them there
notes each chunk first, in a file of its own below a node-local folder.
srun and each task's parent load this, so it imports next to nothing.
"""

import fcntl
import os
import stat
from _struct import Struct
from zlib import crc32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from stepwire.schemas.wire import Buffer

ECHO_VARIABLE = "STEPWIRE_JOB_ECHO"
PREFIX_BYTES = 32
RECORD = Struct(f"<QQQQ{PREFIX_BYTES}s")
"""The chunk's number from 1, the job file's size before it, its length, its CRC-32 and its first bytes."""
RING_RECORDS = 32_768
"""A writer's newest records overwrite its oldest, which bounds its file to 2 MiB."""
DIRECT, PIPED = ".direct2", ".piped2"
"""How the names of record files end. The digit is the format's version."""
UNNOTED = "unnoted"
"""An empty file of this name says that a writer found no room for its records."""

# What a filter such as grep prints is the script's own, even where it equals a step's line.
_COPYING_PROGRAMS = (b"tee\n", b"cat\n", b"pv\n")
_LONGEST_PIPELINE = 8


def echo_folder(runtime: str) -> str:
    return f"{runtime}/echo"


def records_folder(folder: str, status: os.stat_result) -> str:
    """Exists while that file is followed."""
    return f"{folder}/{status.st_dev}.{status.st_ino}"


def echo_variables(folder: str, fds: "Sequence[int]") -> dict[bytes, bytes]:
    """Call it once, before the script starts: it readies the folder for the regular files among `fds`."""
    try:
        for status in map(os.fstat, fds):
            if stat.S_ISREG(status.st_mode):
                os.makedirs(records := records_folder(folder, status), 0o700, exist_ok=True)
                for name in os.listdir(records):
                    os.unlink(f"{records}/{name}")
    except OSError:
        return {}
    return {ECHO_VARIABLE.encode(): os.fsencode(folder)}


def open_reserved(path: str, size_bytes: int) -> int:
    """A file that can still be written in place when its disk has filled up."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.posix_fallocate(fd, 0, size_bytes)
    except OSError:
        os.close(fd)
        os.unlink(path)
        raise
    return fd


def reopen_for_reading(fd: int, pid: int | str = "self") -> tuple[int, int] | None:
    """A new descriptor for the regular file behind a process's `fd`, and the file's size now."""
    path = f"/proc/{pid}/fd/{fd}"
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        reader = os.open(path, os.O_RDONLY)
        return reader, os.fstat(reader).st_size
    except OSError:
        return None


def is_followed(status: os.stat_result, environ: "Mapping[str, str]") -> bool:
    folder = environ.get(ECHO_VARIABLE)
    return bool(folder and stat.S_ISREG(status.st_mode) and os.path.isdir(records_folder(folder, status)))


def _copies_of(pipe: os.stat_result) -> "Iterator[str]":
    """The descriptors to which programs copy what they read from the pipe."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            if os.readlink(f"/proc/{pid}/fd/0") == f"pipe:[{pipe.st_ino}]":
                with open(f"/proc/{pid}/comm", "rb") as name:
                    if name.read() in _COPYING_PROGRAMS:
                        fds = os.listdir(f"/proc/{pid}/fd")
                        yield from (f"/proc/{pid}/fd/{fd}" for fd in fds if fd not in ("0", "2"))
        except OSError:
            continue


def _followed_ends(path: str, environ: "Mapping[str, str]", pipes_left: int) -> "Iterator[str]":
    try:
        status = os.stat(path)
    except OSError:
        return
    if is_followed(status, environ):
        yield path
    elif stat.S_ISFIFO(status.st_mode) and pipes_left:
        for copy in _copies_of(status):
            yield from _followed_ends(copy, environ, pipes_left - 1)


class Echo:
    def __init__(self, records: str, kind: str, job_file: int | None) -> None:
        self._job_file = job_file
        self._count = 0
        path = f"{records}/{os.urandom(8).hex()}{kind}"
        try:
            self._fd = open_reserved(path, RING_RECORDS * RECORD.size)
        except OSError:
            os.close(os.open(f"{records}/{UNNOTED}", os.O_WRONLY | os.O_CREAT, 0o600))
            raise
        fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)  # tells the follower that more may come

    @classmethod
    def for_descriptor(cls, fd: int, environ: "Mapping[str, str]") -> "Echo | None":
        """Ask just before the first write: by then the rest of a shell's pipeline has started."""
        if not environ.get(ECHO_VARIABLE):
            return None
        own = f"/proc/self/fd/{fd}"
        try:
            for path in _followed_ends(own, environ, _LONGEST_PIPELINE):
                records = records_folder(environ[ECHO_VARIABLE], os.stat(path))
                return cls(records, DIRECT if path == own else PIPED, os.open(path, os.O_RDONLY))
        except OSError:
            pass
        return None

    @classmethod
    def for_file(cls, status: os.stat_result, environ: "Mapping[str, str]") -> "Echo | None":
        """For a writer that gives `note` the file's size itself."""
        if not is_followed(status, environ):
            return None
        try:
            return cls(records_folder(environ[ECHO_VARIABLE], status), DIRECT, None)
        except OSError:
            return None

    def note(self, parts: "Sequence[Buffer]", file_size: int = 0) -> None:
        """Call it just before writing `parts`. If it fails, the worst is that viewers see them twice."""
        digest, prefix, length = 0, b"", 0
        for part in parts:
            digest = crc32(part, digest)
            prefix += part[: PREFIX_BYTES - len(prefix)]
            length += len(part)
        if not length:
            return
        try:
            if self._job_file is not None:
                file_size = os.lseek(self._job_file, 0, os.SEEK_END)  # on NFS, fstat would flush the file
            record = RECORD.pack(self._count + 1, file_size, length, digest, prefix)
            os.pwrite(self._fd, record, self._count % RING_RECORDS * RECORD.size)
            self._count += 1
        except OSError:
            pass
