"""The race on four nodes that share neither a network nor process ids with the collector. Needs root."""

import subprocess
import tempfile

from tests.benchmarks.peers import run_race
from tests.hosts import CONTROLLER, Hosts
from tests.support import wait_until

HOSTS = {f"gpu{number}": f"10.77.0.1{number}" for number in range(1, 5)}
_OWN_PROCESSES = ("--pid", "--kill-child", "--mount-proc")


def measure():
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        hosts = Hosts(folder, HOSTS)
        try:
            hosts.run("up", "--nodes", 0, "--listen", CONTROLLER)
            for host in HOSTS:
                hosts.run("key", "node", host, "-o", f"{host}.key")
                agent = ("stepwire", "agent", "--key", f"{host}.key")
                hosts.start(*_OWN_PROCESSES, *agent, program="unshare", host=host, stdout=subprocess.DEVNULL)
            wait_until(lambda: len(hosts.pids("agent")) == len(HOSTS))
            medians = run_race(hosts, {"hosts": "stepwire srun -l -N4"})
        finally:
            hosts.close()
    return {f"between hosts: {figure}": row["hosts"] for figure, row in medians.items()}
