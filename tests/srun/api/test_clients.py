"""Real dask clusters, on loopback only, and the examples."""

import sys

from tests.docs.pages import check_one
from tests.support import REPO

DASK_EXAMPLE = REPO / "examples" / "dask_workers"

UNCHANGED = """
from dask_jobqueue import SLURMCluster
from distributed import Client
from worker_logs import LOOPBACK

with SLURMCluster(1, cores=1, memory="1GB", log_directory="logs", **LOOPBACK) as cluster:
    with Client(cluster) as client:
        print(client.submit(lambda: print("from a task") or 42).result())
"""

RETIRED = """
from distributed import Client
from stepwire.dask import StepwireCluster
from tests.support import wait_until
from worker_logs import LOOPBACK, WORKER

with StepwireCluster(1, name="w", **WORKER, **LOOPBACK) as cluster, Client(cluster) as client:
    client.submit(print, "from a task").result()
    [address] = wait_until(lambda: list(cluster.scheduler_info["workers"]))
    wait_until(lambda: "from a task" in cluster.get_logs(workers=[address])[address])
    cluster.scale(0)
    wait_until(lambda: not cluster.workers)
    logs = cluster.get_logs()
    print(*logs, "from a task" in logs["w-0"])
"""


def run_script(fabric, text):
    (fabric.cwd / "script.py").write_text(text)
    env = {"PYTHONPATH": f"{DASK_EXAMPLE}:{REPO}", "TMPDIR": str(fabric.cwd)}
    return fabric.bash(f"{sys.executable} script.py", env=env).stdout.decode()


def test_slurmcluster_works_unchanged(fabric):
    assert run_script(fabric, UNCHANGED) == "42\n"
    [output] = (fabric.cwd / "logs").glob("dask-worker-*.out")
    assert b"from a task" in fabric.await_text(output)


def test_a_retired_workers_output_stays(fabric):
    assert run_script(fabric, RETIRED) == "Cluster Scheduler w-0 True\n"


def test_the_dask_example(fabric):
    env = {"TMPDIR": str(fabric.cwd)}
    lines = fabric.out(DASK_EXAMPLE / "worker_logs.py", program=sys.executable, env=env).splitlines()
    check_one("guides/dask.md", "\n".join(lines))
    assert lines[:2] == ["result: 49", "healthy-0: squaring 7"]
    assert lines[2].startswith("broken-0: ") and "No such file" in lines[2]


def test_the_api_example(fabric):
    lines = fabric.out(REPO / "examples" / "python_api" / "sweep.py", program=sys.executable).splitlines()
    assert sorted(lines[:2]) == ["task 0: hello from n1", "task 1: hello from n2"]
    assert lines[2].endswith("COMPLETED") and lines[3] == "best rate: 0.1"
