"""What Stepwire costs a job on a real Slurm, beside the same job without it. Needs root."""

import json

from tests.benchmarks.peers import beside_slurm
from tests.support import REPO

STEPS, RUNNING_STEPS, JOBS = 60, 24, 60


def measure():
    with beside_slurm() as made:
        loopback = {"STEPWIRE_LISTEN": "127.0.0.1"}
        found = json.loads(made.run(program=REPO / "tests/peers/footprint", env=loopback, timeout=900).stdout)
    rows = [
        ("steps", "ms for a short two-node step", 1000 / STEPS),
        ("memory", "MiB for each running step", 1 / RUNNING_STEPS),
        ("array", "ms for each job of an array", 1000 / JOBS),
    ]
    figures = {
        f"{title}, {who}": found[name][side] * factor
        for name, title, factor in rows
        for side, who in (("plain", "plain Slurm"), ("ours", "Stepwire"))
    }
    return figures | {f"journal bytes for a byte, {how}": ratio for how, ratio in found["journal"].items()}
