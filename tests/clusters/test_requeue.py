"""--on-failure requeue on a real Slurm."""

import importlib.util
import itertools
import json
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import REPO, need, wait_until

pytestmark = pytest.mark.xdist_group("slurm")

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
# The first node that it meets is broken. The lock is held for as long as any process of an attempt lives.
JOB = f"""#!/bin/bash
#STEPWIRE --on-failure requeue
cd "${{1:-$SLURM_ARRAY_TASK_ID}}"; echo $PPID >parent
exec 8>lock; flock -n 8 || touch twice
echo "${{SLURM_RESTART_COUNT:-0}} $SLURMD_NODENAME" >>attempts
[ -e bad ] || echo $SLURMD_NODENAME >bad
[ $SLURMD_NODENAME != $(cat bad) ] || {{ echo "{ECC}" >&2; exit 1; }}
"""
# It stands between an errand and Slurm, and disturbs the job once, at the point that the job's name gives.
SCONTROL = """#!/bin/bash
cd "$SLURM_SUBMIT_DIR/$SLURM_JOB_NAME" 2>/dev/null || exec /usr/bin/scontrol "$@"
above() { echo $(ps -o ppid= -p $1); }
disturb() {
    [[ $SLURM_JOB_NAME == $1-$2-* ]] && mkdir disturbed 2>/dev/null || return 0
    errand=$PPID; collector=$(above $errand); keeper=$(above $collector); parent=$(cat parent); scontrol=$$
    follower=$(ps -o pid=,args= --ppid $keeper | awk '/script/ { print $1 }')
    all="$errand $collector $keeper $follower $parent $scontrol"; victim=${SLURM_JOB_NAME##*-}
    if [[ $victim == scancel ]]; then /usr/bin/scancel $SLURM_JOB_ID; return; fi
    [[ ${!victim} ]] && echo ${!victim} >killed && kill -KILL ${!victim}
}
disturb before $1; /usr/bin/scontrol "$@"; code=$?; disturb after $1; exit $code
"""
POINTS = ("before-show", "before-requeue", "after-requeue", "after-update")
VICTIMS = ("scontrol", "errand", "collector", "keeper", "follower", "parent", "all")


def run_to_their_ends(cluster):
    """Spares requeued jobs most of Slurm's two minutes."""
    pending = {}

    def ends():
        rows = [row.split() for row in cluster.real("squeue", "-hr", "-o%i %T %Q %r").splitlines()]
        assert not [row for row in rows if row[2] == "0" or "Held" in row[3]]
        for job in (row[0] for row in rows if row[1] == "PENDING" and row[3] == "BeginTime"):
            if time.monotonic() - pending.setdefault(job, time.monotonic()) > 2:  # its credential is revoked
                subprocess.run(["/usr/bin/scontrol", "update", f"job={job}", "start=now"], env=cluster.env)
                del pending[job]
        return not rows

    wait_until(ends, 240, "an empty queue")


def shown(cluster, job):
    return dict(word.partition("=")[::2] for word in cluster.real("scontrol", "show", "job", job).split())


def submit(cluster, name, *options, **more):
    (cluster.cwd / name).mkdir()
    (cluster.cwd / name).chmod(0o777)
    words = "sbatch", "--parsable", f"-J{name}", f"-o{name}/out", *options, "job.sh", name
    return cluster.out(*words, **more).strip()


@pytest.mark.timeout(400)
def test_no_death_of_ours_leaves_a_job_held_lost_or_running_twice(cluster):
    cluster.write("job.sh", JOB)
    env = {"PATH": f"{cluster.write('bin/scontrol', SCONTROL).parent}:{cluster.env['PATH']}"}
    names = [*map("-".join, itertools.product(POINTS, VICTIMS)), "before-requeue-scancel"]
    jobs = {name: submit(cluster, name, "-c4", env=env) for name in names}
    run_to_their_ends(cluster)
    for name, job in jobs.items():
        state = shown(cluster, job)["JobState"]
        attempts = [line.split()[0] for line in cluster.read(f"{name}/attempts").decode().splitlines()]
        assert not (cluster.cwd / name / "twice").exists(), name
        assert name.endswith("scancel") or cluster.read(f"{name}/killed"), name
        if name.endswith("scancel"):
            allowed = [("CANCELLED", 1)]
        elif not name.endswith(("parent", "all")) or name.startswith("after-update"):
            allowed = [("COMPLETED", 2)]
        else:  # Slurm ends a job with its script's parent, and so the errand, wherever that is
            allowed = [("COMPLETED", 2), ("COMPLETED", 3)] + [("FAILED", 1)] * name.startswith("before")
        assert (state, len(attempts)) in allowed, (name, cluster.read(f"{name}/out"))
        assert attempts == list(map(str, range(len(attempts)))), name


def test_exclusions_are_kept_and_never_leave_a_job_without_nodes(cluster):
    cluster.write("job.sh", JOB)
    for index in "01":
        (cluster.cwd / index).mkdir()
        (cluster.cwd / index).chmod(0o777)
    cluster.write("0/bad", "none")
    array = cluster.out("sbatch", "--parsable", "-a0-1", "job.sh").strip()
    kept = submit(cluster, "kept", "-xn1,n4")
    follower = cluster.out("sbatch", "--parsable", f"-dafterok:{kept}", "--wrap=true").strip()
    needed = submit(cluster, "needed", "-N3", "-xn4", "--max-requeues=1")
    forbidden = submit(cluster, "forbidden", "--no-requeue")
    run_to_their_ends(cluster)
    found = [shown(cluster, job) for job in (f"{array}_0", f"{array}_1", kept, follower, needed, forbidden)]
    assert [(each["JobState"], each["Restarts"]) for each in found] == [
        *[("COMPLETED", restarts) for restarts in "0110"],
        ("FAILED", "1"),
        ("FAILED", "0"),
    ]
    assert found[2]["ExcNodeList"] in ("n[1-2,4]", "n[1,3-4]") and found[4]["ExcNodeList"] == "n4"
    story = json.loads(cluster.out("why", needed, "--json"))["story"]
    assert "n1 is not left out, since the job could never run" in story[0]["response"]
    assert f"{array}_1, attempt 0: requeued without n" in cluster.out("why", array)
    assert ECC in cluster.out("logs", kept, "--attempt=0", stderr=subprocess.STDOUT)
    assert b"is not requeued, as --no-requeue" in cluster.read("forbidden/out")


def test_a_node_is_left_out_where_jobs_may_submit_none(cluster):
    cluster.write("job.sh", JOB)
    refusing = '#!/bin/sh\n[ $1 != --test-only ] && exec /usr/bin/sbatch "$@"; echo denied >&2; exit 1'
    env = {"PATH": f"{cluster.write('bin/sbatch', refusing).parent}:{cluster.env['PATH']}"}
    spare = submit(cluster, "spare", "-N3", env=env)
    needed = submit(cluster, "needed", "-N3", "-xn4", "--max-requeues=1", env=env)
    run_to_their_ends(cluster)
    found = [shown(cluster, job) for job in (spare, needed)]
    assert [(each["JobState"], each["Restarts"]) for each in found] == [("COMPLETED", "1"), ("FAILED", "1")]
    assert [each["ExcNodeList"] for each in found] == [cluster.read("spare/bad").decode().strip(), "n4"]


@pytest.mark.parametrize("trouble", ["BROKEN_NODE", "BUG"])
def test_pytorch_goes_on_without_a_broken_node_and_stops_at_a_bug(cluster, trouble):
    need(importlib.util.find_spec("torch"), "needs PyTorch: pip install torch")
    for name in ("job.sh", "train.py"):
        cluster.write(name, (REPO / "examples/broken_node" / name).read_text())
    env = {trouble: "n2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    job = cluster.out("sbatch", "--parsable", "job.sh", "train.py", env=env).strip()
    run_to_their_ends(cluster)
    story = json.loads(cluster.out("why", job, "--json"))["story"]
    told = [(each["state"], each["fault"], each["excluded"], each["reach"]["step"]) for each in story]
    if trouble == "BUG":
        assert told == [("FAILED", "code", [], 11)]
    else:
        assert told == [("REQUEUED", "node", ["n2"], 11), ("COMPLETED", None, [], 30)]
        assert cluster.out("logs", job, "--stream=stdout", "--grep=^step").count("\n") == 20


def test_the_story_tells_of_an_attempt_that_went_down_with_all_our_processes(cluster):
    script = '[ "$SLURM_RESTART_COUNT" ] || srun sh -c "echo up; sleep 600"'
    job = cluster.out("sbatch", "--parsable", "-wn2", "--wrap", script).strip()
    wait_until(lambda: b"up" in cluster.run("logs", job, check=False).stdout)
    processes = cluster.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another end
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    cluster.await_job_end(job)
    cluster.real("scontrol", "requeue", job)
    run_to_their_ends(cluster)
    first, second = json.loads(cluster.out("why", job, "--json"))["story"]
    assert first["ending"] == "its journal breaks off, as when its node n2 goes down" and not second["ending"]


def test_a_site_that_requeues_nothing_by_default(cluster):
    """`sbatch --no-requeue` comes first, and so stands in for JobRequeue=0."""
    site = cluster.write("bin/sbatch", '#!/bin/sh\nexec /usr/bin/sbatch --no-requeue "$@"\n').parent
    env = {"PATH": f"{site}:{cluster.env['PATH']}"}
    options = [[], ["--on-failure=requeue"], ["--on-failure=requeue", "--no-requeue"]]
    jobs = [cluster.out("sbatch", "--parsable", *each, "--wrap=true", env=env).strip() for each in options]
    assert [shown(cluster, job)["Requeue"] for job in jobs] == ["0", "1", "0"]
