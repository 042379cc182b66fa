"""One look at a node's tasks, as a sensor sees it.

A sensor is a file in sensors/ that has a subclass of `Sensor`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from msgspec import Struct

from stepwire.daemons.host import processes
from stepwire.schemas.readings import ReadingFormat
from stepwire.schemas.status import TaskProbe

_CARRIER = re.compile(rb"stepwire|srun\n|wandb")
_OUR_COMMAND = re.compile(rb"/stepwire\0|stepwire\.(srun|daemons)\.")


class Subject(Struct, eq=False):
    """A task, or a worker of a launcher such as torchrun."""

    probe: TaskProbe
    """With what the sensors of earlier turns have read."""
    pids: list[int]
    """Parents before children. A task's include those of its workers."""
    workers: "list[Subject]" = []


class Look(Struct, frozen=True):
    began: float
    """By the monotonic clock."""
    tasks: list[Subject]
    wants_stacks: bool
    may_pause: bool
    kept_waiting: Collection[int]
    """The tasks whose output we leave unread."""
    output_bytes: Callable[[int], int]
    """How much a task has written to its streams."""
    ras_task: int | None = None
    """The one through which NCCL's RAS is to be asked."""

    @property
    def subjects(self) -> list[Subject]:
        return [*self.tasks, *(worker for task in self.tasks for worker in task.workers)]


class Sensor:
    """One object serves all looks at a step's tasks on a node. Looks may overlap, each on its own thread."""

    format: ClassVar[ReadingFormat[Any]]
    turn: ClassVar[int] = 0
    """Lower turns come first. The sensors of one turn run side by side."""
    may_hang: ClassVar[bool] = True
    """If so, it is left out after a second, and until that call has returned."""

    def prepare(self, look: Look) -> None:
        """Before the first turn of a look that takes seconds, to have something to compare with."""

    def read(self, look: Look) -> Mapping[Subject, Struct]:
        raise NotImplementedError


def cpu_ticks(pid: int) -> int:
    """With those of the children that it has waited for."""
    fields = processes.stat_fields(pid)
    return sum(map(int, fields[11:15])) if fields else 0


def only_carries_output(pid: int) -> bool:
    name, command = processes.read_proc(pid, "comm"), processes.read_proc(pid, "cmdline")
    return bool(_CARRIER.match(name) or _OUR_COMMAND.search(command))
