"""The thread that samples, and its end in the publisher's loop."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from stepwire.fabric.publisher import Publisher
from stepwire.schemas.frames import Usage
from stepwire.schemas.ids import BATCH

if TYPE_CHECKING:
    from stepwire.daemons.node.usage.family import Counters
    from stepwire.daemons.node.usage.sampler import Sampler

_FIRST_SECONDS = 0.25
"""A step that ends sooner pays nothing."""
_LAST_SAMPLE_SECONDS = 0.25
_NEVER = float("inf")


class UsageReporter:
    def __init__(
        self, publisher: Publisher, tasks: Callable[[], Mapping[int, int]], wake: Callable[[], object]
    ) -> None:
        """`tasks` gives the process of each task that runs. `wake` ends the loop's wait, from any thread."""
        self._publisher, self._tasks, self._wake = publisher, tasks, wake
        self._began = time.monotonic()
        self._sampler: Sampler | None = None
        self._thread: threading.Thread | None = None
        self._news = threading.Event()
        self._gone: set[int] = set()
        self._ends: list[tuple[int, Counters]] = []
        self._reports: list[Usage] = []
        self._failed = self._asked = self._stopped = False
        self._give_up_at = _NEVER

    @property
    def deadline(self) -> float:
        if not self._thread and self._tasks() and self._give_up_at == _NEVER:
            return self._began + _FIRST_SECONDS
        return _NEVER if self._stopped or not self._thread else self._give_up_at

    def process_ended(self, pid: int) -> None:
        """Before a task is reaped, or while its parent still lives."""
        task = next((task for task, root in self._tasks().items() if root == pid), None)
        if self._sampler and task is not None and task not in self._gone:
            self._ends.append((task, self._sampler.last_counters(pid)))
            self._gone.add(task)
            if self._gone >= self._tasks().keys():
                self._sampler.close()
            self._news.set()

    def hurry(self, *, failed: bool = False) -> None:
        """Somebody is about to read."""
        self._failed, self._asked = self._failed or failed, True
        self._news.set()

    def finish(self) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + _LAST_SAMPLE_SECONDS)
        self._news.set()

    def pump(self, now: float) -> bool:
        """Returns whether it has no more to publish after `finish`."""
        if now >= self.deadline and not self._thread:
            self._thread = threading.Thread(target=self._run, daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # the user's limit of processes
                self._stopped = True
        self._stopped |= now >= self._give_up_at
        stopped = self._stopped or not self._thread
        if self._reports and self._publisher.may_send(Usage) and (stopped or not self._publisher.blocked):
            self._publisher.add(self._reports.pop())
        return stopped

    def _run(self) -> None:
        with suppress(Exception):  # our stderr may be the job's
            from stepwire.daemons.node.usage.sampler import Sampler

            pid = next(iter(self._tasks().values()))
            self._sampler = Sampler(pid, is_script=self._publisher.step.step == BATCH)
            try:
                self._sample(self._sampler)
            finally:
                self._sampler.close()
        self._stopped = True
        self._wake()

    def _sample(self, sampler: "Sampler") -> None:
        is_last = False
        while not is_last:
            self._news.clear()
            spent = time.thread_time()
            is_last, failed, asked = self._give_up_at < _NEVER, self._failed, self._asked
            self._failed = self._asked = False
            running, gone = dict(self._tasks()), set(self._gone)
            ended = dict(self._ends.pop() for _ in range(len(self._ends)))
            roots = {task: pid for task, pid in running.items() if task not in gone and task not in ended}
            seconds, time_ns = time.monotonic() - self._began, time.time_ns()
            sampler.sample(roots, ended, seconds, failed)
            if data := sampler.report(asked=asked, is_last=is_last):
                self._reports = [Usage(time_ns, data)]
                self._wake()
            if not is_last:
                self._news.wait(sampler.pause_seconds(time.thread_time() - spent))
