"""How near the goals a launcher could come on this machine: races with stand-ins that do next to nothing."""

import shlex
import sys

from tests.benchmarks.peers import OURS, PEERS, beside_slurm, run_race
from tests.support import REPO

RUNS = 7
RACES = [("bulk", "disk", "Open MPI"), ("chatty", "pipes", "Slurm"), ("latency", "relay", "Slurm")]


def race(made, workload, launchers):
    medians = run_race(made, launchers, "--runs", RUNS, "--only", workload)
    return {f"{figure}: {name}": value for figure, row in medians.items() for name, value in row.items()}


def measure():
    figures = {}
    with beside_slurm() as made:
        for workload, stand_in, peer in RACES:
            bare = shlex.join([sys.executable, str(REPO / "tests/benchmarks/bare.py"), stand_in])
            launchers = {"Stepwire": OURS["Stepwire"], f"bare {stand_in}": bare, peer: PEERS[peer]}
            figures |= race(made, workload, launchers)
        piped = {"Stepwire, from a pipe": f"sh -c 'cat | {OURS['Stepwire']} $0'"}
        one_node = {
            f"{name}, one node": (OURS | PEERS)[name].replace("-N4", "-N1 -n4 --overcommit")
            for name in ("Stepwire on Slurm", "Slurm")
        }
        return figures | race(made, "stdin", piped) | race(made, "launch", one_node)
