"""Numbers from bars and lines, `stepwire metrics`, and `logs --clean`."""

import csv
import json
import math
import os
import pty
import sys

import pytest

from stepwire.fabric.render.states import StateCutter, last_states
from stepwire.schemas.frames import Output
from stepwire.schemas.ids import StepKey
from stepwire.srun.progress.numbers import read_numbers
from stepwire.srun.progress.scanning import SampleScanner
from stepwire.srun.progress.series import RunProgress


@pytest.mark.parametrize(
    "line, step, total, values",
    [
        (
            "train:  40%|██▍   | 12/30 [00:01<00:02,  8.50it/s, loss=0.41]",
            12,
            30,
            {"rate": 8.5, "loss": 0.41},
        ),
        ("Epoch 3: 1%|  | 1.5k/2M [1:00:01<9:00:02,  2.00s/it]", 1500, 2_000_000, {"rate": 0.5}),
        ("  0%|  | 0/30 [00:00<?, ?it/s]", 0, 30, {}),
        ("17it [00:04,  4.00it/s, acc=0.9]", 17, None, {"rate": 4, "acc": 0.9}),
        ("step 5 loss=0.4100 lr=5e-2", 5, None, {"loss": 0.41, "lr": 0.05}),
        (
            " [2030-01-02 03:04:05] iteration   10/  500 | lm loss: 2.1E+00 | step time (ms): 31.5 |",
            10,
            500,
            {"lm_loss": 2.1, "step_time_ms": 31.5},
        ),
        ("{'loss': 0.4, 'epoch': '0.25', 'step': 7}", 7, None, {"loss": 0.4, "epoch": 0.25}),
        ("iter 3: train loss 1.5, val loss -inf", 3, None, {"train_loss": 1.5, "val_loss": -math.inf}),
        ("[rank3] Step 1,200 of 9000 Loss: tensor(0.5) pid=7", 1200, 9000, {"loss": 0.5}),
        (
            "Epoch 3: 1%| | 9/938 [00:12<00:00, 4.00it/s, v_num=0, train_loss_step=0.03]",
            9,
            938,
            {"rate": 4, "train_loss_step": 0.03},
        ),
        ("Epoch 0/9 ━━╺━━━ 45/938 0:00:06 • 0:00:07 7.50it/s loss: 0.3", 45, 938, {"rate": 7.5, "loss": 0.3}),
        (
            " 12/1875 ━━━━━━ 5s 250ms/step - accuracy: 0.8 - loss: 0.4",
            12,
            1875,
            {"rate": 4, "accuracy": 0.8, "loss": 0.4},
        ),
        ("  32/1875 [>.......] - ETA: 3s - loss: 0.7", 32, 1875, {"loss": 0.7}),
        ("1875/1875 - 4s - 2s/step - loss: 0.2", 1875, 1875, {"rate": 0.5, "loss": 0.2}),
        (
            "step: 10  loss:  8.5  tps: 5,432  sec_per_step: 2",
            10,
            None,
            {"loss": 8.5, "tps": 5432, "sec_per_step": 2},
        ),
        ("step=10, lr=[0.001], mom=[0.9, 0.999]", 10, None, {"lr": 0.001}),
    ],
)
def test_numbers(line, step, total, values):
    numbers = read_numbers(line)
    assert (numbers.step, numbers.total, numbers.values) == (step, total, values)


@pytest.mark.parametrize(
    "line",
    ["at 10:00:01 host=10.0.0.1", "main.py:41 level=info", "version: 2.1.0 date=2030-01-02", "id=7f3a"],
)
def test_other_numbers_are_no_measures(line):
    assert read_numbers(line) is None


def test_states_do_not_depend_on_where_frames_end():
    text = "\x1b[31mré\x1b[0m\r\n\r10%\r20%\x1b[K\r   \r\n\x1b[1Gone\x1b[1Gtwo\nend".encode()
    for size in range(1, len(text)):
        cutter = StateCutter()
        states = b"".join(cutter.feed(text[at : at + size]) for at in range(0, len(text), size))
        assert last_states(states + cutter.finish()) == "ré\n20%\ntwo\nend".encode()


def run_of(pauses, loss=lambda step: 1 / step):
    progress, scanner, seconds = RunProgress(), SampleScanner(), 0
    for step, pause in enumerate(pauses, 1):
        seconds += pause
        line = memoryview(f"step {step}/99999 loss={loss(step)}\n".encode())
        progress.add(scanner.feed(StepKey(1, 0), Output(0, 0, int(seconds * 1e9), line)))
    return progress


def test_a_lasting_fall_of_the_rate_is_found():
    assert str(run_of([0.1] * 12 + [1.3] * 20).slowdown()) == (
        "the rate fell 13.0-fold after step 12, from 10 to 0.769 steps/s"
    )
    assert run_of([1] * 20 + [60] + [1] * 2).slowdown() is None
    assert run_of([9] * 3 + [1] * 20).slowdown() is None


def test_a_long_run_keeps_its_shape_in_little_memory():
    progress = run_of([1] * 20_000)
    steps = [x for x, _ in progress.curves().series["loss"].points]
    assert len(steps) < 3000 and steps[0] < 50 and steps[-1] == 20_000
    assert max(b - a for a, b in zip(steps, steps[1:], strict=False)) <= 32
    assert progress.position().words(True) == ["step 20000/99999", "loss 5e-05", "1 it/s", "22h13m left"]


def test_only_a_loss_that_stays_bad_has_diverged():
    assert run_of([1] * 9, lambda step: math.nan if step > 6 else 1).divergence_text() == (
        "loss became nan at step 7"
    )
    assert not run_of([1] * 9, lambda step: math.inf if step == 6 else 1).divergence_text()


def test_clean_goes_with_json_and_fold(fabric):
    bar = "print('\\033[32mstart'); print(*(f'\\rbar {n} of a long run' for n in range(120_000)), sep='')"
    fabric.run("srun", "-n2", sys.executable, "-c", bar)

    def texts(*flags):
        events = map(json.loads, fabric.out("logs", "--clean", "--json", "--task=1", *flags).splitlines())
        return [each["text"] for each in events if each["type"] == "line"]

    assert texts() == ["start", "bar 119999 of a long run"]
    assert texts("--grep=^bar") == [f"bar {n} of a long run" for n in range(120_000)]
    assert [
        line.partition("] ")[2] for line in fabric.out("logs", "--clean", "--fold").splitlines()
    ] == texts()


BAR = r"""
import sys
print("\x1b[32mstart\x1b[0m", flush=True)
for n in range(1, 5001):
    sys.stderr.write(f"\rtrain: 1%|#| {n}/5000 [00:01<00:02, 9.00it/s, loss={1 / n:.6f}]")
"""
LAST = "train: 1%|#| 5000/5000 [00:01<00:02, 9.00it/s, loss=0.000200]"


def test_a_bar_as_states_and_as_data(fabric):
    fabric.run("srun", "-Ja", sys.executable, "-c", BAR)
    fabric.run("srun", "-Jb", "echo", "step 1 loss=nan acc=0.5")
    clean = fabric.run("logs", "a", "--clean")
    assert (clean.stdout, clean.stderr) == (b"start\n", f"{LAST}\n".encode())
    assert fabric.out("logs", "a", "--clean", "--grep", "| 77/".replace("|", r"\|")).count("\n") == 1
    assert fabric.run("logs", "a", "--tail", 1).stderr.count(b"\r") == 5000
    terminal, inner = pty.openpty()
    fabric.start("logs", "a", "--tail", 1, stdout=inner, stderr=inner).wait(60)
    os.close(inner)
    assert os.read(terminal, 4096).decode() == f"{LAST}\r\n"
    os.close(terminal)

    rows = list(csv.DictReader(fabric.out("metrics", "a", "b", "--csv").splitlines()))
    assert [row["step"] for row in rows] == [*map(str, range(1, 5001)), "1"]
    assert (rows[1]["loss"], rows[1]["acc"], rows[-1]["acc"]) == ("0.5", "", "0.5")
    assert json.loads(fabric.out("metrics", "b", "--json"))[0]["loss"] == "nan"
    plot = fabric.out("metrics", "a", "b")
    assert "step 5000/5000, loss 0.0002, 9 it/s" in fabric.out("metrics", "a")
    assert "step 5000/5000, 9 it/s" in plot and "loss became nan at step 1" in plot
    for form in ([], ["--csv"], ["--json"]):
        refused = fabric.run("metrics", "a", "-m", "lost", *form, check=False)
        assert refused.returncode and refused.stderr.endswith(b"choose among loss, rate\n")
    assert json.loads(fabric.out("metrics", "a", "b", "-m", "acc", "--json"))[0]["acc"] == 0.5
