"""Steps of which no journal is left, and the job's own files, which may still have their output."""

import os
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise

from msgspec.structs import replace

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.errors import Malformed, NotFound
from stepwire.schemas.frames import HELPER_NOTICE
from stepwire.schemas.ids import BATCH, FIRST_TAPPED_STEP, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.targets import Target, has_removed_steps, resolve

NO_JOURNAL = "no journal is kept: it ran without Stepwire, could not be stored, or retention has removed it"
_REMOVED = "no journal is kept: removed by retention"
_NAMED_RANGES = 8
_CLOCK_SLACK_SECONDS = 360


def helper_steps(state: StepState) -> list[int]:
    numbers = (each.kind.removeprefix(HELPER_NOTICE) for each in state.notices)
    return [int(each) for each in numbers if each.isdecimal()]


def missing_steps(catalog: Catalog, job: Job, keys: Collection[StepKey], begun: int) -> list[str]:
    """Among the steps of one attempt. Neighbours are named together, as in 3-7."""
    keys = [key for key in keys if key.step < FIRST_TAPPED_STEP]
    kept = sorted(key.step for key in keys if key.step != BATCH)
    names = ["batch"] if job.kind == "sbatch" and kept and len(kept) == len(keys) else []
    for key in keys if len(kept) < max([begun, *(step + 1 for step in kept[-1:])]) else ():
        with suppress(NotFound, Malformed):
            kept += helper_steps(catalog.reader(key).state_at()[0])
    for before, after in pairwise([-1, *sorted(kept), begun]):
        if after - before > 1:
            names.append(str(before + 1) if after - before == 2 else f"{before + 1}-{after - 1}")
    return names


def missing_note(catalog: Catalog, job: Job, attempt: int) -> str:
    """Empty if every step of the attempt has a journal."""
    if not job.started_ns or files_of(catalog, job.id):
        return ""
    newest, begun = catalog.steps_begun(job.id)
    keys = [key for key in catalog.steps(job.id) if key.attempt == attempt]
    removed = has_removed_steps(catalog, job.id, attempt)
    if job.active and not removed:
        return ""  # a step's journal may be on its way
    names = missing_steps(catalog, job, keys, begun - job.active if attempt == newest else 0)
    why = _REMOVED if removed else NO_JOURNAL
    if names and keys:
        listed = ",".join(names[:_NAMED_RANGES]) + ",..." * (len(names) > _NAMED_RANGES)
        return f"step {job.display_id}.{listed}: {why}"
    if removed:
        return f"{'some steps of ' * bool(keys)}job {job.display_id}: {why}"
    return f"job {job.display_id}: {why}" if names else ""


def missing_notes(target: Target) -> list[str]:
    """What every reader of a whole job says first."""
    notes = []
    for job in target.jobs() if target.step is None else ():
        attempt = target.attempt if target.one_attempt or job.id == target.job.id else job.attempt
        for each in range(job.attempt + 1) if target.all_attempts else [attempt]:
            notes.append(missing_note(target.catalog, job, each))
    return [*dict.fromkeys(filter(None, notes))]


def _is_its_own(path: bytes, job: Job) -> bool:
    """A later job may have written to the same name."""
    try:
        changed = os.stat(path).st_mtime
    except OSError:
        return False
    is_newer = job.ended_ns and changed > job.ended_ns / 1e9 + _CLOCK_SLACK_SECONDS
    return os.path.isfile(path) and os.access(path, os.R_OK) and not is_newer


def _is_taken_over(target: Target, path: bytes) -> bool:
    for number in target.catalog.job_ids():
        with suppress(NotFound, Malformed):
            if number > target.job.id and (other := target.catalog.stored_job(number).job).started_ns:
                if path in (other.stdout, other.stderr):
                    return True
    return False


def own_files(target: Target) -> Target | None:
    """The output files of one batch job of which retention has removed steps, if they still exist."""
    job = target.job
    if target.step is not None or target.whole_array or target.attempt != job.attempt:
        return None
    if not has_removed_steps(target.catalog, job.id, job.attempt):
        return None
    paths = [path for path in dict.fromkeys((job.stdout, job.stderr)) if _is_its_own(path, job)]
    if not (paths := [path for path in paths if not _is_taken_over(target, path)]):
        return None
    found = resolve([*map(os.fsdecode, paths)])
    return replace(found, catalog=found.catalog.behind(target.catalog.screen))


def instead_note(target: Target, files: Target) -> str:
    return (
        f"{missing_note(target.catalog, target.job, target.attempt)}; the job's own file "
        f"{printable(files.job.name)} is read instead. Name JOB.STEP for a journal that is kept"
    )
