"""What dask's workers print, live, and the last words of one that never reached the scheduler.

It needs the `dask` extra: pip install '.[dask]'
Workers must run on this host, so on a cluster set STEPWIRE_BACKEND=local.
"""

import os
import time

from distributed import Client

from stepwire.dask import StepwireCluster

# All on this machine: nothing listens on, or looks for, another address.
LOOPBACK = {
    "scheduler_options": {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "worker_extra_args": ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
}
WORKER = {"cores": 1, "memory": "1GB", "nanny": False, "job_extra_directives": [f"--output={os.devnull}"]}


def square(number: int) -> int:
    print(f"squaring {number}")
    return number * number


def show(cluster: StepwireCluster, text: str) -> None:
    """Waits until a worker has written this text."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        for worker, log in cluster.get_logs(cluster=False, scheduler=False).items():
            if found := [line for line in log.splitlines() if text in line]:
                print(f"{worker}: {found[0]}")
                return
        time.sleep(0.1)
    raise TimeoutError(f"no worker wrote {text!r}")


if __name__ == "__main__":
    with StepwireCluster(1, name="healthy", **WORKER, **LOOPBACK) as cluster, Client(cluster) as client:
        print("result:", client.submit(square, 7).result())
        show(cluster, "squaring")

    with StepwireCluster(1, name="broken", python="/no/such/python", **WORKER, **LOOPBACK) as cluster:
        show(cluster, "/no/such/python")
