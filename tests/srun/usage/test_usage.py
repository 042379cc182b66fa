import json
import random

import pytest

import stepwire
from stepwire.daemons.node.usage.history import extend
from stepwire.daemons.node.usage.sampler import request_in
from stepwire.daemons.slurm.says.accounts import accounts_in
from stepwire.schemas.usage import NodePoint, NodeUsage, RankPoint, RankSeries, Request
from stepwire.srun.usage.figures import cores_per_task
from stepwire.srun.usage.flags import Need, flags_for
from stepwire.srun.usage.history import StepUsage, add_node
from stepwire.srun.usage.jobs import _from_accounts
from stepwire.srun.usage.memory import growths
from stepwire.srun.usage.types import Usage
from tests.support import wait_until

GIB = 1 << 20
"""In KiB."""


def step_with(*curves, seconds=3600):
    """A curve gives a rank's GiB at each time."""
    usage = NodeUsage(
        ms=seconds * 1000, limit_kib=64 * GIB, ranks=[RankSeries(task=n) for n in range(len(curves))]
    )
    for time in range(2, seconds + 1, 2):
        sizes = [int(curve(time) * GIB) for curve in curves]
        extend(usage.points, NodePoint(time * 1000, sum(sizes), 64 * GIB), 48)
        for rank, size in zip(usage.ranks, sizes, strict=True):
            extend(rank.points, RankPoint(time * 1000, size), 48)
    add_node(step := StepUsage(), "n1", seconds * 10**9, usage)
    return step


def loaded(time):
    return min(8, time / 5)


@pytest.mark.parametrize("start", [0, 600, 3000])
@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_leak_gives_its_rank_its_start_and_its_rate(start, noise):
    r, per_second = random.Random(start), 40 / (3600 - start)
    leak = lambda time: loaded(time) + max(0, time - start) * per_second + noise * r.random()  # noqa: E731
    (growth,) = growths(step_with(loaded, leak))
    assert [rank.number for rank in growth.ranks] == [1] and growth.goes_on
    assert growth.bytes_per_second == pytest.approx(per_second * 2**30, rel=0.15)
    assert growth.start_ms / 1000 == pytest.approx(start, abs=(3600 - start) * 0.15)
    assert "rank 1 grew" in growth.words(400) and "from step 400" in growth.words(400)


def test_a_leak_is_known_after_the_job_has_lingered_at_its_limit():
    (growth,) = growths(step_with(lambda time: min(63.5, time / 30)))
    assert growth.bytes_per_second == pytest.approx(2**30 / 30, rel=0.1) and growth.held_ms == 3_600_000


@pytest.mark.parametrize(
    "curve",
    [
        loaded,
        lambda time: 8 + time % 200 / 10,
        lambda time: 8 + 20 * (time > 1800),
        lambda time: 30 - time / 200,
    ],
    ids=["level", "sawtooth", "one jump", "falling"],
)
def test_no_growth_goes_on_in(curve):
    assert not [each for each in growths(step_with(curve)) if each.goes_on]


@pytest.mark.parametrize(
    "need, flags",
    [
        (
            dict(memory_kib=10 * GIB, cpus_per_task=3, gpus=1, seconds=7200, is_whole=True),
            "--mem=13G --cpus-per-task=3 --gpus-per-node=1 --time=2:30:00",
        ),
        (dict(memory_kib=10 * GIB, cpus_per_task=3, gpus=1, seconds=60), "--mem=64G --cpus-per-task=8"),
        (dict(memory_kib=64 * GIB, ran_out_of_memory=True), "--mem=128G --cpus-per-task=8"),
    ],
    ids=["completed", "failed early", "out of memory"],
)
def test_flags(need, flags):
    assert " ".join(flags_for(Need(given=Request(64 * GIB, 0, 16, 8, 4), **need))) == flags


def test_a_job_that_failed_early_is_not_told_to_ask_for_less_than_it_had():
    assert flags_for(Need(memory_kib=GIB, cpus_per_task=2, had_cpus_per_task=8)) == []
    assert flags_for(Need(cpus_per_task=4, had_cpus_per_task=2)) == ["--cpus-per-task=4"]


@pytest.mark.parametrize("tasks, cpus", [(b"", 8), (b"8", 1), (b"2(x3),1", 4)])
def test_what_a_script_uses_itself_is_shared_out_among_the_tasks(tasks, cpus):
    given = {b"SLURM_TASKS_PER_NODE": tasks or b"64", b"SLURM_NTASKS": b"8" if tasks else b""}
    script = RankSeries(task=0, points=[RankPoint(ms, GIB, 0, ms * 8) for ms in range(0, 60_000, 2000)])
    usage = NodeUsage(request=request_in(given, is_script=True), ranks=[script])
    add_node(step := StepUsage(), "n1", 0, usage)
    assert cores_per_task(step) == cpus


def test_memory_by_the_cpu_makes_up_for_fewer_cpus():
    need = Need(given=Request(32 * GIB, 2 * GIB, 16, 8), memory_kib=16 * GIB, cpus_per_task=2, is_whole=True)
    assert flags_for(need) == ["--mem-per-cpu=5G", "--cpus-per-task=2"]


def test_sacct_and_sstat_together():
    sacct = (
        "7_2||||||||||20|billing=4,cpu=4,node=2|00:00:00|cpu=4,mem=1400M,node=2\n"
        "7_2.extern|2|0|0|n1|00:00:00|0|0|energy=0||20|cpu=4,node=2|00:00:00|\n"
        "7_2.0|4|187920384|3|n2|00:00:01|0.03M|0|mem=500637696|gres/gpumem=2G|9|cpu=4,node=2|1-00:00:04|\n"
        "7_2.1|4|||||||||11|cpu=4,node=2|00:00:00|\n"
    )
    first, second = accounts_in(sacct, "9.1|4|1024K|1|n1|01:02.500|0|0|mem=4096K|\n")
    assert (first.task, first.node, first.peak_kib, first.node_kib) == (3, "n2", 183516, 367032)
    assert (first.cpu_seconds, first.gpu_kib, first.given.memory_kib) == (21601, 2 * GIB, 700 * 1024)
    assert (second.step, second.peak_kib, second.cpu_seconds, second.seconds) == ("1", 1024, 62.5, 11)


@pytest.mark.parametrize(
    "step, seconds, flags",
    [
        ("0", 100, ["--mem=200M", "--cpus-per-task=3"]),
        ("0", 5, ["--cpus-per-task=3"]),
        ("batch", 100, ["--mem=200M"]),
    ],
    ids=["a step", "between two samples", "a script for an unknown number of tasks"],
)
def test_flags_from_accounts(step, seconds, flags):
    cpu = f"{seconds * 2 // 60:02}:{seconds * 2 % 60:02}"
    accounts = accounts_in(f"7.{step}|1|4M|0|n1||0|0|||{seconds}|cpu=8,node=1|{cpu}|\n")
    need = _from_accounts(Usage(job="7", state="COMPLETED"), accounts)
    need.is_whole = True
    assert flags_for(need) == flags


PROGRAM = """
import os, sys, time
rank = int(os.environ["SLURM_PROCID"])
kept = b"x" * (rank * 80 << 20)
while time.process_time() < rank: pass
while not os.path.exists("seen"): time.sleep(0.05)
"""


def test_the_command_and_the_api_give_each_ranks_figures(inside):
    step = stepwire.run(["python3", "-c", PROGRAM], ntasks=2, nodes=2)
    wait_until(
        lambda: (
            [
                len(each.history) > 2 and each.memory_peak_bytes > each.rank << 26
                for each in stepwire.usage().ranks
            ]
            == [True] * 2
        )
    )
    inside.touch("seen")
    step.wait()
    small, large = json.loads(inside.out("usage", "--json"))["ranks"]
    assert (small["rank"], small["node"], large["rank"], large["node"]) == (0, "n1", 1, "n2")
    assert 75 < (large["memory_peak_bytes"] - small["memory_peak_bytes"]) / 2**20 < 85
    assert small["cpu_seconds"] < 0.8 and 0.98 <= large["cpu_seconds"] < 2
    shown = inside.out("usage")
    assert "memory in MiB" in shown and shown.splitlines()[-1].startswith("next time: --mem=")


def test_a_log_file_is_refused(fabric):
    fabric.touch("a.log")
    done = fabric.run("usage", "./a.log", check=False)
    assert done.returncode and b"name the job by its id" in done.stderr


def test_an_array_gets_flags_that_fit_its_largest_member(inside):
    program = PROGRAM.replace("SLURM_PROCID", "SLURM_ARRAY_TASK_ID").replace("80 <<", "200 <<")
    (inside.cwd / "fit.py").write_text(program)
    job = inside.out("sbatch", "--parsable", "-a0-1", "--mem=1G", "--wrap=srun python3 fit.py").strip()
    wait_until(lambda: [each.memory_peak_bytes > 200 << 20 for each in stepwire.usage(job).ranks] == [0, 1])
    running = stepwire.usage(job)
    assert not any(flag.startswith("--time") for flag in running.advice)
    assert "not every member has completed" in running.notes[0]
    inside.touch("seen")
    stepwire.wait(job)
    whole, small, large = (stepwire.usage(job + task) for task in ("", "_0", "_1"))
    assert [each.step for each in whole.ranks] == [f"{job}_0.0", f"{job}_1.0"]
    assert (whole.job, whole.state) == (job, "COMPLETED")
    assert whole.advice[0] == large.advice[0] != small.advice[0] and whole.advice[-1].startswith("--time=")
