"""Which release of NCCL a process has loaded."""

import os
import re
from contextlib import suppress

from stepwire.daemons.host import processes

_LIBRARY = re.compile(rb"(?m) (/.*)/libnccl\.so(?:\.(\d+)\.(\d+))?[.\d]*$")
_DRIVER = re.compile(rb"/lib(cuda|amdhip64)\.so")
_DEFINED = re.compile(rb"(?m)^#define NCCL_M(?:AJ|IN)OR (\d+)")
_FIRST_SAFE = (2, 29)


def survives_questions(pid: int) -> bool:
    """Earlier releases can crash when RAS is asked. So may one whose number is not to be seen."""
    maps = processes.read_proc(pid, "maps")
    if not (library := _LIBRARY.search(maps)):
        return not _DRIVER.search(maps)
    numbers = [each for each in library.groups()[1:] if each]
    if not numbers:  # as pip installs it
        with (
            suppress(OSError),
            open(f"/proc/{pid}/root{os.fsdecode(library[1])}/../include/nccl.h", "rb") as file,
        ):
            numbers = _DEFINED.findall(file.read(4096))
    return tuple(map(int, numbers)) >= _FIRST_SAFE
