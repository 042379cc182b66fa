"""The examples of jobs, run as a user would."""

import importlib.util
import re
import shutil
import subprocess

from tests.docs.pages import check_one
from tests.support import BIN, REPO, need


def example(fabric, name):
    return fabric.out(program=str(REPO / "examples" / name / "run.sh"), timeout=170)


def test_sixteen_service_steps_write_to_the_jobs_file_live(fabric):
    shown = example(fabric, "service_steps")
    assert "The job is RUNNING, and 16 services have written" in shown
    assert len(shown.splitlines()) <= 24
    (log,) = fabric.cwd.glob("services-*.log")
    lines = log.read_text().splitlines()
    assert sorted(lines[:32]) == sorted(
        f"n{node}: {text}" for node in range(1, 17) for text in ("service is up", "no work yet")
    )
    assert lines[32] == "stopping 16 services"
    assert re.search(r"\*\*\* JOB \d+ ON n1 CANCELLED", lines[-1])


def test_stacks_name_the_task_that_is_deadlocked(fabric):
    need((BIN / "py-spy").exists(), "py-spy is not installed")
    shown = example(fabric, "deadlock")
    need("not permitted" not in shown, "py-spy may not read other processes here")
    verdict, groups = shown.split("\nstep ")
    assert re.match(r"rank 5 on \S+ hangs in refill_cache \(train.py:", verdict)
    _, odd, rest = re.split(r"\n(?=[* ] \S)", groups)
    assert odd.startswith("* task 5 on ")
    assert "in refill_cache (train.py:" in odd
    assert rest.startswith("  7 tasks (0-4,6-7)")
    assert "in barrier (train.py:" in rest


def test_ray_actors_and_a_crash_reach_the_output_file_while_the_job_runs(fabric):
    need(importlib.util.find_spec("ray"), "Ray is not installed")
    isolate = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]
    tools = shutil.which("unshare") and shutil.which("ip", path=f"{fabric.env['PATH']}:/usr/sbin:/sbin")
    need(tools and subprocess.run(isolate).returncode == 0, "Ray runs only in namespaces of its own")
    shown = example(fabric, "ray_cluster")
    check_one("guides/ray.md", shown)
    assert shown.startswith("The job is RUNNING")
    assert re.search(r"Simulator\[\d+\]\.err: Fatal Python error: Segmentation fault", shown)
    assert shown.endswith("The job is COMPLETED.\n")
    (log,) = fabric.cwd.glob("slurm_out/actor_*_0.log")
    text = log.read_text()
    for actor, node in (("Learner", "n1"), ("Simulator", "n2")):
        pattern = rf"^{node}:{actor}\[\d+\]: {actor.lower()} step (\d) on {node}$"
        assert re.findall(pattern, text, re.MULTILINE) == ["0", "1", "2"]
        assert text.count(f"{actor.lower()} step") == 3
    assert not re.search(":(actor_name|task_name|job_id):", text)
