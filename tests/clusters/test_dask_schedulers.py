"""dask workers' logs on Debian's Grid Engine, and on a mock of PBS that withholds output."""

import os
import shutil
import sys

from tests.support import REPO, need

START = """
import os, signal
from dask_jobqueue import PBSCluster, SGECluster
from distributed import Client
from stepwire.dask import with_logs
from tests.support import wait_until

OPTIONS = dict(name="w", cores=1, memory="1GB", nanny=False, local_directory=os.getcwd())
OPTIONS["scheduler_options"] = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
OPTIONS["worker_extra_args"] = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def log(cluster, name):
    return cluster.get_logs(cluster=False, scheduler=False).get(name, "")


def print_and_retire(cluster):
    with Client(cluster) as client:
        client.submit(print, "from a task").result()
        wait_until(lambda: "from a task" in log(cluster, "w-0"))
    cluster.scale(0)
    wait_until(lambda: not cluster.workers)
    assert "from a task" in log(cluster, "w-0")
"""

GRID_ENGINE = """
with with_logs(SGECluster)(1, **OPTIONS, job_extra_directives=["-o /dev/null"]) as cluster:
    print_and_retire(cluster)
    cluster.new_spec["options"]["job_extra_directives"] = ["-o /no/such/folder/out"]
    cluster.scale(1)
    name = next(iter(cluster.worker_spec))
    wait_until(lambda: "/no/such/folder" in log(cluster, name))
    cluster.scale(0)
    wait_until(lambda: not cluster.workers)
    print(log(cluster, name))
"""

PBS = """
with with_logs(PBSCluster)(1, **OPTIONS) as cluster:
    print_and_retire(cluster)
    open("full", "w").close()
    cluster.scale(1)
    name = next(iter(cluster.worker_spec))
    wait_until(lambda: "Not Running" in log(cluster, name))
    print(log(cluster, name))
"""

MOCKS = {
    "qsub": '[ -e full ] && echo 0.server && exit\ncp "$1" job.sh\n'
    'setsid sh job.sh >/dev/null 2>&1 </dev/null &\necho "$!.server"',
    "qdel": '[ "$1" = 0 ] || kill -9 "-$1"',
    "qstat": r"printf 'Job Id: 0\n    job_state = Q\n    comment = Not Running: Insufficient amount of res\n\tource: ncpus\n'",  # noqa: E501
}


def run_script(fabric, text, *launcher, **env):
    (fabric.cwd / "script.py").write_text(START + text)
    env |= {"PYTHONPATH": str(REPO), "TMPDIR": str(fabric.cwd)}
    program, *arguments = *launcher, sys.executable, "script.py"
    said = fabric.out(*arguments, program=program, env=env)
    assert not list(fabric.cwd.glob("stepwire-*/jobs"))
    return said


def test_grid_engine(fabric):
    need(os.geteuid() == 0 and shutil.which("sge_qmaster"), "needs root and the gridengine packages")
    said = run_script(fabric, GRID_ENGINE, REPO / "tests/peers/grid-engine", fabric.cwd / "grid")
    assert "error reason" in said and "can't open output file" in said


def test_pbs(fabric):
    for name, text in MOCKS.items():
        (fabric.cwd / name).write_text(f"#!/bin/sh\n{text}\n")
        (fabric.cwd / name).chmod(0o755)
    said = run_script(fabric, PBS, PATH=f"{fabric.cwd}:{fabric.env['PATH']}")
    assert "comment = Not Running: Insufficient amount of resource: ncpus" in said
