"""Libraries that were written for Slurm, unchanged."""

import importlib.util

from tests.e2e.jobs.batch import final_state
from tests.support import need

SIMPLE_SLURM = """
import datetime
from simple_slurm import Slurm

slurm = Slurm(array=range(3, 6), job_name="simple", cpus_per_task=2, mem="1G",
              time=datetime.timedelta(days=1, hours=2), output=f"{Slurm.JOB_ARRAY_ID}.out")
first = slurm.sbatch(f"echo task {Slurm.SLURM_ARRAY_TASK_ID}; until [ -e go ]; do sleep 0.05; done")
second = Slurm(job_name="held", dependency={"afterok": first}).sbatch("true")
open("go", "w").close()
third = Slurm(job_name="endless").sbatch("sleep 600")
print(first, second, third)
"""

SIMPLE_SLURM_CANCEL = """
import sys
from simple_slurm import Slurm

slurm = Slurm()
slurm.squeue.update_squeue()
assert slurm.squeue.jobs[int(sys.argv[1])]["NAME"] == "endless"
slurm.scancel.cancel_job(int(sys.argv[1]))
"""

SUBMITIT = """
import os, subprocess, time
import submitit

def square(x):
    print("squaring", x)
    return x * x

class Resumable:
    def __call__(self, resumed=False):
        if not resumed:
            open("started", "w").close()
            time.sleep(600)
        return os.environ["SLURM_RESTART_COUNT"]

    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(self, True)

executor = submitit.AutoExecutor(folder="logs/%j")
assert executor.cluster == "slurm"
executor.update_parameters(timeout_min=60, slurm_array_parallelism=2, mem_gb=1)
squares = executor.map_array(square, [2, 3, 4])
failing = executor.submit(lambda: 1 / 0)
resumable = executor.submit(Resumable())

print([job.result() for job in squares], "squaring 3" in squares[1].stdout())
print("ZeroDivisionError" in str(failing.exception()))
while not os.path.exists("started"):
    time.sleep(0.05)
subprocess.run(["scancel", resumable.job_id, "--signal", "USR2"], check=True)
print(resumable.result())
while failing.get_info(mode="force")["State"] in ("RUNNING", "COMPLETING"):
    time.sleep(0.1)
print(failing.state)
"""


def python(fabric, module, program, *args):
    need(importlib.util.find_spec(module), f"{module} is not installed")
    (fabric.cwd / "client.py").write_text(program)
    return fabric.bash(f"python client.py {' '.join(args)}").stdout.decode().splitlines()


def test_simple_slurm(cluster):
    _, second, third = python(cluster, "simple_slurm", SIMPLE_SLURM)[-1].split()
    assert final_state(cluster, second) == "COMPLETED|0:0"
    assert [cluster.read(f"{index}.out") for index in (3, 4, 5)] == [b"task 3\n", b"task 4\n", b"task 5\n"]
    python(cluster, "simple_slurm", SIMPLE_SLURM_CANCEL, third)
    assert final_state(cluster, third).startswith("CANCELLED")


def test_submitit_maps_fails_and_requeues(cluster):
    assert python(cluster, "submitit", SUBMITIT) == ["[4, 9, 16] True", "True", "1", "FAILED"]
