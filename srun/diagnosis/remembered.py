"""The verdicts on failed jobs, kept in the state folder, so that a listing need not read each job again."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from stepwire.fabric.journal.disk import read_stored, replace_file
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.text import clip
from stepwire.schemas.wire import FileFormat
from stepwire.srun.diagnosis.diagnose import diagnose
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.sendable import masker_of, sendable
from stepwire.srun.reading.targets import Target

_KEPT = 5000
_CHARACTERS = 200
_READING_SECONDS = 10.0
_SEARCH_SECONDS = 2.0
"""Of those, for the jobs that have completed."""
_LAST_STEPS = 8
_SETTLED_NS = 60 * 10**9
"""A job's last lines may reach this host some time after its end."""


class Cause(Struct, frozen=True):
    summary: str = ""
    cause: str = ""
    fault: str = "unknown"


_FORMAT: FileFormat[dict[str, Cause]] = FileFormat("causes", 1, dict[str, Cause])


def _find(target: Target) -> Cause:
    # A catalog for each, or all log files would stay in memory.
    target = replace(target, catalog=target.backend.catalog())
    masker = masker_of(target)
    verdict = diagnose(sendable(target, masker), stacks=False, asked=False)[1].verdict
    if verdict.kind in ("healthy", "unknown"):
        return Cause()
    summary = "" if verdict.kind == "ended" else verdict.summary  # the job's state says as much
    summary, cause = (clip(masker.text(each), _CHARACTERS) for each in (summary, verdict.cause))
    return Cause(summary, cause, verdict.fault)


def _has_failed(members: Sequence[Job]) -> bool:
    return any(each.started_ns and each.state not in ("COMPLETED", UNKNOWN) for each in members)


def _may_hide_a_failure(target: Target, members: Sequence[Job]) -> bool:
    """A script that goes on after its srun has failed reads as completed."""
    job = members[0]
    return not (job.array or job.kind != "sbatch" or files_of(target.catalog, job.id))


def _has_failed_step(target: Target) -> bool:
    outcomes = (target.catalog.state(key).outcome for key in target.steps()[-_LAST_STEPS:])
    return any(each and each.state == "FAILED" for each in outcomes)


def causes_of(jobs: Sequence[tuple[Target, list[Job]]]) -> tuple[list[Cause | None], int]:
    """For each job or array that has gone wrong, and how many of the oldest there was no time to read."""
    found: list[Cause | None] = [None] * len(jobs)
    files: dict[str, dict[str, Cause]] = {}
    installed_ns = os.stat(__file__).st_mtime_ns  # a later release may know better
    changed, unread, deadline = set(), 0, time.monotonic() + _READING_SECONDS
    for at in sorted(range(len(jobs)), key=lambda at: (not _has_failed(jobs[at][1]), -at)):
        target, members = jobs[at]
        ended = [each for each in members if each.started_ns and not each.active]
        if not ended or len(ended) < sum(bool(each.started_ns) for each in members):
            continue
        if not (has_failed := _has_failed(ended)):
            if not _may_hide_a_failure(target, ended):
                continue
            deadline = min(deadline, time.monotonic() + _SEARCH_SECONDS)
        path, ended_ns = f"{target.backend.home().root}/causes", max(each.ended_ns for each in ended)
        if path not in files:
            files[path] = {}
            with suppress(StepwireError, OSError):
                files[path] = read_stored(_FORMAT, path) or {}
        key = f"{ended_ns:020} {target.job.id} {installed_ns}"
        cause = files[path].get(key)
        if cause is None and time.monotonic() > deadline:
            unread += 1
        elif cause is None:
            with suppress(StepwireError, OSError):
                cause = _find(target) if has_failed or _has_failed_step(target) else Cause()
                if time.time_ns() - ended_ns > _SETTLED_NS:
                    files[path][key] = cause
                    changed.add(path)
        found[at] = cause if has_failed or (cause and cause.summary) else None
    for path in changed:
        with suppress(OSError):  # a full home must not fail a listing
            replace_file(path, _FORMAT.dumps(dict(sorted(files[path].items())[-_KEPT:])))
    return found, unread
