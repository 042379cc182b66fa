"""The runs that targets name, and the samples in their output."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from stepwire.fabric.render.remarks import gap_text
from stepwire.fabric.subscriber import Delivery, Gap
from stepwire.schemas.errors import NotFound
from stepwire.schemas.frames import Output
from stepwire.schemas.ids import BATCH, StepKey, task_stream
from stepwire.schemas.jobs import Job
from stepwire.schemas.ranks import format_ranks
from stepwire.srun.logfiles.catalog import files_of, log_name
from stepwire.srun.logfiles.inputs import LogInput
from stepwire.srun.logfiles.labels import LabelReader, by_worker
from stepwire.srun.progress.samples import Sample
from stepwire.srun.progress.scanning import SampleScanner
from stepwire.srun.progress.searching import trainers_files_in
from stepwire.srun.progress.trainer_files import Kind, kind_of
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.missing import missing_notes
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.targets import Target, resolve

_LIGHTNING = b"TPU available: "
_VERSION = re.compile(rb"v_num[=:]\s*(\d{1,12})(?:\.0+)?[\s,\]]")
_VERSIONS = 64


class Reading(Struct, frozen=True, kw_only=True):
    selection: Selection = Selection()
    mask: Callable[[bytes], bytes] | None = None
    """For what is sent on. Then output that the user kept out of the job's log is left out too."""
    on_note: Callable[[str], None] = lambda text: None
    on_read: Callable[[int], None] = lambda size_bytes: None
    keeps_order: bool = False
    """Among the writers of a log file, which is slower."""


class Source(Struct, kw_only=True):
    """Of one run."""

    name: str
    target: Target
    job: Job | None = None
    logs: list[LogInput] = []
    files: list[tuple[str, Kind]] = []
    """A trainer's, which were named."""
    lightning_starts: int = 0
    versions: dict[int, set[str]] = {}
    """Those that Lightning has shown in each attempt. Both as far as the output has been read."""

    def notice(self, text: bytes, attempt: int) -> None:
        self.lightning_starts += text.count(_LIGHTNING)
        if (at := text.rfind(b"v_num")) >= 0 and (version := _VERSION.match(text, at)):
            if len(known := self.versions.setdefault(attempt, set())) < _VERSIONS:
                known.add(version[1].decode())


def resolve_runs(names: Sequence[str], backend: str | None, attempt: int | None) -> Target:
    """Also a folder, which stands for the trainers' files in it."""
    try:
        return resolve(names, backend, attempt=attempt)
    except NotFound:
        files = [trainers_files_in(name) if os.path.isdir(name) else [name] for name in names]
        if not all(files) or not any(map(os.path.isdir, names)):
            raise
        return resolve([*chain(*files)], backend, attempt=attempt)


def sources_of(targets: Sequence[Target]) -> list[Source]:
    """A job's .out and .err are one run, and so are the event files of one folder."""
    sources: dict[object, Source] = {}
    for target in targets:
        for job in target.jobs():
            files = files_of(target.catalog, job.id)
            if job.kind != "file":
                name = job.display_id + (
                    "" if target.step is None else f".{StepKey(0, target.step).step_name}"
                )
                logs = [each.anew() for each in files.inputs] if files else []
                sources[target.backend.name, name] = Source(name=name, target=target, job=job, logs=logs)
                continue
            for each in files.inputs if files else ():
                kind = kind_of(path := os.fsdecode(each.path))
                group = os.path.dirname(path) if kind == "events" else log_name(each.path)
                source = sources.setdefault(group, Source(name=each.name, target=target))
                if kind:
                    source.files = sorted([*source.files, (path, kind)])
                    source.name = (os.path.dirname(each.name) or ".") if source.files[1:] else each.name
                else:
                    source.logs.append(each.anew())
    return [*sources.values()]


def printed_samples(source: Source, reading: Reading) -> Iterator[list[Sample]]:
    if source.logs:
        yield from _of_logs(source, reading)
    elif job := source.job:
        target = source.target
        attempts = {key.attempt for key in target.catalog.steps(job.id) if target.step in (None, key.step)}
        for attempt in [target.attempt] if target.one_attempt else sorted({*attempts, job.attempt}):
            own = replace(
                target, job=job, attempt=attempt, one_attempt=True, whole_array=False, all_attempts=False
            )
            yield from _of_journals(source, own, reading)


def _of_journals(source: Source, target: Target, reading: Reading) -> Iterator[list[Sample]]:
    scanner = SampleScanner(reading.mask or bytes)
    with closing(Following(target, reading.selection, follow=False)) as following:
        for note in missing_notes(target):
            reading.on_note(note)
        for news in following:
            if not isinstance(news, Delivery):
                continue
            state, samples, size = news.state, [], 0
            for item in news.items:
                if not isinstance(item, Output | Gap) or not reading.selection.covers(state, item.stream):
                    continue
                if isinstance(item, Gap):
                    reading.on_note(gap_text(state, item))
                elif not (reading.mask and state.info.privacy.withholds(item.stream)):
                    samples += scanner.feed(state.info.key, item)
                    size += len(item.data)
                    source.notice(bytes(item.data), target.attempt)
            reading.on_read(size)
            yield samples
    yield scanner.finish()


def _of_logs(source: Source, reading: Reading) -> Iterator[list[Sample]]:
    """Straight from the files: as a journal, each line of a labelled log would be a frame."""
    scanner, labels, tasks = SampleScanner(reading.mask or bytes), LabelReader(), reading.selection.tasks
    job, offsets, seen = source.job.id if source.job else 0, dict[tuple[int, int], int](), set[int]()
    # Bars first: of a Trainer, far more of their steps than of its lines can wait for the other.
    for log in sorted(source.logs, key=lambda each: -each.channel):
        while text := log.take(wait=source.job is None):
            labels.learn(text)
            source.notice(text, source.job.attempt if source.job else 0)
            samples = []
            for author, part in labels.split(text) if reading.keeps_order else labels.gather(text):
                task, key = (author.task, StepKey(job, 0)) if author else (0, StepKey(job, BATCH))
                seen.update([task] if author or not labels.are_known else [])
                if tasks is not None and (task not in tasks or labels.are_known and not author):
                    continue
                stream = task_stream(
                    task, author.channel if author and author.channel is not None else log.channel
                )
                for rank, data in by_worker(part) if author else [(None, part)]:
                    offset = offsets.get((key.step, stream), 0)
                    offsets[key.step, stream] = offset + len(data)
                    samples += scanner.feed(key, Output(stream, offset, 0, memoryview(data), rank))
            reading.on_read(len(text))
            yield samples
        log.finish()
        for trouble in log.troubles:
            reading.on_note(trouble)
    if tasks and (missing := tasks - seen):
        raise NotFound(
            f"{source.name} has no task {format_ranks(missing)}: choose among {format_ranks(seen)}"
        )
    yield scanner.finish()
