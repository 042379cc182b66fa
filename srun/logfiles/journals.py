"""A job's log files as journals, which are written only as far as somebody reads them.

Lines with a launcher's label make one step, and the other lines make the batch step. A file has no
times, so each run of lines gets the file's last change plus a nanosecond, which keeps them in order.
"""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from stepwire.fabric.journal.reader import Hole, JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.fabric.render.states import without_sequences
from stepwire.schemas import limits
from stepwire.schemas.errors import NotFound
from stepwire.schemas.frames import Exit, Frame, Notice, Output, TaskExited
from stepwire.schemas.ids import BATCH, StepKey, task_stream
from stepwire.schemas.jobs import UNKNOWN
from stepwire.schemas.steps import Outcome
from stepwire.schemas.text import size_text
from stepwire.srun.logfiles.inputs import LogInput
from stepwire.srun.logfiles.labels import Author, LabelReader, by_worker
from stepwire.srun.logfiles.memory_journal import MemoryJournal
from stepwire.srun.logfiles.sieve import Sieve
from stepwire.srun.logfiles.stretches import Parts, stretches
from stepwire.srun.needles import Needles

FILES_STEP_NAME = "files"

_END_BYTES = 16 * limits.MIB
_LEAST_END_BYTES = 256 * limits.KIB
_TAIL_BYTES = (_LEAST_END_BYTES, 2 * limits.MIB, _END_BYTES, 64 * limits.MIB)
_ROUND_BYTES = 512 * limits.KIB
_FIRST_ERRORS_BYTES = 256 * limits.KIB
_READ_ANYWAY_BYTES, _PART_BYTES = 32 * limits.KIB, 4 * limits.KIB
_KEPT_TROUBLES = 8
_FRAMES_PER_RECORD = 256
_RECORD_BYTES = 64 * limits.KIB

_Run = tuple[MemoryJournal, int, bytes]
"""Where some lines go, their stream, and the lines."""


class _Log:
    """The files that one script has written: its stdout, and perhaps its stderr."""

    def __init__(self, inputs: Sequence[LogInput], labelled: MemoryJournal, task: int, node: str) -> None:
        self.inputs = inputs
        self.labelled = labelled
        self.task, self.node = task, node
        """Whose the lines without a label are."""
        self.labels = LabelReader()
        self.exits: dict[int, Exit] = {}
        self.unfinished: dict[LogInput, Author | None] = {}
        self.begun: set[LogInput] = set()
        self.cut_streams: set[tuple[LogInput, Author | None]] = set()
        """Those whose newest line goes on."""
        self.sieves = {each: Sieve(_FIRST_ERRORS_BYTES) for each in inputs}


class FileJournals:
    """Unless told otherwise before its first use, it covers the end of large files and their errors."""

    def __init__(
        self,
        job: int,
        attempt: int,
        logs: Sequence[Sequence[LogInput]],
        outcome: Callable[[], Outcome | None] | None = None,
        siblings: int = 1,
        name: str = "",
    ) -> None:
        """`outcome` tells whether the job that writes the files has ended, and how.

        `siblings` is the number of jobs that are read together, and share the memory.
        Steps bear the job's `name`, or else that of their file.
        """
        self.inputs = [each for log in logs for each in log]
        self.finished = False
        self.troubles: list[str] = []
        self._job, self._attempt, self._name = job, attempt, name
        self._files = logs
        self._end_bytes = max(_LEAST_END_BYTES, _END_BYTES // (siblings * len(self.inputs)))
        self._outcome = outcome
        self._follow = outcome is not None
        self._is_planned = False
        self._needles: Needles | None = None
        self._journals: dict[StepKey, MemoryJournal] = {}
        self._lock = threading.RLock()

    @property
    def several(self) -> bool:
        """Then the lines without a label make step 0, which has a task for each file."""
        return len(self._files) > 1

    @property
    def is_read_whole(self) -> bool:
        is_thinned = any(log.begun for log in self._logs)
        return self.finished and not is_thinned and not any(each.skipped_bytes for each in self.inputs)

    @property
    def is_empty(self) -> bool:
        sizes = (stream.size for each in self._journals.values() for stream in each.state.streams.values())
        return all(each.found for each in self.inputs) and not any(sizes)

    def name_of(self, key: StepKey) -> str:
        return self._journals[key].state.info.name

    def input_of(self, key: StepKey, stream: int) -> LogInput:
        task, channel = divmod(stream, 2)
        inputs = self._files[(task if self.is_unlabelled(key) else key.step - 1) if self.several else 0]
        return next((each for each in inputs if each.channel == channel), inputs[0])

    def cover_all(self, *, follow: bool, sought: re.Pattern[str] | None = None) -> None:
        """For a reader that goes through once. What it has passed is dropped.

        Lines in which `sought` cannot match may be left out, so that offsets are not those of the file.
        """
        self._follow, self._is_planned, self._needles = follow, True, sought and Needles(sought)
        self._reset(4 * limits.MIB)
        self._advance()

    def cover_tail(self, lines: int, tasks: frozenset[int] | None, *, follow: bool) -> None:
        """Goes back until the tasks that are named, or else any task, have this many lines."""
        self._follow, self._is_planned = follow, True
        for each in self.inputs:
            each.skip_to_last(self._end_bytes)
        if not all(each.seekable for each in self.inputs):
            self._read_end()
            return
        for size in _TAIL_BYTES:
            for each in self.inputs:
                each.skip_to_last(size)
            self._read_end(size * len(self.inputs), enough_lines=lines)
            counts = [self._lines[task] for task in tasks or ()] or [max(self._lines.values(), default=0)]
            if min(counts) >= lines or not any(each.skipped_bytes for each in self.inputs):
                break

    def steps(self) -> list[StepKey]:
        with self._lock:
            if not self._journals:
                for each in self.inputs:
                    each.skip_to_last(self._end_bytes, keep_errors=True)
                self._read_end()
            open_ended = self._is_planned and not self.finished  # its reader looks for steps only once
            keys = [key for key, each in self._journals.items() if open_ended or each.state.tasks]
            return keys or list(self._journals)[:1]

    def reader(self, key: StepKey) -> JournalReader:
        if key not in self.steps():
            raise NotFound(f"{self.inputs[0].name} has no lines of step {key.step_name}")
        return _Reader(self._journals[key], key, self._reach)

    def around_first_errors(self) -> Iterator[tuple[LogInput, list[tuple[Author | None, bytes]]]]:
        """For each file, runs of lines without their labels."""
        self.steps()
        for log in self._logs:
            for each, sieve in log.sieves.items():
                yield each, [*log.labels.split(b"".join(sieve.kept))]

    def add_tasks(self, nodes: Mapping[int, str], *, of_script: bool) -> StepKey:
        """Tasks that were seen running. Returns their step."""
        with self._lock:
            self.steps()
            journal = self._unlabelled if of_script else self._logs[0].labelled
            for task, node in nodes.items():
                journal.place(task, node)
            self._append(journal, [])
            return journal.state.info.key

    def labels_of(self, key: StepKey) -> LabelReader:
        return next((log.labels for log in self._logs if log.labelled.state.info.key == key), LabelReader())

    def is_unlabelled(self, key: StepKey) -> bool:
        return key == self._unlabelled.state.info.key

    def _reset(self, kept_bytes: int) -> None:
        self.finished = False
        self._time_ns = max(each.changed_ns for each in self.inputs)
        self._lines: Counter[int] = Counter()
        self._journals = {}

        def journal(step: int, name: str) -> MemoryJournal:
            key = StepKey(self._job, step, self._attempt)
            return self._journals.setdefault(
                key, MemoryJournal(key, self._name or name, self._time_ns, kept_bytes)
            )

        self._unlabelled = (
            journal(0, FILES_STEP_NAME) if self.several else journal(BATCH, self.inputs[0].name)
        )
        self._logs = [
            _Log(log, journal(index + self.several, log[0].name), index, log[0].name if self.several else "")
            for index, log in enumerate(self._files)
        ]

    def _read_end(self, size: int = _END_BYTES, enough_lines: int | None = None) -> None:
        # Short lines take several times their size in a journal.
        self._reset(16 * size)
        texts = []
        for log in self._logs:
            for each in log.inputs:
                while text := each.take(wait=not self._follow):
                    texts.append((log, each, text))
                    if not self._is_planned:
                        log.sieves[each].add(text)
        self._add(texts, is_for_verdict=not self._is_planned)
        satisfied = enough_lines is not None and min(self._lines.values(), default=0) >= enough_lines
        for each in self.inputs:
            if each.skipped_bytes and not satisfied:
                each.troubles.append(_left_out(each))
        self._advance()

    def _reach(self, journal: MemoryJournal, position: int) -> None:
        with self._lock:
            if position >= journal.end and not self.finished:
                self._advance()

    def _advance(self) -> None:
        """Adds a little to every journal, so that none seems to be at its end before the files are."""
        outcome = self._outcome() if self._outcome else None  # asked first, so that no last line is missed
        texts: list[tuple[_Log, LogInput, bytes]] = []
        size = 0
        for log in self._logs:
            for each in log.inputs:
                while size < _ROUND_BYTES and (text := each.take(wait=not self._follow)):
                    texts.append((log, each, text))
                    size += len(text)
        self._add(texts)
        exhausted = size < _ROUND_BYTES
        if self._outcome:
            ended = exhausted and outcome is not None
        else:
            ended = exhausted and (not self._follow or all(each.closed for each in self.inputs))
        for each in self.inputs:
            if ended:
                each.finish()
            while each.troubles:
                self.troubles = [*self.troubles[-_KEPT_TROUBLES:], each.troubles.pop(0)]
                self._append(self._noticed(), [Notice("files", self.troubles[-1], self._time_ns)])
        for journal in self._journals.values():
            if texts or not journal.end:
                self._append(journal, [])
        if ended:
            self._finish(outcome)

    def _noticed(self) -> MemoryJournal:
        """One that every reader has open."""
        with_tasks = [each for each in self._journals.values() if each.state.tasks]
        return with_tasks[-1] if with_tasks else self._unlabelled

    def _add(self, texts: list[tuple[_Log, LogInput, bytes]], *, is_for_verdict: bool = False) -> None:
        for log, each, text in texts:
            log.labels.learn(text)
            self._time_ns = max(self._time_ns, each.changed_ns)
        # All tasks are placed before anything is written, so that the first record knows them.
        runs: list[_Run] = []
        for (log, each), row in groupby(texts, itemgetter(0, 1)):
            pieces = [text for _, _, text in row]
            if is_for_verdict:
                for part, gathered in stretches(log.labels, pieces):
                    runs += self._runs(log, each, part, gathered)
            else:
                for part in (part for text in pieces for part in self._sought_parts(log, each, text)):
                    runs += self._runs(log, each, part)
        for journal, own in groupby(runs, itemgetter(0)):
            sizes: dict[int, int] = {}
            frames: list[Frame] = []
            record_bytes = 0
            for stream, rank, data in self._with_workers(journal, own):
                if stream not in sizes:
                    sizes[stream] = known.size if (known := journal.state.streams.get(stream)) else 0
                self._time_ns += 1
                frames.append(Output(stream, sizes[stream], self._time_ns, memoryview(data), rank))
                sizes[stream] += len(data)
                record_bytes += len(data)
                if len(frames) == _FRAMES_PER_RECORD or record_bytes > _RECORD_BYTES:
                    self._append(journal, frames)
                    frames, record_bytes = [], 0
            if frames:
                self._append(journal, frames)

    def _sought_parts(self, log: _Log, source: LogInput, text: bytes) -> Iterator[bytes]:
        """Small files and the start of large ones are read, since that shows which tasks there are."""
        if not (needles := self._needles) or (len(text) <= _READ_ANYWAY_BYTES):
            yield text
            return

        def is_needed(part: bytes) -> bool:
            return (
                bool(log.cut_streams)
                or not part.endswith(b"\n")
                or needles.may_match(part)
                or log.labels.may_have_pieces(part)
                or (plain := without_sequences(part)) is not part
                and needles.may_match(plain)
            )

        start = 0 if source in log.begun else text.find(b"\n", _READ_ANYWAY_BYTES) + 1 or len(text)
        log.begun.add(source)
        if start:
            yield text[:start]
        if start < len(text) and is_needed(text[start:]):
            while start < len(text):
                end = text.find(b"\n", start + _PART_BYTES) + 1 or len(text)
                if is_needed(text[start:end]):
                    yield text[start:end]
                start = end

    def _with_workers(
        self, journal: MemoryJournal, runs: Iterable[_Run]
    ) -> Iterator[tuple[int, int | None, bytes]]:
        """So that `logs --rank` finds [rank3]: behind another label. A verdict reads those by itself."""
        nested = self._is_planned and journal is not self._unlabelled
        for _, stream, data in runs:
            for rank, part in by_worker(data) if nested else [(None, data)]:
                yield stream, rank, part

    def _runs(
        self, log: _Log, source: LogInput, text: bytes, gathered: Parts | None = None
    ) -> Iterator[_Run]:
        parts: list[tuple[Author | None, bytes]] = []
        cut = 0
        if source in log.unfinished:
            cut = text.find(b"\n") + 1 or len(text)
            parts.append((log.unfinished.pop(source), text[:cut]))
        parts += gathered if gathered and not cut else log.labels.split(text[cut:])
        if not text.endswith(b"\n"):
            log.unfinished[source] = [author for author, data in parts if data or not cut][-1]
        for author, data in filter(itemgetter(1), parts):
            if self._needles:
                (log.cut_streams.discard if data.endswith(b"\n") else log.cut_streams.add)((source, author))
            if author is None and not self._is_planned and log.labels.are_known and data.isspace():
                continue  # or an editor's last blank line would count as one more writer
            if author is None:
                self._unlabelled.place(log.task, log.node)
                self._lines[log.task if self.several else BATCH] += data.count(b"\n")
                yield self._unlabelled, task_stream(log.task, source.channel), data
                for ended, exit in log.labels.exits(data):
                    log.labelled.place(ended.task, ended.node)
                    log.exits[ended.task] = exit
            else:
                log.labelled.place(author.task, author.node)
                self._lines[author.task] += data.count(b"\n")
                if len(log.inputs) == 1:
                    log.exits.pop(author.task, None)  # that was in an earlier step
                channel = source.channel if author.channel is None else author.channel
                yield log.labelled, task_stream(author.task, channel), data

    def _append(self, journal: MemoryJournal, frames: list[Frame]) -> None:
        self._time_ns += 1
        journal.append(frames, self._time_ns)

    def _finish(self, outcome: Outcome | None) -> None:
        self.finished = True
        for log in self._logs:
            for task, exit in log.exits.items():
                self._append(log.labelled, [TaskExited(task, exit, self._time_ns)])
        if outcome and outcome.state != UNKNOWN:
            self._unlabelled.place(0, "")
            if outcome.exit.failed or outcome.state != "FAILED":  # or Slurm has not said how it failed
                self._append(self._unlabelled, [TaskExited(0, outcome.exit, self._time_ns)])
        for journal in self._journals.values():
            own = outcome if journal is self._unlabelled else None
            self._time_ns += 1
            unknown = Outcome(state=UNKNOWN, exit=journal.state.worst_exit(), ended_ns=self._time_ns)
            journal.finish(own or unknown, self._time_ns)


def _left_out(source: LogInput) -> str:
    unread = source.skipped_bytes - source.searched_bytes
    if not source.searched_bytes:
        what = f"the first {size_text(unread)} of {source.name} were not read"
        return f"{what}: `stepwire logs` without --tail reads all of it"
    what = f"the first {size_text(source.searched_bytes)} of {source.name} were only searched for errors"
    return what + (f", and the next {size_text(unread)} not read: try `logs --errors`" if unread else "")


class _Reader(JournalReader):
    def __init__(
        self, journal: MemoryJournal, key: StepKey, reach: Callable[[MemoryJournal, int], None]
    ) -> None:
        super().__init__(journal, key)
        self._journal = journal
        self._reach = reach

    def read(self, position: int, *, backwards: bool = False) -> Record | Hole | None:
        self._reach(self._journal, position)
        return super().read(position, backwards=backwards)

    def time_at(self, position: int) -> int:
        self._reach(self._journal, position)
        self.segments()
        return super().time_at(position)
