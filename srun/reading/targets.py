"""Naming what to read: 12, 12.0, 12.batch, 7_3, a job's name, log files, or nothing for the latest job."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.store.catalog import Catalog
from stepwire.daemons.store.retention import REMOVAL_MARK
from stepwire.schemas.errors import Malformed, NotFound, UsageError
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.text import printable
from stepwire.srun.backend_table import BACKENDS
from stepwire.srun.backends.base import Backend
from stepwire.srun.backends.choice import backend_called, choose_backend
from stepwire.srun.backends.files import FileBackend
from stepwire.srun.logfiles.catalog import FILES_JOB, files_of
from stepwire.srun.site import in_real_job

_BY_ID = re.compile(r"([0-9]{1,18})(?:_([0-9]{1,9}))?(?:\.([0-9]{1,9}|batch))?")
_WITH_STEP = re.compile(r"(.+)\.([0-9]{1,9}|batch)", re.DOTALL)

Name = str | int | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
Attempt = int | Literal["all"] | None


@runtime_checkable
class NumbersAtStart(Protocol):
    """The catalog of a scheduler that gives the members of an array their ids only as they start."""

    def known_ids(self, ended: bool = False) -> list[int]: ...

    def array_jobs(self, array: int, known: Collection[int] = ()) -> list[Job]: ...

    def array_members(self, array: int) -> list[Job]: ...


@runtime_checkable
class ListsJobs(Protocol):
    """The catalog of a scheduler that knows of jobs and steps without their records."""

    def listed_activity(self) -> dict[int, bool]: ...

    def listed_steps(self, job: int) -> list[tuple[int, int, int]]: ...


def known_ids(catalog: Catalog, ended: bool = False) -> list[int]:
    """Of all jobs that can be read, with or without a journal."""
    return catalog.known_ids(ended) if isinstance(catalog, NumbersAtStart) else catalog.job_ids()


def members_sharing_id(catalog: Catalog, job: Job) -> list[Job]:
    """The members of an array that go by this job's id, if that is the array's."""
    if not (job.array and job.array.job == job.id and isinstance(catalog, NumbersAtStart)):
        return []
    return [member for member in catalog.array_members(job.id) if member.id == job.id]


class Target(Struct, frozen=True):
    backend: Backend
    catalog: Catalog
    job: Job
    step: int | None
    """None stands for all steps of the job."""
    attempt: int
    one_attempt: bool = False
    """The attempt was asked for, so later ones are not meant."""
    whole_array: bool = False
    """An array was named, not one of its tasks. Viewers of a single job take `job`."""
    all_attempts: bool = False

    def __str__(self) -> str:
        if self.job.kind == "file":
            return self.job.name
        return str(self.job.id if self.step is None else StepKey(self.job.id, self.step))

    def members(self) -> list[Job]:
        """The job, or all of the whole array by index, with the members that have not started."""
        array = self.job.array
        if self.whole_array and array and isinstance(self.catalog, NumbersAtStart):
            return self.catalog.array_members(array.job)
        return self.jobs() or [self.job]

    def of_member(self, job: Job) -> "Target":
        """One of its jobs alone, in the attempt that was asked for or else in that job's latest."""
        attempt = self.attempt if self.one_attempt else job.attempt
        return replace(self, job=job, attempt=attempt, whole_array=False)

    def lacks_id(self, job: Job) -> bool:
        """On Slurm, the members of an array go by its id until they start."""
        shares_id = job.array is not None and job.array.job == job.id and not job.started_ns
        return shares_id and isinstance(self.catalog, NumbersAtStart)

    def current(self) -> Job:
        """The job as it is now."""
        if self.job.array and not self.whole_array and self.lacks_id(self.job):
            return self.catalog.array_task(self.job.array.job, self.job.array.index)
        return self.backend.job(self.job.id)

    def jobs(self, known: Collection[int] = ()) -> list[Job]:
        """The job, or the tasks of the whole array that have an id now, without those already `known`."""
        array = self.job.array
        if not (self.whole_array and array):
            return [] if self.job.id in known or self.lacks_id(self.job) else [self.job]
        if isinstance(self.catalog, NumbersAtStart):
            return self.catalog.array_jobs(array.job, known) if len(known) < array.count else []
        found: list[Job] = []
        for number in self.catalog.job_ids() if len(known) < array.count else ():
            if number >= array.job and number not in known and len(found) + len(known) < array.count:
                with suppress(NotFound, Malformed):
                    job = self.catalog.job(number)
                    if job.array and job.array.job == array.job:
                        found.append(job)
        return found

    def require_one_job(self) -> None:
        if self.whole_array and (array := self.job.array) and array.count > 1:
            raise UsageError(
                f"job {array.job} is an array: name one of its tasks, as in {array.job}_{array.lowest}"
            )

    def steps(self) -> list[StepKey]:
        """The steps that exist now."""
        keys = [] if self.lacks_id(self.job) else self.catalog.steps(self.job.id)
        keys = [key for key in keys if self.all_attempts or key.attempt == self.attempt]
        return [key for key in keys if self.step in (None, key.step)]

    def single_step(self) -> StepKey:
        """The step named, or else the job's newest."""
        if keys := self.steps():
            return keys[-1]
        raise NotFound(f"job {self.job.id} has no steps" + (" yet" if self.job.active else ""))


def has_removed_steps(catalog: Catalog, job: int, attempt: int) -> bool:
    return not files_of(catalog, job) and f"{REMOVAL_MARK}{attempt}" in catalog.files.names(str(job))


def parse_step(step: int | str) -> int:
    if step == "batch":
        return BATCH
    if isinstance(step, bool) or not re.fullmatch(r"[0-9]{1,9}", str(step)):
        raise UsageError(f"{step!r} is not a step: give its number, or batch")
    return int(step)


def resolve(
    target: Name,
    backend: str | None = None,
    *,
    step: int | str | None = None,
    attempt: Attempt = None,
    to_come: bool = False,
) -> Target:
    """Raises NotFound for a job, step or attempt that is not there. The default attempt is the latest.

    With `to_come`, a job that has not ended need not have the step yet. A job's name wins over a file's,
    because jobs are named after their scripts.
    """
    if attempt not in (None, "all") and type(attempt) is not int:
        raise UsageError(f"{attempt!r} is not an attempt: give its number, counting from 0, or all")
    if isinstance(target, Sequence) and not isinstance(target, str) and len(target) < 2:
        target = target[0] if target else None
    if not isinstance(target, str | int | None):
        return _files(list(target) if isinstance(target, Sequence) else [target], step, attempt)
    return _job_or_file("" if target is None else str(target), backend, step, attempt, to_come)


def _job_or_file(
    target: str, backend: str | None, step: int | str | None, attempt: Attempt, to_come: bool
) -> Target:
    is_file = not _BY_ID.fullmatch(target) and _is_log(target)
    if target == "-" or (is_file and "/" in target):
        return _files([target], step, attempt)
    try:
        if is_file and not any(_is_name(each, target) for each in BACKENDS):
            return _files([target], step, attempt)  # without a call to Slurm
        found = _job(target, backend, step, None if attempt == "all" else attempt, to_come)
    except NotFound:
        # All that may be left of a job that Slurm has forgotten is its file, under the default name.
        if _BY_ID.fullmatch(target) and step is None and _is_log(default := f"slurm-{target}.out"):
            return _files([default], step, attempt)
        if os.path.isdir(target) and not _BY_ID.fullmatch(target):
            folder = printable(target.rstrip("/"))
            raise NotFound(f"{folder} is a folder and no job: name its files, as in {folder}/*") from None
        if not is_file:
            raise
        return _files([target], step, attempt)
    return replace(found, all_attempts=attempt == "all")


def _is_name(backend: str, name: str) -> bool:
    catalog = backend_called(backend).catalog()
    for job in reversed(catalog.job_ids()):
        with suppress(NotFound, Malformed):
            if catalog.stored_job(job).job.name == name:
                return True
    return False


def _is_log(path: str) -> bool:
    return os.path.exists(path) and not os.path.isdir(path)


def _files(paths: Sequence[str | os.PathLike[str]], step: int | str | None, attempt: Attempt) -> Target:
    if step is not None or attempt not in (None, 0, "all"):
        raise UsageError("a log file does not tell steps or attempts apart: leave that option out")
    for path in [os.fspath(each) for each in paths if len(paths) > 1]:
        if _BY_ID.fullmatch(path) and not os.path.exists(path):
            raise UsageError(f"there is no file {path}, and only files can be named together: name one job")
    backend = FileBackend([os.fsencode(path) for path in paths])
    return Target(backend, backend.catalog(), backend.job(FILES_JOB), None, 0)


def _job(
    target: str, backend: str | None, step: int | str | None, attempt: int | None, to_come: bool
) -> Target:
    chosen = choose_backend(backend)
    if backend is None and chosen.name == "slurm" and not _BY_ID.fullmatch(target) and not in_real_job():
        # What `tap` publishes outside a job is on the local fabric, and may be the latest.
        chosen = max(chosen, backend_called("local"), key=lambda each: _submitted_ns(each, target))
    try:
        return _resolve(chosen, target, step, attempt, to_come)
    except NotFound:
        if backend is None:
            # After `stepwire down`, or when Slurm does not answer, the journals are still there.
            other = backend_called("slurm" if chosen.name == "local" else "local")
            if other.catalog().job_ids() and _submitted_ns(chosen, target) < 0:
                with suppress(NotFound):
                    return _resolve(other, target, step, attempt, to_come)
        raise


def _submitted_ns(backend: Backend, target: str) -> int:
    """-1 if this back end has no such job."""
    try:
        return _find(backend.catalog(), target)[0].submitted_ns
    except NotFound:
        return -1


def _resolve(
    backend: Backend, target: str, step: int | str | None, attempt: int | None, to_come: bool
) -> Target:
    catalog = backend.catalog()
    job, named_step = _find(catalog, target)
    step = named_step if step is None else step
    number = None if step is None else parse_step(step)
    if number is not None and job.active:
        catalog.await_step(job.id, number)
    # Files are not read before the reader has said how much of them it wants.
    keys = [] if files_of(catalog, job.id) else catalog.steps(job.id)
    latest = max([job.attempt, *(key.attempt for key in keys)])
    if attempt is not None and not 0 <= attempt <= latest:
        raise NotFound(f"job {job.id} has no attempt {attempt}: its attempts are 0-{latest}")
    one_attempt = attempt is not None
    if attempt is None:
        attempt = max((key.attempt for key in keys if number in (None, key.step)), default=latest)
    by_id = _BY_ID.fullmatch(target)
    one_task = by_id and (by_id[2] or not job.array or job.array.job != job.id)
    whole_array = bool(job.array) and number is None and not one_task
    found = Target(backend, catalog, job, number, attempt, one_attempt, whole_array)
    awaited = to_come and job.active and (job.kind == "sbatch" or (job.kind == "salloc" and number != BATCH))
    if number is not None and not awaited:
        _require_step(found, number, str(step), keys)
    return found


def _require_step(target: Target, number: int, step: str, keys: list[StepKey]) -> None:
    catalog, job, attempt = target.catalog, target.job, target.attempt
    if files_of(catalog, job.id):
        raise NotFound(
            f"job {job.id} ran without Stepwire, and its file does not tell steps apart: name the job"
        )
    if target.steps():
        return
    if has_removed_steps(catalog, job.id, attempt) and 0 <= number < catalog.steps_begun(job.id)[1]:
        raise NotFound(f"step {job.display_id}.{step} has no journal: removed by retention; name the job")
    names = [key.step_name for key in keys if key.attempt == attempt]
    known = f"its steps are {', '.join(names[:3] + names[3:][-2:])}" if names else "it has none that are kept"
    raise NotFound(f"job {job.id} has no step {step}: {known}")


def _newest_first(catalog: Catalog) -> Iterator[int]:
    """Jobs with journals come before those that only Slurm knows."""
    yield from reversed(kept := catalog.job_ids())
    yield from sorted(set(known_ids(catalog, ended=True)).difference(kept), reverse=True)


def _find(catalog: Catalog, text: str) -> tuple[Job, str | None]:
    if match := _BY_ID.fullmatch(text):
        job = int(match[1])
        return catalog.array_task(job, int(match[2])) if match[2] else catalog.job(job), match[3]
    split = _WITH_STEP.fullmatch(text)
    by_prefix = None
    for job in _newest_first(catalog):
        try:
            found = catalog.job(job)
        except (NotFound, Malformed):
            continue
        if not text or found.name == text:
            return found, None
        if split and not by_prefix and found.name == split[1]:
            by_prefix = found
    if split and by_prefix:
        return by_prefix, split[2]
    if not text:
        raise NotFound("there is no job yet: start one with `stepwire srun`, or name a log file")
    raise NotFound(f"there is no job or file called {printable(text[:200])}: `stepwire jobs` lists the jobs")
