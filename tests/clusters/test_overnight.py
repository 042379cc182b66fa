"""The watchdog on a real Slurm."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import BIN, REPO, need, wait_until

pytestmark = pytest.mark.xdist_group("slurm")

RANK = """import os, threading, time
def read_shard(): time.sleep(600)
def all_reduce(): threading.Event().wait()
print("step 1 loss=0.5")
read_shard() if os.environ["SLURM_PROCID"] == "2" else all_reduce()
"""


def as_operator(cluster, *words):
    subprocess.run(["/usr/bin/scontrol", *words], env=cluster.env, check=True, timeout=60)


def events(cluster):
    cluster.await_text("events", b'"event": "end"')
    return [json.loads(line) for line in cluster.read("events").splitlines()]


def test_a_hang_is_named_to_the_hook_requeued_and_explained_afterwards(cluster):
    (cluster.cwd / "rank.py").write_text(RANK)
    (cluster.cwd / "job.sh").write_text(
        "#!/bin/bash\n#SBATCH -N2 --ntasks-per-node 2 --hang-after 4 --on-hang requeue\n"
        "#SBATCH --notify 'cat >>events'\n"
        f"srun {sys.executable} rank.py\n"
    )
    job = cluster.out("sbatch", "--parsable", "job.sh").strip()
    told = events(cluster)
    wait_until(lambda: "PENDING" in cluster.real("squeue", "-h", "-o%T", "-j", job), what="the requeue")
    cluster.real("scancel", job)
    assert [(each["event"], each["verdict"]["ranks"]) for each in told] == [("hang", [2]), ("end", [2])]
    assert told[-1]["state"] == "REQUEUED"
    assert "rank 2 on n2 hangs in read_shard" in cluster.out("why", job)
    assert b"is hung" in cluster.read(f"slurm-{job}.out")
    attempt = json.loads(cluster.out("why", job, "--attempt=0", "--json"))
    assert [each["state"] for each in (attempt, *attempt["steps"])] == ["REQUEUED"] * 3
    page = cluster.out("report", job, "--attempt=0", "-o", "-")
    assert '"badge">REQUEUED' in page and '<details open=""><summary>rank 2 on n2: in read_shard' in page
    assert "1 requeue" in cluster.out("jobs")


def test_a_hung_script_of_an_array_is_told_so_and_requeued_alone(cluster):
    script = "[ $SLURM_ARRAY_TASK_ID = 1 ] && exit; printf '\\rbar'; sleep 600"
    guard = "--hang-after=2", "--on-hang=requeue", "--notify=cat >>events.$SLURM_ARRAY_TASK_ID"
    job = cluster.out("sbatch", "--parsable", "-a1-2", "-oout.%a", *guard, "--wrap", script).strip()
    cluster.await_text("events.2", b'"event": "end"')
    wait_until(lambda: cluster.real("squeue", "-hr", "-o%K", "-j", job).split() == ["2"], what="one requeue")
    cluster.real("scancel", job)
    # Slurm writes its own line to the file, in no set order with ours.
    bar, alarm, action = [line for line in cluster.read("out.2").split(b"\n") if b"slurmstepd" not in line][
        :3
    ]
    assert bar == b"\rbar" and b"is hung" in alarm and action.startswith(b"stepwire: requeueing job")
    assert "is hung" not in cluster.out("logs", f"{job}_2", "--attempt=0", "--stream=stdout")


def test_a_suspended_job_with_one_printing_rank_raises_no_alarm(cluster):
    task = "echo $SLURM_JOB_ID >id; until [ -e go ]; do [ $SLURM_PROCID = 0 ] && echo on; sleep 0.2; done"
    guard = "--hang-after=4", "--on-hang=cancel", "--notify=cat >>events"
    srun = cluster.start("srun", "-N2", *guard, "sh", "-c", task)
    job = cluster.await_text("id").decode().strip()
    as_operator(cluster, "suspend", job)
    # A hung step beside it is the clock: by its alarm, the suspension has lasted twice the limit.
    cluster.run("srun", "--hang-after=8", "--on-hang=cancel", "sleep", "600", check=False)
    as_operator(cluster, "resume", job)
    cluster.touch("go")
    assert srun.wait(60) == 0
    assert [each["event"] for each in events(cluster)] == ["end"]


SOLVER = r"""#include <mpi.h>
#include <unistd.h>
void read_mesh(void) { pause(); }
int main(int count, char **words) {
  int rank, sum;
  MPI_Init(&count, &words); MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (long step = 0;; step++) {
    if (rank && step > 9 && !access("events", F_OK)) read_mesh();
    for (int i = 0; i < 100; i++) MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  }
}
"""


def test_silent_mpi_ranks_live_while_they_exchange_and_are_cancelled_when_one_spins_in_vain(cluster):
    need(shutil.which("mpicc") and shutil.which("eu-stack"), "needs Open MPI and eu-stack")
    (cluster.cwd / "solver.c").write_text(SOLVER)
    subprocess.run(["mpicc", "-g", "-o", "solver", "solver.c"], cwd=cluster.cwd, check=True)
    script = "mpirun --mca oob_tcp_if_include lo --mca btl self,tcp --mca btl_tcp_if_include lo"
    guard = "--hang-after=3", "--on-hang=cancel", "--notify=cat >>events"
    cluster.run("sbatch", "-N2", "-n2", "-oout", *guard, "--wrap", f"{script} --oversubscribe -n 2 ./solver")
    cluster.await_text("out", b"is quiet")
    cluster.await_text("out", b"is hung")
    quiet, hung, *_ = events(cluster)
    assert (quiet["hung"], hung["hung"], hung["verdict"]["kind"]) == (False, True, "hang")
    assert "read_mesh" in json.dumps(hung)


def test_only_a_watchdog_that_may_cancel_takes_a_step_number_to_look_into_a_container(cluster):
    cluster.user = {}  # the look-alike needs root
    cluster.env["PATH"] = f"{BIN}:{REPO}/tests/peers/lookalikes/pyxis:/usr/bin:/bin"
    inside = "srun --container-image=no-python --container-mounts=$PWD:$PWD --hang-after=2"
    script = (
        f"{inside} --notify='cat >>events' sh -c 'echo up; until [ -s events ]; do sleep 0.5; done'\n"
        "srun sh -c 'echo next is $SLURM_STEP_ID'\n"
        f"{inside} --on-hang=cancel sleep 600\n"
    )
    cluster.run("sbatch", "-W", "-oout", "--wrap", script, check=False)
    out = cluster.read("out").decode()
    assert "could not be looked at" in out and "next is 1\n" in out and "cancelling step" in out


def test_foresight_goes_by_a_raised_limit_and_a_steps_own_and_leaves_the_output_alone(cluster):
    loop = "sh -c 'for i in $(seq 3000); do echo step $i/3000; sleep 0.1; done'"

    def submit(name, minutes, srun):
        words = ["--parsable", f"-t{minutes}", f"-o{name}", f"--notify=cat >>{name}.events"]
        job = cluster.out("sbatch", *words, f"--wrap={srun} {loop}").strip()
        cluster.await_text(name, b"step 1/")
        return job

    raised = submit("raised", 1, "srun")
    as_operator(cluster, "update", f"JobId={raised}", "TimeLimit=60")
    own = submit("own", 60, "srun -t1")
    cluster.await_text("own.events", b"}\n")
    (forecast,) = json.loads(cluster.read("own.events"))["forecasts"]
    assert (forecast["step"], forecast["limit"]) == (f"{own}.0", 60) and forecast["needed"] > 300
    assert json.loads(cluster.out("why", raised, "--json"))["forecasts"] == []
    assert not cluster.read("raised.events") and b"run out" not in cluster.read("own")
    cluster.real("scancel", raised, own)
