"""How near the goals a launcher could come on this machine: races with stand-ins that do next to nothing."""

import shlex
import sys

from tests.benchmarks.peers import OURS, PEERS, beside_slurm, run_race
from tests.support import REPO

RUNS = 7
RACES = [("bulk", "disk", "Open MPI"), ("chatty", "pipes", "Slurm"), ("latency", "relay", "Slurm")]


def measure():
    figures = {}
    with beside_slurm() as made:
        for workload, stand_in, peer in RACES:
            bare = shlex.join([sys.executable, str(REPO / "tests/benchmarks/bare.py"), stand_in])
            launchers = {"Stepwire": OURS["Stepwire"], f"bare {stand_in}": bare, peer: PEERS[peer]}
            for figure, row in run_race(made, launchers, "--runs", RUNS, "--only", workload).items():
                figures |= {f"{figure}: {name}": value for name, value in row.items()}
        piped = {"Stepwire": f"sh -c 'cat | {OURS['Stepwire']} $0'"}
        row = run_race(made, piped, "--runs", RUNS, "--only", "stdin")["stdin MiB/s"]
    return figures | {"stdin MiB/s from a pipe: Stepwire": row["Stepwire"]}
