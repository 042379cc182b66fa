"""Catalogs in which log files stand in for journals."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.reader import JournalReader
from stepwire.schemas.errors import NotFound
from stepwire.schemas.ids import STDERR, STDOUT, StepKey
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.steps import StepState
from stepwire.schemas.stored import StoredJob
from stepwire.schemas.text import printable
from stepwire.srun.logfiles.inputs import LogInput
from stepwire.srun.logfiles.journals import FILES_STEP_NAME, FileJournals

FILES_JOB = 0
"""The id of the job that files named by the user stand for."""

_CHANNELS = {b".out": STDOUT, b".stdout": STDOUT, b".err": STDERR, b".stderr": STDERR}


class CatalogWithFiles(Catalog):
    patience_seconds = math.inf

    def log_files(self, job: int) -> FileJournals | None:
        """Of a job that is read from its files."""
        raise NotImplementedError


def files_of(catalog: Catalog, job: int) -> FileJournals | None:
    return catalog.log_files(job) if isinstance(catalog, CatalogWithFiles) else None


def has_files_for_nodes(state: StepState) -> bool:
    """The lines without a label of several files make one step, with a task for each file."""
    return state.info.key.job == FILES_JOB and state.info.name == FILES_STEP_NAME


def log_name(path: bytes) -> bytes:
    """What the two streams of one log share."""
    stem, ending = os.path.splitext(path.removesuffix(b".gz"))
    return stem if ending in _CHANNELS else path


class FileCatalog(CatalogWithFiles):
    """Has one job. Files that differ only in .out and .err are taken for the two streams of one log."""

    def __init__(self, paths: Sequence[bytes]) -> None:
        logs: dict[bytes, list[LogInput]] = {}
        for path in dict.fromkeys(paths):
            ending = os.path.splitext(path.removesuffix(b".gz"))[1]
            source = LogInput(path, _CHANNELS.get(ending, STDOUT))
            logs.setdefault(log_name(path), []).append(source)
        self._journals = FileJournals(
            FILES_JOB, 0, [sorted(log, key=lambda each: each.channel) for log in logs.values()]
        )
        first, *others = self._journals.inputs
        name = first.name + (f" and {len(others)} more" if others else "")
        self._job = Job(id=FILES_JOB, name=name, user="", kind="file", state=UNKNOWN, partition="")

    def log_files(self, job: int) -> FileJournals:
        return self._journals

    def job_ids(self) -> list[int]:
        return [FILES_JOB]

    def stored_job(self, job: int) -> StoredJob:
        if job != FILES_JOB:
            raise NotFound(f"{self._job.name} is a file, and holds no job {job}")
        return StoredJob(job=self._job)

    def steps(self, job: int) -> list[StepKey]:
        return self._journals.steps()

    def _open(self, key: StepKey) -> JournalReader:
        return self._journals.reader(key)

    def contact(self, key: StepKey) -> None:
        return None

    def may_resume(self, key: StepKey) -> bool:
        return True


def unnamed_stderr(inputs: Sequence[LogInput]) -> Iterator[str]:
    """A note on an .err file that lies beside a lone .out."""
    if len(inputs) == 1 and inputs[0].path.endswith(b".out"):
        with suppress(OSError):
            if os.path.getsize(other := log_name(inputs[0].path) + b".err"):
                yield f"{printable(other)} was not read, and may have the errors: name it too"
