"""Log files as the logs of a page. They have no times, so the timeline's slots are places in the file."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from stepwire.schemas import limits
from stepwire.schemas.ids import BATCH, StepKey, task_stream
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.srun.logfiles.catalog import log_name
from stepwire.srun.logfiles.inputs import LogInput
from stepwire.srun.logfiles.journals import FileJournals
from stepwire.srun.logfiles.labels import Author, LabelReader, by_worker
from stepwire.srun.report.logs import SLOTS, Log, Logs, runs_in, span_of

_WIDEST_SLOTS = 8
_WRITERS_PER_SLOT = 32


def _size_of(file: LogInput) -> int:
    with suppress(OSError):
        return os.stat(file.path).st_size
    return 0


def _rescaled(slots: int, old: int) -> int:
    result = 0
    for first, stop in runs_in(slots):
        result |= span_of(first * SLOTS // old, min(SLOTS, -(-stop * SLOTS // old)))
    return result


def _stretches(file: LogInput, size: Callable[[], int]) -> Iterator[tuple[bytes, bytes]]:
    """Lines of about this size together, each with the piece that they begin, or else nothing."""
    while piece := file.take(wait=True):
        first = 0
        while first < len(piece):
            stop = piece.find(b"\n", first + size() - 1) + 1 or len(piece)
            yield piece[first:stop], b"" if first else piece
            first = stop


class LogFiles:
    """Its steps and tasks have the numbers that they have in `FileJournals`, and so in a verdict."""

    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self.sizes: dict[LogInput, int] = {}
        self.are_several = False
        """Of different runs or writers, and not only stdout and stderr."""
        self._slot_bytes = 1
        self._reaches: dict[Log, int] = {}
        self._workers: dict[tuple[StepKey, int], set[int | None]] = defaultdict(set)
        """For each task, the ranks in it that do not have its number."""

    def read(self, jobs: Sequence[tuple[Job, FileJournals]]) -> list[str]:
        """Returns what was amiss."""
        longest = max((_size_of(each) for _, own in jobs for each in own.inputs), default=0)
        self._slot_bytes = min(limits.MIB, longest // (2 * SLOTS) + 1)
        for job, journals in jobs:
            self.are_several |= (several := journals.several)
            runs: dict[bytes, list[LogInput]] = defaultdict(list)
            for each in journals.inputs:
                runs[log_name(each.path) if several else b""].append(each.anew())
            for index, files in enumerate(runs.values()):
                labelled = StepKey(job.id, index + several, job.attempt)
                self._read_run(files, labelled, StepKey(job.id, 0 if several else BATCH, job.attempt), index)
            if script := self._logs.by_owner.get((StepKey(job.id, BATCH, job.attempt), 0, None)):
                has_ended = job.kind != "file" and not job.active and job.state != UNKNOWN
                script.exit = (
                    job.exit if has_ended and (job.exit.failed or job.state == "COMPLETED") else None
                )
        return [trouble for each in self.sizes for trouble in each.troubles]

    def scale(self) -> None:
        """All files start at the left and have one scale, so one that stopped early is shorter."""
        longest = max(self.sizes.values(), default=0)
        slots = -(-longest // self._slot_bytes)
        for log, reach in self._reaches.items() if longest else ():
            log.slots, log.text.error_slots = (
                _rescaled(log.slots, slots),
                _rescaled(log.text.error_slots, slots),
            )
            log.span = 0, -(-reach * SLOTS // longest)

    def _read_run(self, files: list[LogInput], labelled: StepKey, unlabelled: StepKey, index: int) -> None:
        labels, own = LabelReader(), set[Log]()

        def log_of(author: Author | None, worker: int | None = None) -> Log:
            key, task = (labelled, author.task) if author else (unlabelled, index)
            log = self._logs.of(key, task_stream(task, 0), task, worker)
            if log not in own:
                log.role = "unlabelled" if not author else "task" if worker is None else "worker"
                log.file = files[0].name
                own.add(log)
            log.node = author.node if author and author.node else log.node
            return log

        for file in files:
            self.sizes[file] = 0
            for slot, slots, author, data in self._parts(file, labels, labelled):
                if not author and labels.are_known and data.isspace():
                    continue  # or an editor's last blank line would count as one more writer
                channel = file.channel if not author or author.channel is None else author.channel
                for worker, lines in self._by_worker(labelled, author, data):
                    log = log_of(author, worker)
                    log.slots |= slots
                    log.exit = None if len(files) == 1 else log.exit  # that was in an earlier step
                    self._logs.add(log, channel, lines, slot)
                for ended, exit in () if author else labels.exits(data):
                    log_of(ended).exit = exit
            file.finish()
        for log in own:
            self._reaches[log] = max(self.sizes[each] for each in files)
            if log.role == "task" and self._workers.get((log.key, log.task or 0)):
                log.role = "rest"

    def _stretch_bytes(self) -> int:
        """Many writers share rows of the timeline, and a few lines of each would cost too much."""
        return self._slot_bytes * min(_WIDEST_SLOTS, 1 + len(self._logs.by_owner) // _WRITERS_PER_SLOT)

    def _parts(
        self, file: LogInput, labels: LabelReader, key: StepKey
    ) -> Iterator[tuple[int, int, Author | None, bytes]]:
        """Lines of one author, after their first slot and all their slots."""
        unfinished: list[Author | None] = []
        for text, piece in _stretches(file, self._stretch_bytes):
            if piece:
                labels.learn(piece)
            if not self.sizes[file] and b"[rank" in piece:  # to know from the start which tasks hold several
                for author, data in labels.gather(piece):
                    self._by_worker(key, author, data)
            first = self.sizes[file] // self._slot_bytes
            self.sizes[file] += len(text)
            slots = span_of(first, -(-self.sizes[file] // self._slot_bytes))
            cut = (text.find(b"\n") + 1 or len(text)) if unfinished else 0
            parts = [(author, text[:cut]) for author in unfinished]
            is_whole = text.endswith(b"\n")
            split = labels.gather if is_whole and b"srun:" not in text else labels.split
            parts += split(text[cut:]) if cut < len(text) else ()
            unfinished = [] if is_whole else [parts[-1][0]]
            yield from ((first, slots, author, data) for author, data in parts)

    def _by_worker(self, key: StepKey, author: Author | None, data: bytes) -> list[tuple[int | None, bytes]]:
        """PyTorch puts [rank3]: before some lines. Where that is the task's own number, it has one log."""
        if not author or b"[rank" not in data:
            return [(None, data)]
        known = self._workers[key, author.task]
        if not known and data.count(b"[rank") == data.count(b"[rank%d]" % author.task):
            return [(None, data)]
        parts = [*by_worker(data)]
        known.update(worker for worker, _ in parts if worker not in (None, author.task))
        return parts if known else [(None, data)]
