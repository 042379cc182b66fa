"""Samples as CSV and as JSON. docs/reference/metrics.md describes the fields."""

import csv
import json
import math
import tempfile
from collections.abc import Iterable
from typing import TextIO

import msgspec

from stepwire.schemas.ids import task_of
from stepwire.srun.progress.samples import Sample

_FIELDS = ("job", "job_step", "task", "rank", "timestamp", "step", "total")
_FORMULA_STARTS = tuple("=+-@\t\r")
_COLUMNS = 1024


def _record(job: str, sample: Sample) -> dict[str, object]:
    loop = sample.loop
    task = task_of(loop.stream) if loop.key else None
    rank = task if loop.worker is None else loop.worker
    origin = job, loop.key.step_name if loop.key else None, task, rank, round(sample.time_ns / 1e9, 6) or None
    counts = (None if each is None else round(each) for each in (sample.step, sample.total))
    record: dict[str, object] = dict(zip(_FIELDS, (*origin, *counts), strict=True))
    for name, value in sample.named().items():
        record.setdefault(name, value if math.isfinite(value) else str(value))
    if sample.epoch is not None and len(record) > len(_FIELDS):
        record.setdefault("epoch", sample.epoch)
    if loop.attempt:
        record["attempt"] = loop.attempt
    return record


def write_json(samples: Iterable[tuple[str, Sample]], file: TextIO) -> None:
    file.write("[")
    for index, each in enumerate(samples):
        file.write(f"{',' if index else ''}\n{json.dumps(_record(*each))}")
    file.write("\n]\n")


def write_csv(samples: Iterable[tuple[str, Sample]], file: TextIO) -> None:
    """The rows wait in a file for the header. A name starts with a letter: it is no formula."""
    columns = dict.fromkeys(_FIELDS)
    with tempfile.TemporaryFile() as waiting:
        for job, sample in samples:
            record = _record(f"./{job}" if job.startswith(_FORMULA_STARTS) else job, sample)
            if len(columns) < _COLUMNS:
                columns |= dict.fromkeys(record)
            waiting.write(msgspec.json.encode(record) + b"\n")
        waiting.seek(0)
        writer = csv.DictWriter(file, list(columns), extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(msgspec.json.decode, waiting))
