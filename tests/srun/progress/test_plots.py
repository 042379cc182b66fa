"""`stepwire metrics` on a terminal: scales, attempts, sweeps, and what goes into a table."""

import csv
import math
import re
import sys

import pytest

from stepwire.srun.comparison.sweep import sorted_by
from stepwire.srun.progress.plot import Chart
from stepwire.srun.progress.result import Member, Sweep
from stepwire.srun.progress.scales import smoothed
from stepwire.srun.views.plots import plot_lines


def write(fabric, name, losses):
    (fabric.cwd / name).write_text("".join(f"step {n} loss={loss}\n" for n, loss in enumerate(losses, 1)))
    return f"./{name}"


def scale(plot):
    """The top and the bottom of the first plot."""
    labels = re.findall(r"(\S+) ┤", plot)
    return float(labels[0]), float(labels[2])


def test_scales(fabric):
    losses = [{700: 50, 15_000: 90}.get(n, 3 - n / 10_000) for n in range(20_000)]
    log = write(fabric, "spikes", [*losses, math.nan])
    plain = fabric.out("metrics", log)
    assert scale(plain) == (90, 1) and "x" in plain.splitlines()[1]
    assert "loss became nan at step 20001" in plain
    clipped = fabric.out("metrics", log, "--ignore-outliers")
    assert scale(clipped) == (3, 1) and clipped.count("↑") == 3 and "beyond the scale, to 90" in clipped
    smooth = fabric.out("metrics", log, "--smooth", 0.9)
    assert 3 < scale(smooth)[0] < 15 and "smoothed by 0.9" in smooth


def test_a_log_scale_straightens_a_decay(fabric):
    plot = fabric.out(
        "metrics", write(fabric, "decay", [10.0**-n for n in range(9)] + [0]), "--log", env={"LINES": "17"}
    )
    assert re.findall(r"(\S+) ┤", plot) == ["1", "0.0001", "1e-08"]
    assert "without values of 0 and less" in plot


@pytest.mark.parametrize(
    "losses", [[-1, -2, -3], [0, 0, 0], [math.nan] * 3, [1e308, -1e308, 1e-320], [1, math.inf]]
)
def test_odd_values_on_each_scale(fabric, losses):
    logs = write(fabric, "odd", losses), write(fabric, "same", losses)
    for flags in ([], ["--log", "--ignore-outliers", "--smooth=0.5"]):
        assert "┤" in fabric.out("metrics", *logs, *flags, env={"COLUMNS": "20", "LINES": "5"})


def test_smoothing_keeps_a_level_and_follows_a_jump():
    assert [y for _, y in smoothed([(n, 2) for n in range(5)], 0.99)] == pytest.approx([2] * 5)
    assert smoothed([(0, 0), (1, 3)], 0.5) == [(0, 0), (1, 2)]


@pytest.mark.parametrize(
    "flags", [["--smooth=1"], ["--smooth=nan"], ["--csv", "--log"], ["--csv", "--json"], ["--sort=colour"]]
)
def test_bad_options(fabric, flags):
    done = fabric.run("metrics", write(fabric, "log", [3, 2, 1]), *flags, check=False)
    assert done.returncode and not done.stdout and b"Traceback" not in done.stderr


def test_attempts_join(fabric):
    script = """if [ -z "$SLURM_RESTART_COUNT" ]; then
            srun seq -f 'step %g loss=2' 1 30; scontrol requeue $SLURM_JOB_ID; sleep 600
        fi; srun true; srun seq -f 'step %g loss=1' 21 50"""
    fabric.run("sbatch", "--wait", "--requeue", "--wrap", script)
    plot = fabric.out("metrics", "-m", "loss")
    assert re.search(r"1 +step +50\n", plot) and scale(plot) == (2, 1)
    assert "╫ an attempt begins" in plot and "done again from step 21" in plot
    assert re.search(r"1 +step +30\n", fabric.out("metrics", "--attempt=0"))
    rows = csv.DictReader(fabric.out("metrics", "--csv").splitlines())
    assert [each["attempt"] for each in rows] == [""] * 30 + ["1"] * 30


MEMBER = """
import sys
lr = float(sys.argv[2])
for step in range(1, 41):
    loss = 2 - lr * step if lr < 1 else 2.0**step if step < 39 else float("nan")
    print(f"step {step} loss={loss:.4f}")
    if step % 10 == 0 and lr < 1:
        print(f"step {step} val_loss={3 + abs(step - 20) * lr + lr:.4f} val_acc={step * lr / 2:.3f}")
    if lr == 0.02 and step == 30:
        raise ValueError("a bad batch")
"""


def table(plot):
    rows = [line for line in plot.splitlines() if re.match(r"(  job|\S \d+_\d) ", line)]
    return [re.split(r" {2,}", row[2:]) for row in rows]


def test_a_sweep(fabric):
    (fabric.cwd / "member.py").write_text(MEMBER)
    script = f"""set -- 0.01 0.02 0.04 10; shift $SLURM_ARRAY_TASK_ID
        srun {sys.executable} member.py --lr $1 --seed 7"""
    job = (
        fabric.run("sbatch", "--parsable", "--wait", "--array=0-3", "--wrap", script, check=False)
        .stdout.decode()
        .strip()
    )

    plot = fabric.out("metrics", job)
    assert scale(plot) == (2, 0.4) and "↑ beyond the scale" in plot
    header, *rows = table(plot)
    assert header[:6] == ["job", "--lr", "state", "last loss", "best", "at"]
    assert [row[:6] for row in rows] == [
        [f"{job}_0", "0.01", "COMPLETED", "1.6", "1.6", "40"],
        [f"{job}_1", "0.02", "FAILED", "1.4", "1.4", "30"],
        [f"{job}_2", "0.04", "COMPLETED", "0.4", "0.4", "40"],
        [f"{job}_3", "10", "COMPLETED", "nan", "2", "1"],
    ]
    assert "a bad batch" in rows[1][-1] and re.search("(?i)nan", rows[3][-1])
    assert scale(fabric.out("metrics", job, "--show-outliers"))[0] > 1e11

    plot = fabric.out("metrics", job, "-m", "val_loss", "--sort=last")
    assert [row[3:6] for row in table(plot)[:4]] == [
        ["last val_loss", "best", "at"],
        ["3.21", "3.01", "20"],
        ["3.22", "3.02", "20"],
        ["3.84", "3.04", "20"],
    ]
    assert scale(plot) == (3.84, 3.01) and f"there is no val_loss of {job}_3" in plot

    def order(*flags):
        return "".join(row[0][-1] for row in table(fabric.out("metrics", job, *flags))[1:])

    assert (order("--sort=best"), order("--sort=last"), order("--sort=state")) == ("2103", "2103", "0231")
    assert (order("--sort=best", "-m", "val_acc"), order("--sort=lr")) == ("2103", "0123")


def test_files_are_members_and_their_losses_meet_whatever_their_names(fabric):
    (fabric.cwd / "b").write_text("".join(f"iter {n} train_loss {9 - n}.5\n" for n in range(1, 5)))
    plot = fabric.out("metrics", write(fabric, "a", [3, 2, 1]), "./b")
    assert plot.startswith("loss, train_loss\n") and scale(plot) == (8.5, 1)


def test_no_cell_is_a_formula(fabric):
    (fabric.cwd / "=a").write_text("step 1 loss=-0.5 =cmd=1 @sum=2 +x=3 -y=4\n")
    (fabric.cwd / "@b.csv").write_text('step,"=HYPERLINK(""x"")",-z,@w\n1,2,3,-inf\n')
    rows = [*csv.reader(fabric.out("metrics", "=a", "@b.csv", "--csv").splitlines())]
    cells = [cell for row in rows for cell in row]
    assert len(rows) == 3 and {cell for cell in cells if cell.startswith(tuple("=+-@"))} == {"-0.5", "-inf"}


def test_a_member_that_diverged_is_not_the_best():
    members = [Member(name="a", last=math.nan, best=0.1), Member(name="b", last=0.3, best=0.2)]
    sweep = Sweep(metric="loss", higher_is_better=False, settings=[], members=members)
    assert [each.name for each in sorted_by(sweep, "best").members] == ["b", "a"]


def test_a_series_that_is_asked_for_gets_its_best_step(fabric):
    lines = (f"step {n} loss={1 / n:.3f} eval_loss={1 + (n - 40) ** 2 / 99:.3f}\n" for n in range(10, 99, 10))
    (fabric.cwd / "fit.log").write_text("".join(lines))
    assert "eval_loss was lowest at 40, with 1\n" in fabric.out("metrics", "fit.log", "-m", "eval_loss")


def test_axes_stay_straight_and_start_at_zero():
    lines = plot_lines(Chart([[(0, -1.518e296), (1, 6.747e295)]], "step"), 60, 9, False)
    assert {re.search("[┤│└]", line).start() for line in lines[:-1]} == {10}
    assert Chart([[(0, 0), (1, 0)]], "seconds", from_zero=True).bounds()[2:] == (0, 1)
