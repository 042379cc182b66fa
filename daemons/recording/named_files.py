"""The programs and settings that a command names, which may change without any repository."""

import os
import re
import stat
from contextlib import suppress

from stepwire.schemas.runs import mark_of

_PROGRAMS = rb"py|sh|bash|ya?ml|toml|cfg|ini|conf|gin|jl|R|lua"
_NAMED = re.compile(rb"(?<![^\s=\"'])[\w./+-]{1,256}\.(?:%b|json)(?![^\s;&|)\"'])" % _PROGRAMS)
_MOST_FILES = 16
_SHELL_BYTES = 64 * 1024
_READ_BYTES = 1 << 20


def read_start(path: bytes, size_bytes: int = 4096) -> bytes:
    """Empty for all but a regular file: to open a pipe or a device could disturb its reader."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(size_bytes)
    return b""


def is_program(path: bytes) -> bool:
    """Of untracked files only these count. The others are mostly what earlier jobs wrote."""
    return bool(re.search(rb"\.(?:%b)$" % _PROGRAMS, path))


def content_mark(path: bytes) -> str:
    """Empty if there is no such file. A large one goes by its size and its start."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    return mark_of(b"%d %b" % (size, read_start(path, _READ_BYTES)))


def _names_in(text: bytes) -> list[bytes]:
    """Not in comments, and not what it writes."""
    text = re.sub(rb"(?m)^[ \t]*#.*|(?:>|--?(?:o|out[\w-]*|save[\w-]*|log[\w-]*)[ =]) *\S+", b"", text)
    return [*dict.fromkeys(_NAMED.findall(text))][:_MOST_FILES]


def named_files(text: bytes, folder: bytes) -> dict[bytes, str]:
    """With those that its shell scripts name in turn."""
    names = _names_in(text)
    for script in [name for name in names if name.endswith(b"sh")]:
        names += _names_in(read_start(os.path.join(folder, script), _SHELL_BYTES))
    names = [*dict.fromkeys(names)][:_MOST_FILES]
    return {name: mark for name in names if (mark := content_mark(os.path.join(folder, name)))}
