"""Names of steps and streams."""

import re

from msgspec import Struct

BATCH = -1
"""The step number of a job's batch script."""

FIRST_TAPPED_STEP = 100_000_000
"""In a real Slurm's job, the runs of other launchers have numbers from here on."""

COLLECTOR = -1
"""The source number of records that the collector writes itself."""

LAUNCHER = -1
"""Stands for the rank in output that a launcher such as torchrun has written itself."""

STDOUT = 0
STDERR = 1
_FILE_SHIFT = 32
_FOLDER = re.compile(r"(batch|[0-9]{1,10})@([0-9]{1,10})")


class StepKey(Struct, frozen=True, array_like=True, order=True, gc=False, cache_hash=True):
    """One attempt of one step. A requeued job counts attempts from 0."""

    job: int
    step: int
    attempt: int = 0

    def __str__(self) -> str:
        return f"{self.job}.{self.step_name}"

    @property
    def step_name(self) -> str:
        return "batch" if self.step == BATCH else str(self.step)

    @property
    def folder(self) -> str:
        """The step's folder, relative to the folder of all jobs."""
        return f"{self.job}/{self.step_name}@{self.attempt}"

    @property
    def topic(self) -> bytes:
        # Topics match by prefix: the terminator keeps 12.1 and 12.10 apart.
        return self.folder.encode() + b"|"


def step_in_folder(job: int, name: str) -> StepKey | None:
    """The step whose folder in the job's folder has this name, if it is a step's."""
    match = _FOLDER.fullmatch(name)
    if not match:
        return None
    return StepKey(job, BATCH if match[1] == "batch" else int(match[1]), int(match[2]))


def step_of_topic(topic: bytes) -> StepKey | None:
    job, _, name = topic.decode("ascii", "replace").removesuffix("|").partition("/")
    key = step_in_folder(int(job), name) if job.isdecimal() and len(job) < 19 else None
    return key if key and key.topic == topic else None


def task_stream(task: int, channel: int) -> int:
    """The stream that carries a task's STDOUT or STDERR."""
    return task * 2 + channel


def rank_of(stream: int, worker: int | None) -> int | None:
    """Who wrote a frame with this `rank`. None for a launcher's own output, and for a forwarded file."""
    return task_of(stream) if worker is None else None if worker == LAUNCHER else worker


def file_stream(source: int, index: int) -> int:
    """The stream of the index-th file that a source forwards."""
    return (source + 1) << _FILE_SHIFT | index


def is_file(stream: int) -> bool:
    return stream >> _FILE_SHIFT != 0


def task_of(stream: int) -> int | None:
    return None if is_file(stream) else stream >> 1


def source_of_file(stream: int) -> int:
    return (stream >> _FILE_SHIFT) - 1


def index_of_file(stream: int) -> int:
    return stream & (1 << _FILE_SHIFT) - 1


def is_stderr(stream: int) -> bool:
    return not is_file(stream) and stream & 1 == STDERR


def stream_kind(stream: int) -> str:
    return "file" if is_file(stream) else "stderr" if stream & 1 else "stdout"
