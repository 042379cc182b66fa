"""One pass over a run's output: who wrote what, and when."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from stepwire.daemons.host.masking import Masker
from stepwire.fabric.render.labels import stream_name
from stepwire.fabric.render.remarks import remark_on
from stepwire.fabric.subscriber import Delivery
from stepwire.schemas.frames import Notice, Output
from stepwire.schemas.ids import BATCH, LAUNCHER, StepKey, is_stderr, task_of, task_stream
from stepwire.schemas.jobs import UNKNOWN
from stepwire.schemas.steps import StepState
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.sendable import sendable_notice
from stepwire.srun.reading.targets import Target
from stepwire.srun.report.log_files import LogFiles
from stepwire.srun.report.logs import SLOTS, Log, Logs

_REMARKS = 200


class Survey:
    """It reads the exact output, since masking all of a long run would be slow."""

    def __init__(self, target: Target | None, diagnosis: Diagnosis | None, masker: Masker) -> None:
        self._masker = masker
        self.jobs = {job.id: job for job in target.jobs()} if target else {}
        self.logs = Logs(diagnosis)
        self.states: dict[StepKey, StepState] = {}
        """Of the steps that have journals."""
        self.files = LogFiles(self.logs)
        self.remarks: list[str] = []
        self.marks: list[tuple[int, str]] = []
        """When the watchdog saved evidence."""
        self.started_ns, self.ended_ns = 0, 1
        if target:
            self._read(target, diagnosis.steps if diagnosis else [])

    def slot(self, time_ns: int) -> float:
        return SLOTS * min(1, max(0, (time_ns - self.started_ns) / (self.ended_ns - self.started_ns)))

    def _read(self, target: Target, examined: Sequence[StepState]) -> None:
        plain = [(job, own) for job in self.jobs.values() if (own := files_of(target.catalog, job.id))]
        self.remarks += self.files.read(plain)
        plain_jobs = {job.id for job, _ in plain}
        if len(plain_jobs) < len(self.jobs):
            finals = {each.info.key: each for each in examined if each.info.key.job not in plain_jobs}
            for key in target.steps() if target.job.id not in plain_jobs else ():
                finals[key] = finals.get(key) or target.catalog.state(key)
            self._read_journals(target, [*finals.values()], plain_jobs)
        self.logs.close()
        self.files.scale()

        def place(item: tuple[tuple[StepKey, int, int | None], Log]) -> tuple[object, ...]:
            (key, stream, worker), array = item[0], self.jobs[item[0][0].job].array
            return array.index if array else 0, key, stream, -1 if worker is None else worker

        self.logs.by_owner = dict(sorted(self.logs.by_owner.items(), key=place))

    def _read_journals(self, target: Target, finals: list[StepState], plain_jobs: set[int]) -> None:
        """`finals` are the steps as they were a moment ago. They give the scale of time."""
        self.started_ns = min((each.info.started_ns for each in finals), default=0)
        ends = (each.outcome.ended_ns if each.outcome else time.time_ns() for each in finals)
        self.ended_ns = max(self.started_ns + 1, max(ends, default=0))
        with closing(Following(target, Selection(), follow=False)) as following:
            self.jobs |= following.jobs
            self.states = {
                k: each.state for k, each in following.unfinished.items() if k.job not in plain_jobs
            }
            for news in following:
                if isinstance(news, Delivery) and news.state.info.key.job not in plain_jobs:
                    self._take(news)
        for state in self.states.values():
            for task in () if state.info.mixed else state.tasks:
                self._log(state, task_stream(task, 0), None)
            for rank, worker in state.workers.items():
                self._log(state, task_stream(worker.task, 0), rank)
        for (key, stream, _), log in self.logs.by_owner.items():
            if key in self.states:
                self._describe(log, self.states[key], stream)

    def _log(self, state: StepState, stream: int, worker: int | None) -> Log:
        """A task's stdout stands for its stderr too."""
        worker = None if worker == LAUNCHER else worker
        return self.logs.of(state.info.key, stream - is_stderr(stream), task_of(stream), worker)

    def _take(self, news: Delivery) -> None:
        state = self.states[news.state.info.key] = news.state
        for log, stream, frames in self._by_log(state, news):
            slot = min(SLOTS - 1, int(self.slot(news.time_ns or frames[0].time_ns)))
            log.slots |= 1 << slot
            if state.info.privacy.withholds(stream):
                log.is_withheld = True
            else:
                self.logs.add(log, stream, b"".join([each.data for each in frames]), slot)
        for item in (each for each in news.items if not isinstance(each, Output)):
            if isinstance(item, Notice):
                item = sendable_notice(item, state.info.privacy, self._masker)
            if isinstance(item, Notice) and item.evidence and len(self.marks) < _REMARKS:
                self.marks.append((item.time_ns, item.text))
            if len(self.remarks) < _REMARKS and (remark := remark_on(state, item)):
                self.remarks.append(remark)

    def _by_log(self, state: StepState, news: Delivery) -> Iterator[tuple[Log, int, list[Output]]]:
        """A batch has many small frames, which cost less together."""
        rows: dict[tuple[int, int | None], list[list[Output]]] = {}
        for item in news.items:
            if isinstance(item, Output):
                own = rows.setdefault((item.stream - is_stderr(item.stream), item.rank), [])
                if own and own[-1][0].stream == item.stream:
                    own[-1].append(item)
                else:
                    own.append([item])
        for (stream, rank), own in rows.items():
            yield from ((self._log(state, stream, rank), row[0].stream, row) for row in own)

    def _describe(self, log: Log, state: StepState, stream: int) -> None:
        outcome = state.outcome
        ended_ns = outcome.ended_ns if outcome else self.ended_ns
        log.node = state.node_of(stream)
        log.fate = "running" if not outcome else "" if outcome.state == UNKNOWN else "no exit"
        if log.task is None:
            log.role, log.file, log.fate = "forwarded", stream_name(state, stream), ""
        elif state.info.mixed:
            log.role, log.node, log.exit = "mixed", "", outcome.exit if outcome else None
        elif log.worker is not None:
            log.role, log.fate = "worker", "ended" if outcome else "running"
            if (worker := state.workers.get(log.worker)) and worker.exit:
                log.exit, ended_ns = worker.exit, worker.ended_ns
        else:
            log.role = "script" if log.key.step == BATCH else "launcher" if state.workers else "task"
            if (task := state.tasks.get(log.task)) and task.exit:
                log.exit, ended_ns = task.exit, task.exited_ns
        log.span = self.slot(state.info.started_ns), self.slot(ended_ns)
