"""Samples as CSV and as JSON. docs/metrics.md describes the fields."""

import csv
import json
import math
import tempfile
from collections.abc import Iterable
from typing import TextIO

from stepwire.schemas.ids import task_of
from stepwire.srun.progress.scanning import Sample

_FIELDS = ("job", "job_step", "task", "rank", "timestamp", "step", "total")
_FORMULA_STARTS = tuple("=+-@\t\r")
_COLUMNS = 1024


def _record(job: str, sample: Sample) -> dict[str, object]:
    numbers = sample.numbers
    task = task_of(sample.stream)
    rank = task if sample.worker is None else sample.worker
    origin = (job, sample.key.step_name, task, rank, round(sample.time_ns / 1e9, 6) or None)
    record: dict[str, object] = dict(zip(_FIELDS, (*origin, numbers.step, numbers.total), strict=True))
    for name, value in numbers.values.items():
        record.setdefault(name, value if math.isfinite(value) else str(value))
    return record


def write_json(samples: Iterable[tuple[str, Sample]], file: TextIO) -> None:
    file.write("[")
    for index, each in enumerate(samples):
        file.write(f"{',' if index else ''}\n{json.dumps(_record(*each))}")
    file.write("\n]\n")


def write_csv(samples: Iterable[tuple[str, Sample]], file: TextIO) -> None:
    """The rows wait in a file for the header. A name starts with a letter: it is no formula."""
    columns = dict.fromkeys(_FIELDS)
    with tempfile.TemporaryFile("w+") as waiting:
        for job, sample in samples:
            record = _record(f"./{job}" if job.startswith(_FORMULA_STARTS) else job, sample)
            if len(columns) < _COLUMNS:
                columns |= dict.fromkeys(record)
            waiting.write(json.dumps(record) + "\n")
        waiting.seek(0)
        writer = csv.DictWriter(file, list(columns), extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(json.loads, waiting))
