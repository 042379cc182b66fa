"""`stepwire wait` on a real Slurm: plain jobs, requeues, and the calls that it makes."""

import json
import subprocess

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.xdist_group("slurm")

HOLD = "until [ -e go ]; do sleep 0.2; done"


def plain(cluster, script, *options):
    return cluster.real("sbatch", "--parsable", *options, "--wrap", script).strip()


def told(process):
    data = json.loads(process.communicate(timeout=120)[0])
    return process.returncode, data["event"], data


def with_squeue(cluster, text):
    return {
        "PATH": f"{cluster.write('bin/squeue', '#!/bin/sh' + chr(10) + text).parent}:{cluster.env['PATH']}"
    }


def test_plain_jobs_are_judged_by_their_files_without_a_step_and_with_few_calls(cluster):
    counted = with_squeue(cluster, 'echo "$@" >>calls; exec /usr/bin/squeue "$@"')
    task = "[ $SLURM_PROCID = 1 ] && echo ValueError: bad >&2 && exit 3; exec sleep 600"
    stranded = plain(cluster, f"srun sh -c '{task}'", "-n2")
    recovered = plain(cluster, f"srun false; srun sh -c '{HOLD}'", "-n2")
    beating = plain(
        cluster, "until [ -e go ]; do echo still waiting; sleep 0.5; done; srun printenv SLURM_STEP_ID"
    )
    array = plain(cluster, f"[ $SLURM_ARRAY_TASK_ID = 2 ] && exit 5; {HOLD}", "-a1-3")
    targets = [stranded], [beating, "--hang-after=3"], [array], [recovered]
    failed, silent, member, patient = (
        cluster.start("wait", "--json", *each, env=counted) for each in targets
    )
    code, event, data = told(silent)
    assert (code, event, data["hung"]) == (3, "hang", False) and "output file alone" in data["text"]
    code, event, data = told(failed)
    assert (code, event, data["verdict"]["ranks"]) == (3, "failure", [1])
    code, event, data = told(member)
    assert (code, event, data["id"]) == (3, "failure", f"{array}_2")
    assert patient.poll() is None and len(cluster.read("calls").splitlines()) <= 16
    cluster.touch("go")
    cluster.await_text(f"slurm-{beating}.out", b"waiting\n0\n")


def test_the_verdict_on_an_array_has_the_member_that_started_last(cluster):
    script = "[ $SLURM_ARRAY_TASK_ID = 1 ] && exec sleep 2; echo ValueError: late >&2; exit 1"
    job = cluster.out("sbatch", "--parsable", "-a1-2%1", "--wrap", script).strip()
    code, event, data = told(cluster.start("wait", "--json", job))
    assert (code, event, data["array"]["failed"], data["verdict"]["cause"]) == (
        1,
        "end",
        "2",
        "ValueError: late",
    )


def test_a_job_that_can_never_start_is_trouble(cluster):
    job = plain(cluster, "true", f"-dafterok:{plain(cluster, 'false')}")
    code, event, data = told(cluster.start("wait", "--json", job))
    assert (code, event, data["state"]) == (3, "failure", "PENDING") and "never start" in data["text"]


def test_a_requeue_is_no_end(cluster):
    script = '[ "$SLURM_RESTART_COUNT" ] && exit; echo up; sleep 600'
    job = cluster.out("sbatch", "--parsable", "-oout", "--wrap", script).strip()
    waiting = cluster.start("wait", "--json", job)
    cluster.await_text("out", b"up")
    cluster.real("scontrol", "requeue", job)
    wait_until(lambda: "PENDING" in cluster.real("squeue", "-h", "-o%T", "-j", job), what="the requeue")
    assert told(cluster.start("wait", "--json", "--timeout=1", job))[:2] == (124, "timeout")
    subprocess.run(
        ["/usr/bin/scontrol", "update", f"JobId={job}", "StartTime=now"], env=cluster.env, check=True
    )
    assert told(waiting)[:2] == (0, "end")


def test_the_timeout_holds_while_the_controller_hangs(cluster):
    job = plain(cluster, HOLD)
    hanging = with_squeue(cluster, "exec sleep 600")
    code, event, data = told(cluster.start("wait", "--json", "--timeout=0.5", job, env=hanging))
    assert (code, event, data["id"]) == (124, "timeout", job) and "could not be looked at" in data["text"]
    wait_until(lambda: not [each for each in cluster.processes() if each.cmdline() == ["sleep", "600"]])
