"""Finding out what tasks are doing, without any help from them."""

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from importlib import import_module

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.node import sensors
from stepwire.daemons.node.look import Look, Sensor, Subject
from stepwire.daemons.node.worker_ranks import worker_rank
from stepwire.schemas.status import TaskProbe

_PATIENCE_SECONDS = 1.0


class Prober:
    """Runs all sensors. One that fails is left out in silence: our stderr may be the job's."""

    def __init__(self) -> None:
        self._sensors = _load_sensors()
        self._late: dict[Sensor, threading.Thread] = {}

    def probe(
        self,
        roots: Mapping[int, int],
        *,
        stacks: bool,
        may_pause: bool = False,
        kept_waiting: Collection[int] = (),
        ignored: Collection[int] = (),
        output_bytes: Callable[[int], int] = lambda task: 0,
        ras_task: int | None = None,
    ) -> list[TaskProbe]:
        """`roots` has each task's process. Blocks for a moment, and for some seconds with `stacks`."""
        if ras_task is not None:
            stacks = may_pause = False
        began, children = time.monotonic(), processes.process_tree()

        def subject(task: int, root: int, rank: int | None = None) -> Subject:
            probe = TaskProbe(task=task, pid=root, activity="", rank=rank)
            return Subject(probe, _family(root, children, ignored))

        tasks = [subject(task, pid) for task, pid in roots.items()]
        for each in tasks:
            each.workers = [subject(each.probe.task, pid, rank) for rank, pid in _workers(each.pids).items()]
        look = Look(began, tasks, stacks, may_pause, kept_waiting, output_bytes, ras_task)
        for sensor in self._sensors if stacks else ():
            with suppress(Exception):
                sensor.prepare(look)
        for turn in sorted({sensor.turn for sensor in self._sensors}):
            self._take_turn([sensor for sensor in self._sensors if sensor.turn == turn], look)
        return [replace(task.probe, workers=[each.probe for each in task.workers]) for task in tasks]

    def _take_turn(self, due: list[Sensor], look: Look) -> None:
        found: dict[Sensor, Mapping[Subject, Struct]] = {}

        def read(sensor: Sensor) -> None:
            with suppress(Exception):
                found[sensor] = sensor.read(look)

        deadline, threads = time.monotonic() + _PATIENCE_SECONDS, {}
        for sensor in due:
            if sensor.may_hang and not (sensor in self._late and self._late[sensor].is_alive()):
                with suppress(RuntimeError):  # the user's limit of processes
                    (thread := threading.Thread(target=read, args=[sensor], daemon=True)).start()
                    threads[sensor] = thread
        for sensor in due:
            if not sensor.may_hang:
                read(sensor)
        for sensor, thread in threads.items():
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._late[sensor] = thread
        for sensor in due:
            with suppress(Exception):
                for subject, value in found.get(sensor, {}).items():
                    subject.probe = sensor.format.added_to(subject.probe, value)


def _load_sensors() -> list[Sensor]:
    found = []
    for file in sorted(file for folder in sensors.__path__ for file in os.listdir(folder)):
        if file.endswith(".py") and not file.startswith("_"):
            with suppress(Exception):  # as when a library that it needs is not on this node
                module = import_module(f"{sensors.__name__}.{file.removesuffix('.py')}").__name__
                found += [kind() for kind in Sensor.__subclasses__() if kind.__module__ == module]
    return found


def _family(root: int, children: Mapping[int, list[int]], ignored: Collection[int]) -> list[int]:
    family = [root]
    for pid in family:
        family += [child for child in children.get(pid, ()) if child not in ignored and child != root]
    return family


def _workers(family: list[int]) -> dict[int, int]:
    """The topmost process of each rank."""
    found: dict[int, int] = {}
    for pid in family[1:]:
        if (rank := worker_rank(pid)) is not None:
            found.setdefault(rank, pid)
    return found
