"""`stepwire diff` on a real Slurm."""

import json

import pytest

from tests.comparing import check_two_runs
from tests.support import wait_until

pytestmark = pytest.mark.xdist_group("slurm")


def test_two_runs_differ_in_what_was_changed_and_in_nothing_else(cluster):
    check_two_runs(cluster)


def test_lone_steps_and_wrapped_scripts_are_recorded(cluster):
    for word in ("one", "two"):
        cluster.run("srun", "printenv", "WORD", env={"WORD": word})
    wait_until(lambda: "WORD  one -> two" in cluster.out("diff"))
    for word in ("one", "two"):
        cluster.write("job.py", f"#!/usr/bin/python3\nprint('{word}')\n")
        cluster.run("sbatch", "-W", "job.py", word)
    changes = json.loads(cluster.out("diff", "--json"))["changes"]
    assert {"print('two')", "two"} <= {each["after"] for each in changes}


def test_a_plain_job_is_compared_by_its_lines(cluster):
    first = cluster.real("sbatch", "--parsable", "-Jfit", "-t5", "--wrap", "echo fine").strip()
    cluster.await_job_end(first)
    second = cluster.out("sbatch", "--parsable", "-W", "-Jfit", "--wrap", "echo odd").strip()
    found = json.loads(cluster.out("diff", second, "--json"))
    assert (found["only_a"][0]["text"], found["only_b"][0]["text"]) == ("fine", "odd")
    assert found["notes"][0].startswith(f"job {first} ran without Stepwire")
