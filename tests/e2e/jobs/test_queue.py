"""The job layer and the commands that list and steer it, on a real fabric."""

import os
import signal

import pytest

from tests.e2e.jobs.batch import final_state, submit
from tests.support import alive, wait_until

HOLD = "until [ -e go ]; do sleep 0.02; done"


def queue(fabric, *flags):
    return sorted(fabric.out("squeue", "-h", "-r", "-o", "%i %T %r", *flags).splitlines())


def test_dependencies(cluster):
    first = submit(cluster, f"{HOLD}; exit 3")
    kinds = ("afterok", "afternotok", "afterany")
    jobs = [submit(cluster, f"touch {kind}", f"-d {kind}:{first}") for kind in kinds]
    assert queue(cluster) == [f"{first} RUNNING None", *(f"{job} PENDING Dependency" for job in jobs)]
    cluster.touch("go")
    assert final_state(cluster, first) == "FAILED|3:0"
    wait_until(lambda: queue(cluster) == [f"{jobs[0]} PENDING DependencyNeverSatisfied"])
    assert [(cluster.cwd / kind).exists() for kind in kinds] == [False, True, True]


def test_an_array_keeps_to_its_throttle_and_single_tasks_can_be_cancelled(cluster):
    job = submit(cluster, f"echo $SLURM_ARRAY_TASK_ID; {HOLD}", "--array=1-7:2%2 -o %a.out")
    assert queue(cluster) == [
        *(f"{job}_{index} RUNNING None" for index in (1, 3)),
        *(f"{job}_{index} PENDING JobArrayTaskLimit" for index in (5, 7)),
    ]
    cluster.run("scancel", f"{job}_5")
    cluster.touch("go")
    states = [row[:9] for row in final_state(cluster, job).splitlines()]
    assert states == ["COMPLETED", "COMPLETED", "CANCELLED", "COMPLETED"]
    assert [cluster.read(f"{index}.out") for index in (1, 5, 7)] == [b"1\n", b"", b"7\n"]


def test_the_listings_agree_on_a_job(cluster):
    job = submit(cluster, f"srun -J inner sh -c 'echo up; {HOLD}'", "-J outer -N2 -c8 -o out")
    waiting = submit(cluster, "true")
    cluster.await_text("out", b"up\nup\n")
    assert queue(cluster, "-t", "PD") == [f"{waiting} PENDING Resources"]
    assert cluster.out("squeue", "-h", "-j", job, "-o", "%j %D %C %N") == "outer 2 16 n[1-2]\n"
    assert f"{job}.0 inner" in cluster.out("squeue", "-hs", "-o", "%i %j")
    assert cluster.out("sinfo", "-h", "-o", "%T %N %C") == "allocated n[1-2] 16/0/0/16\n"
    assert {"JobState=RUNNING", f"WorkDir={cluster.cwd}", f"StdOut={cluster.cwd}/out"} <= set(
        cluster.out("scontrol", "show", "job", job).split()
    )
    assert "CPUAlloc=8" in cluster.out("scontrol", "show", "node", "n2", "-o")
    assert "Tasks=2" in cluster.out("scontrol", "show", "step", f"{job}.0")
    cluster.run("scancel", f"{job}.0")
    assert final_state(cluster, waiting) == "COMPLETED|0:0"
    rows = cluster.out("sacct", "-nP", "-j", job, "-o", "JobID,State").splitlines()
    assert [row.split()[0] for row in rows] == [f"{job}|FAILED", f"{job}.batch|FAILED", f"{job}.0|CANCELLED"]


@pytest.mark.parametrize(
    "flags, reached", [([], {"step"}), (["-b"], {"script"}), (["-f"], {"script", "step"})]
)
def test_whom_a_signal_reaches(cluster, flags, reached):
    listen = 'listen() { trap "echo $1" USR1; touch $1; until [ -e go ]; do sleep 0.02 & wait $!; done; }'
    script = f"{listen}; export -f listen; srun bash -c 'listen step' & listen script; wait"
    job = submit(cluster, script, "-o out")
    wait_until(lambda: (cluster.cwd / "step").exists() and (cluster.cwd / "script").exists())
    cluster.run("scancel", "-s", "USR1", *flags, job)
    wait_until(lambda: reached <= set(cluster.read("out").decode().split()))
    cluster.touch("go")
    final_state(cluster, job)
    assert {"script", "step"} & set(cluster.read("out").decode().split()) == reached


@pytest.mark.parametrize("ending", ["cancel", "script ends"])
def test_no_process_outlives_its_job(cluster, ending):
    escape = "(setsid sh -c 'echo $$ >>pids; exec env -i sleep 600' >/dev/null 2>&1 &)"
    script = f"escape() {{ {escape}; }}; export -f escape; escape; srun bash -c 'escape; sleep 600' & {HOLD}"
    job = submit(cluster, script, "-N2")
    wait_until(lambda: cluster.read("pids").count(b"\n") == 3)
    cluster.run("scancel", job) if ending == "cancel" else cluster.touch("go")
    final_state(cluster, job)
    assert not any(alive(int(pid)) for pid in cluster.read("pids").split())


def test_the_queue_survives_a_killed_controller(cluster):
    running = submit(
        cluster, f"echo before; srun sh -c 'echo in; {HOLD}; echo out'; srun echo next", "-o out"
    )
    waiting = submit(cluster, "echo ran", f"-d afterok:{running} -o second")
    cluster.await_text("out", b"in\n")
    before = queue(cluster)
    os.kill(*cluster.pids("controller"), signal.SIGKILL)
    wait_until(lambda: queue(cluster) == before)
    cluster.touch("go")
    assert final_state(cluster, waiting) == "COMPLETED|0:0"
    assert [line for line in cluster.read("out").split(b"\n") if b"srun:" not in line] == [
        *b"before in out next".split(),
        b"",
    ]
    assert cluster.read("second") == b"ran\n"
    assert int(submit(cluster, "true")) > int(waiting)


@pytest.mark.parametrize(
    "mark, newline", [(b"", b"\r\n"), (b"\xef\xbb\xbf", b"\n"), (b"\xef\xbb\xbf\r\n", b"\r\n")]
)
def test_scripts_and_host_files_from_other_editors(cluster, mark, newline):
    def save(name, *lines):
        (cluster.cwd / name).write_bytes(mark + b"".join(line + newline for line in lines))

    save("hosts", b"n2", b"", b"# spare")
    save("job.sh", b"#!/bin/bash", b"", b"#SBATCH -o out", b"#SBATCH -F hosts", b"echo $SLURM_NODELIST")
    cluster.run("sbatch", "--wait", "job.sh")
    assert cluster.read("out") == b"n2\n"
    assert cluster.out("srun", "-w", "./hosts", "printenv", "SLURMD_NODENAME") == "n2\n"
