"""Nothing that a report says is false."""

import json
import re
import sys

import pytest

from tests.srun.report.pages import lanes, plots, section, text_of
from tests.support import wait_until

WAITING = """import os, signal, threading, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
def read_shard(): time.sleep(600)
def barrier(): threading.Event().wait()
rank = int(os.environ["SLURM_PROCID"])
print("loading" if rank == 3 else "ready" if rank < 2 else "set to go")
read_shard() if rank == 3 else barrier()
"""


def report(fabric, *target, **options):
    return fabric.out("report", *target, "-o", "-", **options)


@pytest.mark.parametrize("label", ["[rank{0}]:", "{0}: [rank{0}]:", "[default{0}]:[rank{0}]:"])
def test_a_rank_with_a_prefix_has_one_row_and_one_log(fabric, label):
    lines = [f"{label.format(rank)} step {step} loss=0.{step}\n" for step in range(9) for rank in range(8)]
    (fabric.cwd / "run.out").write_text("".join(lines))
    page = report(fabric, "run.out")
    assert lanes(page) == [f"task {rank}" for rank in range(8)]
    assert page.count('<details class="log">') == 8 and "wrote nothing" not in page


def test_the_ranks_within_a_files_task_stay_apart_and_the_guilty_one_is_first(fabric):
    lines = [f"{rank // 2}: [rank{rank}]: step {step}\n" for step in range(9) for rank in range(4)]
    error = "1: [rank3]: Traceback (most recent call last):\n1: [rank3]: KeyError: 'labels'\n"
    (fabric.cwd / "run.out").write_text("".join(lines) + error)
    page = report(fabric, "run.out")
    assert lanes(page) == [f"rank {rank}" for rank in range(4)] and "wrote nothing" not in page
    assert text_of(section(page, "Logs")).startswith("rank 3 ") and '"blamed-1">[rank3]: KeyError' in page


def test_a_guilty_rank_without_output_is_shown_as_such(fabric):
    fabric.run("srun", "-n2", "sh", "-c", "[ $SLURM_PROCID = 0 ] || exit 3; echo ready", check=False)
    assert text_of(section(report(fabric), "Logs")).startswith(
        "task 1 on n1 exit 3 0 BNo output of it is known"
    )


def test_only_tasks_that_wrote_nothing_are_said_to(fabric):
    fabric.run("srun", "-n3", "sh", "-c", "[ $SLURM_PROCID != 1 ] || echo ready")
    assert "2 tasks wrote nothing" in report(fabric)


def test_stacks_are_under_their_own_nodes_and_no_cancelled_task_failed_first(fabric):
    (fabric.cwd / "rank.py").write_text(WAITING)
    fabric.start("srun", "-N2", "--ntasks-per-node=2", sys.executable, "rank.py")
    step = fabric.running_step()
    wait_until(lambda: json.loads(fabric.out("why", step, "--json"))["verdict"]["ranks"] == [3])
    groups = section(report(fabric, step), "Errors and stacks").split('<div class="group">')[1:]
    told = [(re.search("<h3>(.*?):", each)[1], *re.findall("<summary>(.*?):", each)) for each in groups]
    assert sorted(told) == [
        ("2 tasks (0-1) on n1", "rank 0-1 on n1"),
        ("task 2 on n2", "rank 2 on n2"),
        ("task 3 on n2", "rank 3 on n2"),
    ]
    fabric.run("scancel", step.partition(".")[0])
    wait_until(lambda: "CANCELLED" in fabric.out("jobs"))
    assert "failed first" not in report(fabric, step) + fabric.out("why", step)
    assert json.loads(fabric.out("why", step, "--json"))["verdict"]["kind"] != "error"


def test_the_order_of_sruns_words_in_a_file_makes_nobody_fail_first(fabric):
    lines = [f"{rank}: step {step}\n" for step in range(9) for rank in range(3)]
    lines += [
        "srun: error: n1: tasks 0-1: Terminated\n",
        "srun: error: n2: task 2: Exited with exit code 1\n",
    ]
    (fabric.cwd / "run.out").write_text("".join(lines))
    headlines = re.findall("<h3>(.*?)</h3>", report(fabric, "run.out"))
    assert [each for each in headlines if "0-1" in each] == ["2 tasks (0-1) on n1: signal 15 (Terminated)"]


def test_a_nan_is_marked_at_its_own_step_and_spikes_stay(fabric):
    special = {7001: 50, 9003: "inf", 12_345: 90}
    losses = (special.get(step, "nan" if step >= 17_777 else 1 / step) for step in range(1, 20_001))
    (fabric.cwd / "run.out").write_text("".join(f"step {n} loss={x}\n" for n, x in enumerate(losses, 1)))
    [line] = plots(page := report(fabric, "run.out"))["loss"]
    assert line["broken"][:2] == [[9003, "inf"], [17_777, "nan"]] and "NaN from step 17777" in page
    assert {(7001, 50), (12_345, 90)} <= {*zip(line["xs"], line["ys"], strict=True)}


def test_a_nan_within_an_epoch_is_told_with_that(fabric):
    lines = (f"epoch {n // 9} step {n % 9}/9 loss={'nan' if n > 20 else 30 - n}\n" for n in range(27))
    (fabric.cwd / "run.out").write_text("".join(lines))
    page = report(fabric, "run.out")
    assert plots(page)["loss"][0]["broken"][0] == [21, "nan"] and "NaN from step 3 of epoch 2" in page


def test_each_failure_of_an_array_is_told_under_its_members_name(fabric):
    (fabric.cwd / "run.py").write_text("import sys\n[int, {}.__getitem__, int, open][int(sys.argv[1])]('7')")
    script = f"srun {sys.executable} run.py $SLURM_ARRAY_TASK_ID"
    fabric.run("sbatch", "--wait", "-a", "0-3", "--wrap", script, check=False)
    page = report(fabric, "1001")
    verdict = text_of(page.partition('class="verdict')[2].partition("</section>")[0])
    assert "1001_[1]: KeyError" in verdict and "1001_[3]: FileNotFoundError" in verdict
    assert re.findall(r'id="blamed-\d">(\w+)', page) == ["KeyError", "FileNotFoundError"]
    groups = section(page, "Errors and stacks")
    assert "step 1001_3.0" in groups and not re.search("100[2-4]", groups)
    assert "<td>1004</td>" in section(page, "Members")


def test_files_have_a_curve_each_and_none_of_the_senders_folders(fabric):
    paths = [fabric.cwd / f"private/lr{n % 3}/{'ab'[n // 3]}.out" for n in range(6)]
    for n, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        error = "Traceback (most recent call last):\nKeyError: 'labels'\n" * (n == 4)
        error += "Traceback (most recent call last):\nOSError: no such shard\n" * (n == 5)
        path.write_text("".join(f"step {step} loss={n}.{step}\n" for step in range(1, 9)) + error)
    page = report(fabric, *paths)
    assert [line["ys"][0] for line in plots(page)["loss"]] == [n + 0.1 for n in range(6)]
    assert "<title>lr0/a.out and 5 more<" in page and re.search(r"lr\d/b.out", page.partition("</h2>")[0])
    assert re.findall(r'"cause">(\w*)', page) == ["", "", "", "", "KeyError", "OSError"]
    assert "private" not in page
    assert "<title>a.out<" in (page := report(fabric, paths[0])) and "private" not in page
    assert "<title>stdin<" in (page := report(fabric, "-", input=b"ready\n")) and "/input" not in page
