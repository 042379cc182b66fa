"""The files that a job's trainer has written, found from its folder and its command."""

import os
import re
import socket
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

from stepwire.daemons.host.deadline import do_on_thread
from stepwire.daemons.store.catalog import Catalog
from stepwire.daemons.store.runs import read_run_file, run_files
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.jobs import Job
from stepwire.schemas.text import printable
from stepwire.srun.progress.following import Source
from stepwire.srun.progress.ownership import Suspect, bears_id, own_files
from stepwire.srun.progress.result import RunCurves
from stepwire.srun.progress.searching import Candidate, Search, newest_states
from stepwire.srun.progress.series import RunProgress
from stepwire.srun.progress.trainer_files import kind_of, name_by_name, rows_of

_SEARCH_SECONDS = 3.0
_READING_SECONDS = 20.0
_SKEW_SECONDS = 2.0
_SUSPECTS = 32
_NAMED_FOLDERS = 8
_NEIGHBOURS = 64
_KEPT_CURVES = 64
_EVENTS = re.compile(r"events\.out\.tfevents\.(\d{1,12})\.([^.]+)")
_VERSION = re.compile(r"/version_(\d+)/[^/]*$")
_WORD = re.compile(r"[\w@%+./~-]+")


def _named_folders(catalog: Catalog, job: Job) -> list[str]:
    """Words of its commands that may be folders for output."""
    found = []
    with suppress(StepwireError, OSError):
        for path in run_files(catalog.files, job.id, job.attempt)[:_NAMED_FOLDERS]:
            for step in read_run_file(catalog.files, path):
                folder = step.folder or os.fsdecode(job.work_dir)
                words = [each for each in _WORD.findall(step.command)[1:] if not each.startswith("-")]
                found += [os.path.normpath(os.path.join(folder, each)) for each in words]
    own = os.fsdecode(job.work_dir) + "/"
    return [*dict.fromkeys(each for each in found if not own.startswith(each.rstrip("/") + "/"))]


def _is_below(path: str, folders: list[str]) -> bool:
    return path.startswith(tuple(each + "/" for each in folders))


class Finder:
    """One for all jobs of a sweep, which share its search. A file server that hangs costs one wait."""

    def __init__(self) -> None:
        self._search = Search()
        self._curves: dict[str, RunCurves] = {}
        self._hangs = False

    def find(self, source: Source, printed: dict[int, RunCurves]) -> tuple[list[Suspect], list[str]]:
        """The job's own files, and what the user should know."""
        job = source.job
        if not job or not job.work_dir or not job.started_ns and not job.attempt:
            return [], []
        look = _Look(source, job, [*printed])
        suspects: list[Suspect] = []
        if not self._within(_SEARCH_SECONDS, lambda: self._search.look(look.roots(), look.since_seconds)):
            return [], ["trainers' files were not looked for, since the job's folder does not answer"]
        if not self._within(_READING_SECONDS, lambda: suspects.extend(self._suspects(look))):
            return [], ["trainers' files took too long to read: name the one that you want"]
        own = own_files(suspects, printed)
        others = [
            each for each in suspects if each not in own and each.attempt not in {e.attempt for e in own}
        ]
        if not others or (
            not own and any(run.loss and run.series[run.loss].is_curve for run in printed.values())
        ):
            return own, []
        names = ", ".join(look.shown(each.path) for each in others[:3]) + ", ..." * (len(others) > 3)
        return own, [f"{names} changed while the job ran, but may be another's: name a file to see it"]

    def _within(self, seconds: float, work: Callable[[], None]) -> bool:
        done = []

        def run() -> None:
            work()
            done.append(True)

        if not self._hangs:
            do_on_thread(run, seconds)
        self._hangs = not done
        return not self._hangs

    def _suspects(self, look: "_Look") -> Iterator[Suspect]:
        paths = [*self._search.found]
        timely = newest_states(
            each for each in self._search.found.values() if look.attempt_of(each) is not None
        )
        chosen = [
            (each.path, look.attempt_of(each) or 0, bears_id(look.relative(each.path), look.ids, paths))
            for each in timely
        ]
        chosen.sort(key=lambda each: (not each[2], not _is_below(each[0], look.named)))
        for path, attempt, has_id in chosen[:_SUSPECTS]:
            has_version = look.bears_version(path, attempt)
            if not has_id and (has_version is False or (not has_version and look.is_a_rivals(path, paths))):
                continue
            if (curves := self._read(path)).series:
                yield Suspect(
                    path, attempt, curves, has_id, bool(has_version), look.is_named(path), look.is_alone(path)
                )

    def _read(self, path: str) -> RunCurves:
        if path not in self._curves:
            if len(self._curves) >= _KEPT_CURVES:
                self._curves.popitem()
            rows = rows_of(path, kind, 0, "?", lambda text: None) if (kind := kind_of(path)) else ()
            self._curves[path] = RunProgress(name_by_name(rows)).curves()
        return self._curves[path]


def shown_path(path: str, job: Job) -> str:
    """Without the folders above the job's."""
    folder = os.fsdecode(job.work_dir).rstrip("/") + "/"
    return printable(
        path.removeprefix(folder) if path.startswith(folder) else ".../" + "/".join(path.split("/")[-2:])
    )


class _Look:
    """What is known of one job."""

    def __init__(self, source: Source, job: Job, attempts: list[int]) -> None:
        self._source, self._catalog, self._job = source, source.target.catalog, job
        self._folder = os.fsdecode(job.work_dir)
        self.ids = {str(job.id), job.display_id}
        self.named = [] if source.logs else _named_folders(self._catalog, job)
        self._nodes = {*job.nodes}
        self._spans: dict[int, tuple[float, float]] = {}
        keys = [] if source.logs else self._catalog.steps(job.id)
        for attempt in attempts:
            own = [key for key in keys if key.attempt == attempt and source.target.step in (None, key.step)]
            times = [job.started_ns, job.ended_ns or time.time_ns()] * (source.target.step is None)
            times *= attempt == job.attempt and bool(job.started_ns)
            for key in dict.fromkeys(own[:1] + own[-2:]):
                with suppress(StepwireError):
                    state = self._catalog.state(key)
                    is_running = job.active and attempt == job.attempt
                    heard = (
                        [time.time_ns()] if is_running else [s.last_output_ns for s in state.streams.values()]
                    )
                    times += [state.info.started_ns, *([state.outcome.ended_ns] if state.outcome else heard)]
                    self._nodes |= {each.node for each in state.sources}
            if seconds := [each / 1e9 for each in times if each]:
                self._spans[attempt] = min(seconds), max(seconds)
        self.since_seconds = min((start for start, _ in self._spans.values()), default=0)

    def roots(self) -> list[str]:
        own = f"{self._folder}/lightning_logs/version_{self._job.id}"
        return [
            own,
            *sorted(self.named, key=lambda each: each.endswith(".py"))[:_NAMED_FOLDERS],
            self._folder,
        ]

    def relative(self, path: str) -> str:
        return path.removeprefix(self._folder)

    def shown(self, path: str) -> str:
        return shown_path(path, self._job)

    def attempt_of(self, file: Candidate) -> int | None:
        """That during which it was last changed, and begun."""
        name = _EVENTS.match(os.path.basename(file.path))
        begun = int(name[1]) + 1 if name else file.changed_seconds
        for skew in (0, _SKEW_SECONDS):
            for attempt, (start, end) in self._spans.items():
                if start - skew <= min(begun, file.changed_seconds) and file.changed_seconds <= end + skew:
                    return attempt
        return None

    @cached_property
    def _rivals(self) -> list[Job]:
        """The jobs that ran at the same time."""
        ids, found = self._catalog.job_ids(), []
        at = bisect_left(ids, self._job.id)
        last = max((end for _, end in self._spans.values()), default=0) + _SKEW_SECONDS
        for number in ids[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]:
            with suppress(StepwireError):
                other = self._catalog.stored_job(number).job
                has_ended = other.ended_ns and other.ended_ns / 1e9 < self.since_seconds - _SKEW_SECONDS
                has_begun = other.attempt or 0 < other.started_ns / 1e9 <= last
                found += [other] * bool(number != self._job.id and has_begun and not has_ended)
        return found

    @cached_property
    def _named_by_rivals(self) -> list[str]:
        return [folder for other in self._rivals for folder in _named_folders(self._catalog, other)]

    def is_a_rivals(self, path: str, paths: list[str]) -> bool:
        return bears_id(self.relative(path), {str(each.id) for each in self._rivals}, paths)

    def bears_version(self, path: str, attempt: int) -> bool | None:
        """None if the path or the output has no version."""
        said, own = self._source.versions.get(attempt), _VERSION.search(path)
        if not (said and own):
            return None
        # A bar has room for the last four characters of a name.
        return any(own[1] == each or (len(each) == 4 and own[1].endswith(each)) for each in said)

    def is_named(self, path: str) -> bool:
        return _is_below(path, self.named) and not _is_below(path, self._named_by_rivals)

    def is_alone(self, path: str) -> bool:
        name = _EVENTS.match(os.path.basename(path))
        # On this host the user may have started a trainer by hand.
        is_ours = bool(name and name[2] in self._nodes - {socket.gethostname().partition(".")[0]})
        is_ours |= "/version_" in path and self._source.lightning_starts > 0
        return is_ours and not any(each.work_dir == self._job.work_dir for each in self._rivals)
