"""The file operations that journals need, so that a disk, a remote fabric or a simulation can serve them."""

import errno
import os
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.wire import Buffer

T = TypeVar("T")

_STALE_RETRIES = 3
_OPEN_FILES = 256
_PARTS_PER_WRITE = 512


class Files(Protocol):
    """Read access. Paths are relative to the folder of all jobs; what is missing reads as empty."""

    def names(self, folder: str) -> list[str]: ...

    def read(self, path: str, offset: int, size: int) -> bytes: ...


class Disk(Files, Protocol):
    def size(self, path: str) -> int: ...

    def append(self, path: str, parts: Sequence[Buffer]) -> None:
        """Creates the file if need be. After an OSError, some of the bytes may be there."""

    def truncate(self, path: str, size: int) -> None: ...

    def rename(self, path: str, new_path: str) -> None: ...

    def remove(self, path: str) -> None: ...

    def close(self, path: str) -> None: ...


def write_all(fd: int, parts: Sequence[Buffer]) -> None:
    """Writes every part, also to a descriptor that someone has made non-blocking."""
    rest = list(parts)
    while rest:
        try:
            written = os.writev(fd, rest[:_PARTS_PER_WRITE])
            if written == sum(map(len, rest)):
                return
        except BlockingIOError:
            import select

            waiter = select.poll()
            waiter.register(fd, select.POLLOUT)
            waiter.poll(1000)
            continue
        whole = 0
        while whole < len(rest) and written >= len(rest[whole]):
            written -= len(rest[whole])
            whole += 1
        del rest[:whole]
        if written:
            rest[0] = memoryview(rest[0])[written:]


def make_private_folder(path: str) -> None:
    """Like os.makedirs, which would leave the parents open to others."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        pass
    except FileNotFoundError:
        make_private_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def open_private(path: str, flags: int) -> int:
    try:
        return os.open(path, flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        make_private_folder(os.path.dirname(path))
        return os.open(path, flags | os.O_CREAT, 0o600)


def replace_file(path: str, data: bytes, mode: int | None = None) -> None:
    """Readers see the old content or the new, never a part."""
    draft = f"{path}.{os.getpid()}.new"
    fd = open_private(draft, os.O_WRONLY | os.O_TRUNC)
    try:
        write_all(fd, [data])
        if mode:
            os.fchmod(fd, mode)
        os.rename(draft, path)
    except OSError:
        remove_file(draft)
        raise
    finally:
        os.close(fd)


def read_file(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def remove_file(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass


def remove_folder(path: str) -> None:
    """With all that is in it, as far as that can be done."""
    import shutil

    shutil.rmtree(path, ignore_errors=True)


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


class LocalDisk:
    """Opens a file anew for each read, which is what makes fresh bytes show on NFS."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._appending: dict[str, int] = {}

    def names(self, folder: str) -> list[str]:
        try:
            return _unless_stale(lambda: list_folder(f"{self.root}/{folder}"))
        except OSError as error:
            raise _unreadable(error) from None

    def read(self, path: str, offset: int, size: int) -> bytes:
        try:
            return _unless_stale(lambda: _read_part(f"{self.root}/{path}", offset, size))
        except (FileNotFoundError, NotADirectoryError):
            return b""
        except OSError as error:
            raise _unreadable(error) from None

    def size(self, path: str) -> int:
        return os.stat(f"{self.root}/{path}").st_size

    def append(self, path: str, parts: Sequence[Buffer]) -> None:
        fd = self._appending.get(path)
        if fd is None:
            if len(self._appending) >= _OPEN_FILES:
                self.close(next(iter(self._appending)))
            fd = self._appending[path] = open_private(f"{self.root}/{path}", os.O_WRONLY | os.O_APPEND)
        write_all(fd, parts)

    def truncate(self, path: str, size: int) -> None:
        os.truncate(f"{self.root}/{path}", size)

    def rename(self, path: str, new_path: str) -> None:
        os.rename(f"{self.root}/{path}", f"{self.root}/{new_path}")

    def remove(self, path: str) -> None:
        self.close(path)
        remove_file(f"{self.root}/{path}")

    def close(self, path: str) -> None:
        if (fd := self._appending.pop(path, None)) is not None:
            os.close(fd)

    def sync(self, path: str) -> None:
        """Blocks until a file or folder is on disk. Safe to call from another thread."""
        try:
            fd = os.open(f"{self.root}/{path}", os.O_RDONLY)
        except FileNotFoundError:
            return
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _read_part(path: str, offset: int, size: int) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.pread(fd, size, offset)
    except OSError as error:
        if error.errno == errno.ESTALE:
            raise OSError(error.errno, error.strerror, path) from None
        return b""  # a bad block: the reader reports the records as missing
    finally:
        os.close(fd)


def _unless_stale(read: Callable[[], T]) -> T:
    """On NFS, a name can still lead to a file that another host has replaced. Asking again mends that."""
    for _ in range(_STALE_RETRIES):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def _unreadable(error: OSError) -> StepwireError:
    return StepwireError(f"cannot read {error.filename}: {error.strerror}; check STEPWIRE_HOME")
