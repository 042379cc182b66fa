"""Which two runs are meant."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from stepwire.schemas.errors import Malformed, NotFound, UsageError
from stepwire.schemas.jobs import Job
from stepwire.schemas.text import printable
from stepwire.srun.comparison.run import Run
from stepwire.srun.reading.arrays import overall
from stepwire.srun.reading.targets import Name, Target, known_ids, resolve

_WITH_ATTEMPT = re.compile(r"([0-9_]+(?:\.\w+)?)@([0-9]{1,9})")
_SEARCH_SECONDS = 20.0


def choose_runs(a: Name, b: Name, backend: str | None) -> tuple[Run, Run]:
    """Without `b`, `a` is the second run, and its last good one the first."""
    if b is None:
        second = one_member(_resolve(a, backend))
        return Run(_good_run_before(second)), Run(second)
    first, second = _resolve(a, backend), _resolve(b, backend)
    if first.whole_array and not second.whole_array:
        return Run(one_member(first, second.job)), Run(second)
    second = one_member(second, first.job if not first.whole_array else None)
    return Run(one_member(first, second.job)), Run(second)


def _resolve(name: Name, backend: str | None) -> Target:
    if isinstance(name, str) and (match := _WITH_ATTEMPT.fullmatch(name)) and not os.path.exists(name):
        return resolve(match[1], backend, attempt=int(match[2]))
    return resolve(name, backend)


def _as_target(like: Target, job: Job) -> Target:
    return replace(like, job=job, attempt=job.attempt, one_attempt=False, whole_array=False)


def _index(job: Job | None) -> int | None:
    return job.array.index if job and job.array else None


def one_member(target: Target, like: Job | None = None) -> Target:
    """An array stands for its task of the same index as `like`, or else for the one that ended worst."""
    if not target.whole_array:
        return target
    members = [each for each in target.members() if each.started_ns] or [target.job]
    same = [each for each in members if like and _index(each) == _index(like) and each.id != like.id]
    chosen = same[0] if same else overall([each for each in members if not each.active] or members)
    if target.one_attempt:
        return replace(target, job=chosen, whole_array=False)
    return _as_target(target, chosen)


def _good_run_before(target: Target) -> Target:
    job = target.job
    if job.kind == "file":
        raise UsageError("a log file has no earlier run: name two files, or a file and a job")
    try:
        found = last_good_run(target, _SEARCH_SECONDS) or _good_plain_run(target) or _good_sibling(target)
    except TimeoutError:
        raise NotFound(f"no good run was found in {_SEARCH_SECONDS:.0f} s: name two jobs") from None
    if found:
        return _as_target(target, found)
    example = f", as in `stepwire diff {job.display_id}@0 {job.display_id}`" if job.attempt else ""
    raise NotFound(
        f"no run called {printable(job.name[:200])} has succeeded before job {job.display_id}: name two jobs"
        + example
    )


def _is_good_run(other: Job, job: Job) -> bool:
    is_sibling = other.array and job.array and other.array.job == job.array.job
    is_earlier = other.submitted_ns <= job.submitted_ns and other.id != job.id
    return other.name == job.name and other.state == "COMPLETED" and is_earlier and not is_sibling


def _stored_before(target: Target, deadline: float) -> Iterator[Job]:
    """The newest first, also where Slurm's ids have come round. Slurm itself is not asked."""
    ids = target.catalog.job_ids()
    for number in sorted(ids, key=lambda each: (each < target.job.id, each), reverse=True):
        if time.monotonic() > deadline:
            raise TimeoutError
        with suppress(NotFound, Malformed):
            yield target.catalog.stored_job(number).job


def last_good_run(target: Target, seconds: float) -> Job | None:
    """Of the same name. Of an array, the task with the same index if that is good. Raises TimeoutError."""
    job = target.job
    earlier = _stored_before(target, time.monotonic() + seconds)
    found = next((each for each in earlier if _is_good_run(each, job)), None)
    if found and found.array and job.array and found.array.index != job.array.index:
        with suppress(TimeoutError):
            for other in earlier:
                if other.array and other.array.job == found.array.job and _index(other) == _index(job):
                    return other if other.state == "COMPLETED" else found
                if other.id < found.array.job:
                    break
    return found


def _good_plain_run(target: Target) -> Job | None:
    catalog = target.catalog
    for number in sorted(set(known_ids(catalog, ended=True)).difference(catalog.job_ids()), reverse=True):
        with suppress(NotFound, Malformed):
            if number < target.job.id and _is_good_run(other := catalog.job(number), target.job):
                return other
    return None


def _good_sibling(target: Target) -> Job | None:
    members = replace(target, whole_array=True).members() if target.job.array else []
    return next((each for each in members if each.state == "COMPLETED" and each.id != target.job.id), None)
