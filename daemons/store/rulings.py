"""The files in which a job's folder says what the watchdog decided, one for each attempt."""

import re
from collections.abc import Callable
from contextlib import suppress

from stepwire.daemons.host.deadline import do_with_deadline
from stepwire.daemons.host.home import Home
from stepwire.fabric.journal.disk import Files, replace_file
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.story import RULING_FORMAT, Ruling

_NAME = re.compile(r"ruling-([0-9]{1,9})")
_WRITE_SECONDS = 3.0


def ruling_on(files: Files, job: int, attempt: int) -> Ruling | None:
    """It is stored before the attempt ends. With the action `requeue`, another attempt is to follow."""
    path = f"{job}/ruling-{attempt}"
    with suppress(StepwireError, OSError):
        return RULING_FORMAT.loads(files.read(path, 0, limits.READ_BYTES), path)
    return None


def rulings_on(files: Files, job: int) -> list[Ruling]:
    """Oldest first."""
    attempts = sorted(int(found[1]) for found in map(_NAME.fullmatch, files.names(str(job))) if found)
    return [ruling for attempt in attempts if (ruling := ruling_on(files, job, attempt))]


def keep_ruling(home: Callable[[], Home], job: int, ruling: Ruling) -> None:
    """A state folder that is full or frozen loses it, and holds nobody up."""
    name, data = f"{job}/ruling-{ruling.attempt}", RULING_FORMAT.dumps(ruling)
    do_with_deadline(lambda: replace_file(f"{home().jobs}/{name}", data), _WRITE_SECONDS)
