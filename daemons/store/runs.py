"""The files in which a job's folder says what its runs were."""

import re
from collections.abc import Iterator

import zstandard

from stepwire.fabric.journal.disk import Files
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import Malformed
from stepwire.schemas.runs import RUN_FILE, RUN_FORMAT, StepRun

_STEPS = wire.Codec[list[StepRun]](list[StepRun])
_PLAIN_BYTES = 64 * limits.MIB
_MOST_FILES = 64


def pack_runs(steps: list[StepRun]) -> bytes:
    return RUN_FORMAT.dumps(zstandard.compress(wire.pack(steps)))


def read_run_file(files: Files, path: str) -> list[StepRun]:
    data = b""
    while len(part := files.read(path, len(data), limits.READ_BYTES)) == limits.READ_BYTES:
        data += part
    try:
        packed = zstandard.ZstdDecompressor().stream_reader(RUN_FORMAT.loads(data + part, path))
        return _STEPS.unpack(packed.read(_PLAIN_BYTES))
    except (zstandard.ZstdError, Malformed):
        raise Malformed(f"{path} is damaged") from None


def run_files(files: Files, job: int, attempt: int) -> list[str]:
    matches = (re.fullmatch(RUN_FILE, name) for name in files.names(str(job)))
    names = [match[0] for match in matches if match and int(match[1]) == attempt]
    names.sort(key=lambda name: ("batch" not in name, len(name), name))
    return [f"{job}/{name}" for name in names[:_MOST_FILES]]


def recorded_steps(files: Files, job: int, attempt: int) -> Iterator[StepRun]:
    """Of all of the attempt's collectors."""
    for path in run_files(files, job, attempt):
        yield from read_run_file(files, path)
