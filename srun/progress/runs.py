"""From targets to the curves of their runs, and to all their samples."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from stepwire.srun.progress.finding import Finder, shown_path
from stepwire.srun.progress.following import Reading, Source, printed_samples, sources_of
from stepwire.srun.progress.result import RunCurves, Series
from stepwire.srun.progress.samples import Sample
from stepwire.srun.progress.series import RunProgress, with_series
from stepwire.srun.progress.trainer_files import NO_VALUES, kind_of, name_by_name, rows_of
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.targets import Target

_LIGHTNING_HINT = (
    "Lightning's bar prints only its last state to a file: name the metrics.csv or the events in "
    "lightning_logs/, or use its TQDMProgressBar"
)


def read_runs(
    target: Target,
    selection: Selection | None = None,
    *,
    mask: Callable[[bytes], bytes] | None = None,
    on_note: Callable[[str], None] = lambda text: None,
    on_read: Callable[[int], None] = lambda size_bytes: None,
) -> list[RunCurves]:
    """One for each member of an array and each file, in a pass of its own. It reads all attempts.

    `on_note` is told what is missing from the output, and `on_read` the size of each piece that is read.
    """
    reading = Reading(selection=selection or Selection(), mask=mask, on_note=on_note, on_read=on_read)
    return curves_of(sources_of([target]), reading)


def curves_of(sources: Sequence[Source], reading: Reading) -> list[RunCurves]:
    finder = Finder()
    return [_Run(source, reading, finder).curves() for source in sources]


def samples_of(sources: Sequence[Source], reading: Reading) -> Iterator[tuple[str, Sample]]:
    """Each with its run's name."""
    finder = Finder()
    for source in sources:
        for samples in _Run(source, reading, finder).samples():
            yield from ((source.name, each) for each in samples)


class _Run:
    def __init__(self, source: Source, reading: Reading, finder: Finder) -> None:
        self._source, self._reading, self._finder = source, reading, finder
        self._printed = RunProgress()
        self._attempts: dict[int, RunProgress] = {}
        """Each by itself, of a job that has several."""
        self._warnings: list[str] = []

    def _read(self) -> Iterator[list[Sample]]:
        job = self._source.job
        for samples in printed_samples(self._source, self._reading):
            self._printed.add(samples)
            if samples and job and job.attempt and not self._source.logs:
                self._attempts.setdefault(samples[0].loop.attempt, RunProgress()).add(samples)
            yield samples

    def _named_rows(self) -> Iterator[list[Sample]]:
        for attempt, (path, kind) in enumerate(self._source.files):
            yield from rows_of(path, kind, attempt, self._source.name, self._warnings.append)

    def _found(self, printed: RunCurves) -> list[Callable[[], Iterator[list[Sample]]]]:
        """For each trainer's logger, a way to read its files."""
        job, target = self._source.job, self._source.target
        if not job or self._reading.selection.tasks is not None:
            return []
        attempts = [target.attempt] if target.one_attempt else range(job.attempt + 1)
        by_attempt = {
            n: self._attempts.get(n, RunProgress()).curves() if self._attempts else printed for n in attempts
        }
        own, doubts = self._finder.find(self._source, by_attempt)
        self._warnings += doubts
        loggers: dict[object, list[tuple[str, int]]] = {}
        for each in own:
            # Folders of one attempt are runs of their own, such as Keras' train and validation.
            folders = [
                *dict.fromkeys(e.folder for e in own if (e.attempt, e.kind) == (each.attempt, each.kind))
            ]
            loggers.setdefault((each.kind, folders.index(each.folder)), []).append((each.path, each.attempt))

        def reader(files: list[tuple[str, int]]) -> Callable[[], Iterator[list[Sample]]]:
            def read() -> Iterator[list[Sample]]:
                for path, attempt in files:
                    if kind := kind_of(path):
                        shown = shown_path(os.path.dirname(path) if kind == "events" else path, job)
                        yield from rows_of(path, kind, attempt, shown, self._warnings.append)

            return read

        return [*map(reader, loggers.values())]

    def curves(self) -> RunCurves:
        source = self._source
        if source.files:
            run = self._masked(RunProgress(name_by_name(self._named_rows())).curves(source.name))
            # A folder of events has files without scalars too.
            return replace(
                run, warnings=[e for e in self._warnings if not (run.series and e.endswith(NO_VALUES))]
            )
        for _ in self._read():
            pass
        run = self._printed.curves(source.name)
        for read in self._found(run):
            run = _merged(run, self._masked(RunProgress(name_by_name(read())).curves()))
        loss = run.series.get(run.loss or "")
        if source.lightning_starts and not (loss and (loss.source or loss.count > source.lightning_starts)):
            self._warnings.append(_LIGHTNING_HINT)
        job = source.job
        return replace(run, job=job and job.id, is_running=bool(job and job.active), warnings=self._warnings)

    def samples(self) -> Iterator[list[Sample]]:
        """Found files add the names of which they have more than the output."""
        yield from self._named_rows()
        yield from self._read()
        run = self._printed.curves()
        for read in self._found(run):
            filed = RunProgress(name_by_name(read())).curves()
            new = {name for name, each in filed.series.items() if each.count > _count(run, name)}
            run = _merged(run, filed)
            yield from ([*_with_names(rows, new)] for rows in read())
        for text in dict.fromkeys(self._warnings):
            self._reading.on_note(text)

    def _masked(self, run: RunCurves) -> RunCurves:
        if not (mask := self._reading.mask):
            return run

        def masked(text: str) -> str:
            return mask(text.encode()).decode(errors="replace")

        series = [
            replace(each, source=masked(each.source))
            for each in run.series.values()
            if masked(each.name) == each.name
        ]
        return with_series(run, series)


def _count(run: RunCurves, name: str) -> int:
    return run.series[name].count if name in run.series else 0


def _with_names(rows: Iterable[Sample], names: set[str]) -> Iterator[Sample]:
    for row in rows:
        if names.intersection(row.names):
            values = {name: value for name, value in row.named().items() if name in names or name == "epoch"}
            yield replace(row, names=(*values,), values=(*values.values(),))


def _merged(run: RunCurves, filed: RunCurves) -> RunCurves:
    """A file has exact steps and all digits, but may lag behind the output or keep less."""

    def is_better(each: Series) -> bool:
        if not (known := run.series.get(each.name)):
            return True
        if each.name == "rate" or each.count < known.count:
            return False
        return each.count > known.count or not known.source and len(each.borders) >= len(known.borders)

    series = run.series | {name: each for name, each in filed.series.items() if is_better(each)}
    lacks_steps = run.position.step is None or filed.loss and not (run.loss and run.series[run.loss].is_curve)
    position = filed.position if lacks_steps and filed.position.step is not None else run.position
    diverged = [
        each for each in filed.remarks if " became " in each and not any(" became " in e for e in run.remarks)
    ]
    return with_series(replace(run, position=position, remarks=diverged + run.remarks), [*series.values()])
