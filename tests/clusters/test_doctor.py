import json

import pytest

pytestmark = pytest.mark.xdist_group("slurm")


def examine(cluster, *flags, **env):
    done = cluster.run("doctor", "--json", *flags, env=env, check=False)
    found = json.loads(done.stdout)
    assert done.returncode == (not found["ok"])
    assert all(each["advice"] for each in found["checks"] if each["status"] in ("warning", "failed"))
    assert not list(cluster.home.rglob("doctor-*"))
    return found["job"], {each["name"]: each["status"] for each in found["checks"] if each["status"] != "ok"}


def test_a_good_site_passes_and_its_job_completes(cluster):
    job, rest = examine(cluster)
    assert rest == {"accounting": "warning"}
    cluster.await_job_end(job)
    assert cluster.real("squeue", "-h", "-t", "all", "-j", job, "-o", "%T %D") == "COMPLETED 2\n"
    assert "22.05" in cluster.out("doctor", "--no-job")


def test_without_a_job_nothing_is_submitted(cluster):
    before = set(cluster.real("squeue", "-h", "-t", "all", "-o", "%i").split())
    job, rest = examine(cluster, "--no-job")
    assert job is None and rest["nodes"] == rest["ports"] == rest["clocks"] == "skipped"
    assert set(cluster.real("squeue", "-h", "-t", "all", "-o", "%i").split()) <= before


def test_each_fault_is_named(cluster):
    assert examine(cluster, STEPWIRE_NODE_PYTHON="/missing")[1]["nodes"] == "failed"
    assert examine(cluster, "--", "-p", "none")[1]["nodes"] == "failed"
    job, rest = examine(cluster, "--timeout=1", "--", "--hold")
    assert rest["nodes"] == "failed"
    cluster.await_job_end(job)
    done = cluster.run("doctor", env={"STEPWIRE_HOME": "/proc/none"}, check=False)
    assert done.returncode == 1 and b"failed  home" in done.stdout
