"""One pass over a run's output: who wrote when, each log's start and end, and the numbers."""

import re
import time
from collections import Counter
from contextlib import closing

from stepwire.daemons.host.masking import Masker
from stepwire.fabric.render.remarks import remark_on
from stepwire.fabric.render.states import StateCutter, last_state, last_states
from stepwire.fabric.subscriber import Delivery
from stepwire.schemas import limits
from stepwire.schemas.frames import Exit, Notice, Output
from stepwire.schemas.ids import LAUNCHER, StepKey, is_stderr, task_of, task_stream
from stepwire.schemas.steps import StepState
from stepwire.srun.error_lines import error_places
from stepwire.srun.logfiles.inputs import LogInput
from stepwire.srun.progress.result import RunCurves
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.sendable import sendable_notice

SLOTS = 120
_FILE_SLOTS = 8 * SLOTS
_LOGS_BYTES = 5 * limits.MIB
_LOG_BYTES = 96 * limits.KIB
_LEAST_LOG_BYTES = 512
_REMARKS = 200
_WAITING_BYTES = 4 * limits.KIB
_MARGIN_BYTES = 2 * limits.KIB
"""Kept beyond each cut until the text is masked, so that no secret is seen in part only."""


def _first_stream(stream: int) -> int:
    """A task's stdout stands for its stderr too."""
    return stream - is_stderr(stream)


def _span_of(first: int, stop: int) -> int:
    return (1 << stop) - (1 << first)


def _rescaled(slots: int, old: int, new: int) -> int:
    result = 0
    for run in re.finditer("1+", f"{slots:b}"[::-1]):
        result |= _span_of(run.start() * new // old, -(-run.end() * new // old))
    return result


class Log:
    """Of one task, worker or forwarded file. Bars keep their last state only."""

    def __init__(self, state: StepState, stream: int, worker: int, room_bytes: int) -> None:
        self.state = state
        self.stream = stream
        self.worker = None if worker == LAUNCHER else worker
        self.size = self.skipped_bytes = self.slots = 0
        self.error_slots = self.file_slots = 0
        """Only in a log file: where it has error lines, and how far its file reaches."""
        self.file: LogInput | None = None
        self.start = self.end = b""
        self.withheld = False
        self._room_bytes = room_bytes
        self._waiting = bytearray()
        """Of one stream. In a log file most frames are single lines, which cost less together."""
        self._waiting_stream = stream
        self._cutters: dict[int, tuple[StateCutter, bytes]] = {}

    @property
    def task(self) -> int | None:
        return task_of(self.stream)

    @property
    def exit(self) -> tuple[Exit, int] | None:
        if self.worker is not None:
            worker = self.state.workers.get(self.worker)
            return (worker.exit, worker.ended_ns) if worker and worker.exit else None
        known = None if self.task is None else self.state.tasks.get(self.task)
        return (known.exit, known.exited_ns) if known and known.exit else None

    def add(self, frame: Output) -> None:
        self.size += len(frame.data)
        if frame.stream != self._waiting_stream:
            self._cut_waiting()
        self._waiting_stream = frame.stream
        self._waiting += frame.data
        if len(self._waiting) > min(_WAITING_BYTES, self._room_bytes):
            self._cut_waiting()

    def _cut_waiting(self) -> None:
        stream, data, self._waiting = self._waiting_stream, bytes(self._waiting), bytearray()
        cutter, drawn = self._cutters.get(stream) or (StateCutter(), b"")
        whole, newline, rest = (drawn + cutter.feed(data)).rpartition(b"\n")
        self._keep(last_states(whole + newline))
        if cutter.held_bytes > self._room_bytes + _MARGIN_BYTES:
            self._keep(last_state(cutter.finish()))
        drawn = last_state(rest) + b"\r" if rest else b""
        self._cutters[stream] = cutter, drawn[-self._room_bytes - _MARGIN_BYTES :]

    def finish(self, masker: Masker) -> None:
        self._cut_waiting()
        for cutter, drawn in self._cutters.values():
            if rest := last_state(drawn + cutter.finish()):
                self._keep(rest + b"\n")
        whole = masker.mask(self.start + self.end)
        if not self.skipped_bytes and len(whole) <= self._room_bytes:
            self.start, self.end = whole[: self._room_bytes // 4], whole[self._room_bytes // 4 :]
            return
        start, end = whole[: self._room_bytes // 4], whole[-(self._room_bytes * 3 // 4) :]
        self.start, self.end = start[: start.rfind(b"\n") + 1] or start, end.partition(b"\n")[2] or end
        self.skipped_bytes += len(whole) - len(self.start) - len(self.end)

    def rescale(self, old: int, new: int) -> None:
        self.slots, self.error_slots = (_rescaled(each, old, new) for each in (self.slots, self.error_slots))

    def halve(self) -> None:
        whole = self.start + self.end
        start = self.start[: len(whole) // 8]
        rest = self.end if self.skipped_bytes else whole
        end = rest[max(0, len(rest) - len(whole) * 3 // 8) :]
        self.skipped_bytes += len(whole) - len(start) - len(end)
        self.start, self.end = start, end

    def _keep(self, lines: bytes) -> None:
        free = max(0, self._room_bytes // 4 + _MARGIN_BYTES - len(self.start))
        self.start += lines[:free]
        end, room = self.end + lines[free:], self._room_bytes * 3 // 4 + _MARGIN_BYTES
        self.skipped_bytes += max(0, len(end) - room)
        self.end = end[-room:]


class Survey:
    def __init__(
        self, following: Following, finals: list[StepState], masker: Masker, runs: list[RunCurves]
    ) -> None:
        """`finals` are the steps as they were a moment ago. They give the scale of time and of room.

        `following` is exact, since masking all of a long run would be slow. What is kept of it is masked.
        """
        self._masker = masker
        self.jobs = following.jobs
        self.states = {key: each.state for key, each in following.unfinished.items()}
        self.logs: dict[tuple[StepKey, int, int], Log] = {}
        self.runs = runs
        self.remarks: list[str] = []
        self.marks: list[tuple[int, str]] = []
        """When the watchdog saved evidence."""
        self.files = sum(len(each.inputs) for each in following.from_files.values())
        """How many log files stand in for journals. They have no times, so slots are places in the file."""
        self.has_several_logs = any(each.several for each in following.from_files.values())
        self.file_bytes: Counter[LogInput] = Counter()
        self._from_files, self._slot_bytes = following.from_files, 1
        self.started_ns = min((each.info.started_ns for each in finals), default=0)
        ends = (each.outcome.ended_ns if each.outcome else time.time_ns() for each in finals)
        self.ended_ns = max(self.started_ns + 1, max(ends, default=0))
        writers = sum(len(each.workers) for each in finals)
        for each in finals:
            writers += len({_first_stream(stream) for stream, own in each.streams.items() if own.size})
        self._room_bytes = max(_LEAST_LOG_BYTES, min(_LOG_BYTES, _LOGS_BYTES // max(1, writers)))
        with closing(following):
            for news in following:
                if isinstance(news, Delivery):
                    self._take(news)
        self._finish()

    def share(self, time_ns: int) -> float:
        """Of the whole run's time."""
        return min(1, max(0, (time_ns - self.started_ns) / (self.ended_ns - self.started_ns)))

    def is_unlabelled(self, log: Log) -> bool:
        """Whether these are lines of a log file that name no rank."""
        key = log.state.info.key
        return key.job in self._from_files and self._from_files[key.job].is_unlabelled(key)

    def _log(self, state: StepState, stream: int, worker: int | None = None) -> Log:
        writer = state.info.key, _first_stream(stream), LAUNCHER if worker is None else worker
        if writer not in self.logs:
            self.logs[writer] = Log(state, writer[1], writer[2], self._room_bytes)
        return self.logs[writer]

    def _take(self, news: Delivery) -> None:
        state = self.states[news.state.info.key] = news.state
        for item in news.items:
            if isinstance(item, Output):
                log = self._log(state, item.stream, item.rank)
                log.withheld |= (withheld := state.info.privacy.withholds(item.stream))
                if not withheld:
                    log.add(item)
                if files := self._from_files.get(state.info.key.job):
                    self._mark_place(log, files.input_of(state.info.key, item.stream), bytes(item.data))
                else:
                    log.slots |= 1 << min(SLOTS - 1, int(self.share(news.time_ns or item.time_ns) * SLOTS))
                continue
            if isinstance(item, Notice):
                item = sendable_notice(item, state.info.privacy, self._masker)
            if isinstance(item, Notice) and item.evidence and len(self.marks) < _REMARKS:
                self.marks.append((item.time_ns, item.text))
            if len(self.remarks) < _REMARKS and (remark := remark_on(state, item)):
                self.remarks.append(remark)

    def _mark_place(self, log: Log, file: LogInput, data: bytes) -> None:
        """All files start at the left and have one scale, so one that stopped early is shorter."""
        first = self.file_bytes[file]
        stop = self.file_bytes[file] = first + len(data)
        while stop > _FILE_SLOTS * self._slot_bytes:
            self._slot_bytes *= 2
            for each in self.logs.values():
                each.rescale(2, 1)
        log.slots |= _span_of(first // self._slot_bytes, -(-stop // self._slot_bytes))
        for at in error_places(data).values():
            log.error_slots |= 1 << (first + at) // self._slot_bytes
        if log.file is None or stop > self.file_bytes[log.file]:
            log.file = file

    def _index(self, job: int) -> int:
        array = self.jobs[job].array
        return array.index if array else 0

    def _finish(self) -> None:
        for state in self.states.values():
            for task in state.tasks:
                self._log(state, task_stream(task, 0))
            for rank, worker in state.workers.items():
                self._log(state, task_stream(worker.task, 0), rank)
        self.logs = dict(sorted(self.logs.items(), key=lambda item: (self._index(item[0][0].job), item[0])))
        longest = max(self.file_bytes.values(), default=0)
        for (key, _, _), log in self.logs.items():
            log.state = self.states[key]
            log.finish(self._masker)
            if log.file and longest:
                log.rescale(-(-longest // self._slot_bytes), SLOTS)
                log.file_slots = -(-self.file_bytes[log.file] * SLOTS // longest)
