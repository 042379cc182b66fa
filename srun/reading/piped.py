"""Telling `cat x.out | stepwire why` from a standard input that was only inherited."""

import fcntl
import os
import select
import stat
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob

from stepwire.daemons.host.processes import stat_fields

_PIPELINE_SECONDS = 10
_CALLER_SECONDS = 0.2


def piped_log() -> tuple[str, ...]:
    """The target that stands for standard input if a log comes there, or else none."""
    try:
        status = os.fstat(0)
    except OSError:
        return ()
    if not (stat.S_ISFIFO(status.st_mode) or stat.S_ISREG(status.st_mode)):
        return ()
    descriptors = _descriptors_of_caller(status)
    if descriptors and "0" in descriptors:  # the rest of a script, or the list that its loop reads
        return ()
    # A program may hold our input open without a thought, as sshd does. A shell keeps no end of a pipeline.
    in_pipeline = descriptors == []
    select.select([0], [], [], _PIPELINE_SECONDS if in_pipeline else _CALLER_SECONDS)
    if any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
        return ("-",)
    if in_pipeline:
        print(
            "stepwire: no input has come, so this is the latest job; name - to wait for it", file=sys.stderr
        )
    return ()


def _descriptors_of_caller(status: os.stat_result) -> list[str] | None:
    """Those for this file, or None if we may not look. Wrappers such as `timeout` are not the caller."""
    ours = b"\0".join(map(os.fsencode, ["", *sys.argv[1:], ""]))
    pid = os.getppid()
    try:
        while _command_line(pid).endswith(ours) and (fields := stat_fields(pid)):
            pid = int(fields[1])
    except OSError:
        return None
    descriptors, paths = [], glob(f"/proc/{pid}/fd/*")
    for path in paths:
        with suppress(OSError):
            if os.path.samestat(os.stat(path), status):
                descriptors.append(os.path.basename(path))
    return descriptors if paths else None


def _command_line(pid: int) -> bytes:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read()


@contextmanager
def rereadable(name: str) -> Iterator[str]:
    """A pipe is copied to a temporary file. Any other name needs no room."""
    if name != "-" and not (os.path.exists(name) and stat.S_ISFIFO(os.stat(name).st_mode)):
        yield name
        return
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        with open(os.dup(0) if name == "-" else name, "rb") as pipe, open(f"{folder}/input", "wb") as copy:
            shutil.copyfileobj(pipe, copy)
        yield copy.name
