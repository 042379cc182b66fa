"""Arrays, Slurm's facts and plain sbatch jobs, on a real Slurm."""

import json
import re
import sys

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.xdist_group("slurm")

SWEEP = """
import submitit

def trial(rate):
    return 1 / rate

executor = submitit.SlurmExecutor("trials")
print(executor.map_array(trial, [2, 0, 1])[0].job_id.partition("_")[0])
"""

HANDLES = """
import os, stepwire
from datetime import timedelta

later = dict(hold=True, begin=timedelta(hours=1))
job = stepwire.submit(wrap="true", array=[1, 4, 9], time=2, work_dir="/tmp", **later)
member = stepwire.Job(f"{job.id}_4")
print(job.info().state, [each.array.index for each in job.members()], member.info().time_limit_seconds)
member.cancel()
print(os.popen(f"/usr/bin/squeue -h -j {job.id} -o '%K %Z'").read().strip())
info = stepwire.submit(wrap="true", nodes=3, time=2, output="my.out").wait()
print(info.work_dir == os.getcwdb(), os.path.basename(info.stdout), len(info.nodes), info.time_limit_seconds)
"""


def test_a_submitit_array_with_one_failing_trial(cluster):
    cluster.write("sweep.py", SWEEP)
    array = cluster.bash(f"{sys.executable} sweep.py").stdout.decode().strip()
    cluster.await_job_end(array)
    found = json.loads(cluster.out("why", array, "--json"))
    assert (found["state"], found["array"]["failed"]) == ("FAILED", "1")
    failed, completed = found["array"]["groups"]
    assert "ZeroDivisionError" in failed["cause"] and completed["indexes"] == "0,2"
    cluster.run("forward", array, "-o", "copy.%a")
    assert [b"ZeroDivisionError" in cluster.read(f"copy.{index}") for index in range(3)] == [
        False,
        True,
        False,
    ]


def test_handles_take_slurms_options_and_know_its_facts(cluster):
    said = cluster.out("-c", HANDLES, program=sys.executable).splitlines()
    assert said == ["PENDING [1, 4, 9] 120", "1,9 /tmp", "True b'my.out' 3 120"]


def test_a_plain_array_is_read_from_its_files(cluster):
    script = "echo sample $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID = 0 ] || exit 3"
    array = cluster.real("sbatch", "--parsable", "--array=0-1", "--wrap", script).strip()
    cluster.await_job_end(array)
    assert sorted(cluster.out("logs", "-l", array).splitlines()) == [
        f"{array}_{n}: sample {n}" for n in (0, 1)
    ]
    assert "--array=1\n" in cluster.out("why", array)
    with open(cluster.cwd / f"slurm-{array}_1.out", "a") as log:
        log.write("KeyError: 'lr'\n")
    assert cluster.out("logs", "--errors", array).startswith(f"[{array}_1.")
    assert cluster.run("verify", array, check=False).returncode == 1


def test_why_looks_into_a_plain_job_unless_told_not_to(cluster):
    job = cluster.real(
        "sbatch", "--parsable", "-N2", "--wrap", "srun sh -c 'echo up; exec sleep 600'"
    ).strip()
    wait_until(lambda: cluster.read(f"slurm-{job}.out").count(b"up") == 2)
    said = cluster.out("why", job, "--no-stacks")
    assert "sleeping" not in said and "(wrap)" in said
    groups = json.loads(cluster.out("why", job, "--json"))["groups"]
    sleeping = [task for group in groups if group["activity"] == "sleeping" for task in group["tasks"]]
    assert sorted((task["task"], task["node"]) for task in sleeping) == [(0, "n1"), (1, "n2")]


def test_why_looks_at_the_script_of_a_plain_job_without_steps(cluster):
    job = cluster.real("sbatch", "--parsable", "--wrap", "echo up; exec sleep 600").strip()
    cluster.await_text(f"slurm-{job}.out", b"up")
    wait_until(lambda: re.search(r"batch script on n\d: sleeping", cluster.out("why", job)))


def test_forward_returns_while_an_array_is_queued(cluster):
    script = "echo sample $SLURM_ARRAY_TASK_ID"
    array = cluster.out("sbatch", "--parsable", "--hold", "--array=0-1", "--wrap", script).strip()
    assert b"as they start" in cluster.run("forward", array, "-o", "copy.%a").stderr
    cluster.real("scontrol", "release", array)
    for index in range(2):
        cluster.await_text(f"copy.{index}", b"sample %d\n" % index)


@pytest.mark.parametrize("plain", [False, True])
def test_a_member_that_is_cancelled_in_the_queue_is_offered_for_another_run(cluster, plain):
    submit = cluster.real if plain else cluster.out
    array = submit("sbatch", "--parsable", "--hold", "--array=1-3", "--wrap", "true").strip()
    if plain:
        assert "3 PENDING" in cluster.out("why", array)
    cluster.real("scancel", f"{array}_2")
    cluster.real("scontrol", "release", array)
    cluster.await_job_end(array)
    wait_until(lambda: "2 COMPLETED" in cluster.out("why", array))
    said = cluster.out("why", array)
    assert f"1 CANCELLED: {array}_[2]: it never started\n" in said and "again: --array=2\n" in said


def test_a_running_step_is_not_said_to_take_slurms_path(cluster):
    job = cluster.out("sbatch", "--parsable", "--wrap", "srun sh -c 'echo up; exec sleep 600'").strip()
    wait_until(lambda: "up" in cluster.out("logs", job))
    assert b"own path" not in cluster.run("verify", job, check=False).stdout
