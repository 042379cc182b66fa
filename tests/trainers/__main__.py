"""Runs real trainers as requeued jobs, and compares our series with those in the trainers' own files.

Needs torch, transformers, accelerate, lightning, rich and tensorboard.
"""

import argparse
import csv
import json
import os
import re
import shutil
import sys
import tempfile

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stepwire.srun.progress.runs import read_runs
from stepwire.srun.reading.selection import select
from stepwire.srun.reading.targets import resolve
from tests.support import Fabric
from tests.trainers import train
from tests.trainers.comparing import RECORDED, assert_filed, assert_printed

_FILES = ("out/checkpoint-60/trainer_state.json", "**/metrics.csv", "**/events.out.tfevents.*")


def _rows(kind, folder):
    if kind.startswith("trainer"):
        yield from json.loads((folder / _FILES[0]).read_text())["log_history"]
    elif kind.endswith("csv"):
        for path in sorted(folder.glob(_FILES[1])):
            yield from csv.DictReader(path.read_text().splitlines())
    else:
        for path in sorted(folder.glob(_FILES[2])):
            events = EventAccumulator(str(path)).Reload()
            for tag in events.Tags()["scalars"]:
                yield from ({"step": each.step, tag: each.value} for each in events.Scalars(tag))


def _expected(kind, folder):
    """Read without Stepwire. A step that is done again has its later value."""
    rows = [*_rows(kind, folder)]
    is_trainer = kind.startswith("trainer")
    return {
        name: sorted({int(row["step"]): float(row[name]) for row in rows if row.get(name)}.items())
        for name in (("loss", "eval_loss", "grad_norm") if is_trainer else ("train_loss", "val_loss"))
    }


def _record(kind, folder, expected):
    shutil.rmtree(own := RECORDED / kind, ignore_errors=True)
    for path in (each for pattern in _FILES for each in folder.glob(pattern)):
        (own / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, own / path.relative_to(folder))
    text = (
        (folder / "job.out")
        .read_bytes()
        .replace(bytes(folder), b"/work")
        .replace(sys.prefix.encode(), b"/venv")
    )
    (own / "job.out").write_bytes(re.sub(rb"https://[^\s)]+", b"URL", text))
    (own / "expected.json").write_text(json.dumps(expected) + "\n")


def _try(kind, fabric, *, records):
    os.environ["STEPWIRE_HOME"] = str(fabric.home)
    shutil.copy(train.__file__, fabric.cwd)
    flags = "--parsable", "--wait", "--requeue", "--open-mode=append", "--output=job.out"
    job = fabric.out("sbatch", *flags, "--wrap", f"srun python train.py {kind}", timeout=300).strip()
    expected = _expected(kind, fabric.cwd)
    assert all(len(points) >= 3 for points in expected.values())
    assert_printed(kind, *read_runs(resolve(str(fabric.cwd / "job.out"))), expected)
    # With a choice of tasks, no files are looked for.
    assert_printed(kind, *read_runs(resolve(job), select(task=["0"])), expected)
    (run,) = read_runs(resolve(job))
    if kind == "lightning-tqdm-csv":  # its bar has more steps than its file
        assert_printed(kind, run, expected)
    else:
        assert_filed(run, expected)
    assert [each.number for each in run.series[run.loss].borders if each.kind == "attempt"] == [1]
    print(f"{kind}: {sum(map(len, expected.values()))} values agree", flush=True)
    if records:
        _record(kind, fabric.cwd, expected)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.trainers", description=__doc__)
    parser.add_argument("--record", action="store_true", help="keep the output and the files for the tests")
    options = parser.parse_args()
    for kind in train.RUNS:
        with tempfile.TemporaryDirectory() as folder:
            fabric = Fabric(folder)
            try:
                _try(kind, fabric, records=options.record)
            finally:
                fabric.close()


if __name__ == "__main__":
    main()
