"""Trainers' own files: named, damaged, and found where a job wrote them."""

import codecs
import json
import math
import os
import random
import re
import shutil
import sys

import pytest

from stepwire.srun.progress.runs import read_runs
from stepwire.srun.reading.targets import resolve
from tests.srun.report.pages import plots
from tests.trainers.comparing import RECORDED, assert_filed, assert_printed

KINDS = ("trainer", "trainer-without-bars", "lightning", "lightning-tqdm-csv")
STATE = RECORDED / "trainer/out/checkpoint-60/trainer_state.json"
EVENTS = sorted(RECORDED.glob("trainer/out/runs/*/events.*"))
CSV = "epoch,step,train_loss,val_loss\n0,4,3.5,\n0,9,2.5,\n0,9,,2.75\n1,14,1.625,\n"
POINTS = [(4, 3.5), (9, 2.5), (14, 1.625)]
BOM = codecs.BOM_UTF8


def expected_of(kind):
    return json.loads((RECORDED / kind / "expected.json").read_text())


def head(kind, name, count):
    return {name: expected_of(kind)[name][:count]}


@pytest.mark.parametrize("kind", KINDS)
def test_the_log_of_a_real_requeued_run_equals_its_files(read, kind):
    assert_printed(kind, read((RECORDED / kind / "job.out").read_bytes()), expected_of(kind))


@pytest.mark.parametrize("seed", range(20))
def test_a_trainers_two_streams_may_meet_in_any_order(read, seed):
    rng, mixed = random.Random(seed), b""
    for text in re.split(rb"(?<=DUE TO JOB REQUEUE \*\*\*\n)", (RECORDED / "trainer/job.out").read_bytes()):
        records = re.findall(record := rb"\{'.*\}\n", text)
        bars = re.split(rb"(?=\r)|(?<=\n)", re.sub(record, b"", text))
        turns = rng.sample([records, bars], len(records) + len(bars), counts=[len(records), len(bars)])
        mixed += b"".join(stream.pop(0) for stream in turns)
    assert_printed("trainer", read(mixed), expected_of("trainer"))


@pytest.mark.parametrize(
    "kind, pattern",
    [
        ("trainer", "out/checkpoint-60/trainer_state.json"),
        ("lightning", "lightning_logs/*/events.*"),
    ],
)
def test_real_files(read, kind, pattern):
    (run,) = read_runs(resolve([*(RECORDED / kind).glob(pattern)]))
    assert_filed(run, expected_of(kind))
    assert run.loss == next(iter(expected_of(kind)))


def test_a_trainers_events_have_the_names_that_it_prints(read):
    assert_filed(read(EVENTS[0].read_bytes()), head("trainer", "loss", 6) | head("trainer", "eval_loss", 3))


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode(),
        CSV.replace("\n", "\r").encode(),
        BOM + CSV.encode(),
        f"\n{CSV}".replace("\n", "\n\n").encode(),
        CSV.replace(",", ", ").encode(),
        CSV.replace(",", "\t").encode(),
        CSV.replace(",", ";").encode(),
        CSV.replace(",", ";").replace(".", ",").encode(),
        CSV.title().encode(),
        "\n".join(",".join(f'"{cell}"' for cell in row.split(",")) for row in CSV.splitlines()).encode(),
        CSV.encode().rstrip(),
        CSV.encode() + b"1,19",
        CSV.encode() + b"\0" * 99,
    ],
    ids="plain crlf cr bom blank spaces tabs semicolons commas capitals quoted no-end half zeros".split(),
)
def test_a_table_as_people_save_it(read, data):
    run = read(data, "metrics.csv")
    assert (run.loss, run.series["train_loss"].points) == ("train_loss", POINTS)
    assert run.series["val_loss"].points == [(9, 2.75)]


def test_half_a_number_in_a_table_that_is_being_written_is_no_value(read):
    start = b"step,loss\r\n1,2.5e-05\r\n2,1.5e-05\r\n"
    run = read(start + b"3,1.2", "metrics.csv")
    assert run.series["loss"].last == 1.5e-5 and "last row" in run.warnings[0]
    assert read(start + b"3,1.2e-05", "metrics.csv").series["loss"].last == 1.2e-5


def test_a_table_whose_steps_start_again_in_each_epoch(read):
    series = read(b"epoch,step,loss\n0,1,4\n0,2,3\n1,1,2\n1,2,1\n", "metrics.csv").series["loss"]
    assert series.points == [(1, 4), (2, 3), (3, 2), (4, 1)]


def test_a_table_of_epochs(read):
    series = read(b"epoch,loss,lr\n0,2,0.1\n1,1,0.1\n2,nan,0.1\n", "history.csv").series["loss"]
    assert (series.axis, series.points, series.not_finite[0][0]) == ("epoch", [(0, 2), (1, 1)], 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: BOM + data.replace(b"\n", b"\r\n"),
        lambda data: json.dumps(dict(reversed(json.loads(data).items()))).encode(),
    ],
    ids=["windows", "reordered"],
)
def test_a_state_as_people_save_it(read, change):
    assert_filed(read(change(STATE.read_bytes()), "state.json"), expected_of("trainer"))


def test_a_state_with_nan_and_odd_entries(read):
    history = [{"loss": 2, "step": 1}, 7, {"loss": "x", "step": 2}, {"loss": math.nan, "step": 3}]
    run = read(json.dumps({"epoch": 1, "log_history": history}).encode(), "trainer_state.json")
    assert (run.series["loss"].points, run.remarks) == ([(1, 2)], ["loss became nan at step 3"])


def test_a_state_that_is_cut_off_gives_its_whole_entries(read):
    data = STATE.read_bytes()
    run = read(data[: data.index(b'"step": 25') + 9], "trainer_state.json")
    assert_filed(run, head("trainer", "loss", 4))
    assert "cut off" in run.warnings[0]


def test_events_that_are_cut_off_or_damaged_give_no_wrong_value(read):
    data = EVENTS[0].read_bytes()
    whole = read(data).series["loss"].points
    counts = set()
    for at in range(data.index(b"train/epoch") + 11, len(data), 29):
        cut, damaged = read(data[:at]), read(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        points = cut.series["loss"].points if cut.loss else []
        assert points == whole[: len(points)] == (damaged.series["loss"].points if damaged.loss else [])
        assert "damaged at byte" in damaged.warnings[0]
        counts.add(len(points))
    assert counts == set(range(1, len(whole) + 1))


@pytest.mark.parametrize(
    "name, data, cause",
    [
        ("metrics.csv", b"", "no values"),
        ("metrics.csv", b"epoch,step,loss\n", "no values"),
        ("metrics.csv", b"name,city\nx,y\n", "step or epoch"),
        ("metrics.csv", b'step,loss\n1,"1,500"\n', "1,500 may have a decimal comma"),
        ("trainer_state.json", b'{"model_type": "gpt2", "loss": 0.5}', "log_history"),
        ("trainer_state.json", b"[" * 99_999, "cannot be read"),
        ("events.out.tfevents.1.n1", b"version https://git-lfs\nsize 99\n", "damaged at byte 0"),
    ],
    ids=["empty", "header", "other table", "commas", "other json", "nested", "pointer"],
)
def test_a_wrong_file_gets_its_cause(fabric, name, data, cause):
    (fabric.cwd / name).write_bytes(data)
    done = fabric.run("metrics", f"./{name}", check=False)
    assert done.returncode and not done.stdout
    assert cause in done.stderr.decode() and name in done.stderr.decode() and b"tqdm" not in done.stderr


def test_files_and_folders_as_targets(fabric):
    shutil.copytree(RECORDED / "trainer/out", fabric.cwd / "out")
    (fabric.cwd / "metrics.csv").write_text(CSV)
    events = str(next(fabric.cwd.glob("out/runs/*/events.*")))
    for target, name in (
        ("metrics.csv", "train_loss"),
        (STATE, "eval_loss"),
        (events, "eval_loss"),
    ):
        assert name in fabric.out("metrics", target)
        assert name in str(plots(fabric.out("report", target, "-o", "-")))
    assert "step 60/60" in fabric.out("metrics", "out") and "best" not in fabric.out("metrics", "out")
    rows = json.loads(fabric.out("metrics", "metrics.csv", "--json", "-m", "train_loss"))
    assert [(each["step"], each["train_loss"]) for each in rows] == POINTS


WRITER = """
import os, sys
folder, scale, *words = sys.argv[1:]
folder = os.path.expandvars(folder)
losses = {step: float(scale) / step for step in range(1, 7)}
os.makedirs(folder, exist_ok=True)
with open(f"{folder}/metrics.csv", "w") as file:
    file.write("step,loss,acc\\n")
    file.writelines(f"{step},{loss},{step / 10}\\n" for step, loss in losses.items())
if "prints" in words:
    print(*(f"step {step} loss={loss:.3f}" for step, loss in losses.items()), sep="\\n")
"""


def job_of(fabric, script, *flags):
    (fabric.cwd / "train.py").write_text(WRITER)
    script = script.replace("TRAIN", f"{sys.executable} train.py")
    return fabric.out("sbatch", "--parsable", "--wait", *flags, "--wrap", script).strip()


@pytest.mark.parametrize(
    "script",
    [
        "srun TRAIN 'lightning_logs/version_$SLURM_JOB_ID' 6",
        "srun TRAIN ../elsewhere/run 6",
        "srun TRAIN '$PWD/a/b' 6 prints",
        "echo 'TPU available: False'; TRAIN lightning_logs/version_1 6",
    ],
    ids=["by its id", "by its command", "by its values", "by its trainer"],
)
def test_a_jobs_files_are_found(inside, script):
    (old := inside.cwd / "lightning_logs/version_0").mkdir(parents=True)
    (old / "metrics.csv").write_text(CSV)
    os.utime(old / "metrics.csv", (1e9, 1e9))
    job = job_of(inside, script)
    (run,) = read_runs(resolve(job))
    assert run.series["loss"].points == [(step, 6 / step) for step in range(1, 7)]
    assert run.series["acc"].source.endswith("metrics.csv") and "val_loss" not in run.series
    assert [each["acc"] for each in json.loads(inside.out("metrics", job, "--json", "-m", "acc"))][-1] == 0.6


def test_members_that_share_a_folder_and_a_time_get_their_own_files(inside):
    train = "srun TRAIN 'logs/r$SLURM_ARRAY_TASK_ID' $SLURM_ARRAY_TASK_ID prints"
    job = job_of(inside, train, "--array=1-3")
    assert [(run.series["loss"].points[0], run.series["acc"].source) for run in read_runs(resolve(job))] == [
        ((1, n), f"logs/r{n}/metrics.csv") for n in (1, 2, 3)
    ]


def test_a_file_that_may_be_anothers_is_named_and_not_drawn(inside):
    (run,) = read_runs(resolve(job_of(inside, "TRAIN one 1; TRAIN other 2; srun echo hello")))
    assert not run.series and "one/metrics.csv" in run.warnings[0] and "another's" in run.warnings[0]


def test_the_events_of_a_requeued_lightning_job_join(inside):
    first, second = sorted(RECORDED.glob("lightning/lightning_logs/*/events.*"))
    script = f"""echo 'TPU available: False'; mkdir -p lightning_logs/version_$SLURM_JOB_ID
        own=lightning_logs/version_$SLURM_JOB_ID/events.out.tfevents.$(date +%s).n1.$$
        [ -n "$SLURM_RESTART_COUNT" ] && exec srun cp {second} $own
        srun cp {first} $own; scontrol requeue $SLURM_JOB_ID; sleep 600"""
    (run,) = read_runs(resolve(job_of(inside, script, "--requeue")))
    assert_filed(run, expected_of("lightning"))
    assert [each.x for each in run.series["train_loss"].borders if each.kind == "attempt"] == [24]
    assert not run.warnings


@pytest.mark.parametrize(
    "text",
    [
        'step,loss\n500,2\n1000,"1,5"\n1500,"0,25"\n',
        "My run;\nstep;loss\n500;2\n1.000;1,5\n1.500;0,25\n",
        "sep=;\nstep;loss\n500;2.0\n1000;1.500\n1500;0.25\n",
        'My run,\n,\nstep,loss\n500,2\n"1,000",1.5\n"1,500",0.25\n',
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(read, text):
    assert [*read(text.encode(), "run.csv").series["loss"].points] == [(500, 2), (1000, 1.5), (1500, 0.25)]


def test_a_piped_file_is_read_in_place_of_the_latest_job(fabric):
    fabric.run("srun", "echo", "step 9 loss=9")
    (fabric.cwd / "state").write_text('{"log_history": [{"step": 40, "loss": 0.5}]}')
    rows = json.loads(fabric.bash("cat state | stepwire metrics --json").stdout)
    assert [(row["job"], row["step"], row["loss"]) for row in rows] == [("stdin", 40, 0.5)]
