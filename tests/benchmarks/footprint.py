"""What Stepwire costs a job on a real Slurm, beside the same job without it. Needs root."""

import json

from tests.benchmarks.peers import beside_slurm
from tests.support import REPO

STEPS, RUNNING_STEPS, JOBS = 60, 24, 60


def measure(scale=1):
    with beside_slurm() as made:
        found = json.loads(made.run(scale, program=REPO / "tests/peers/footprint", timeout=3000).stdout)
    rows = [
        ("steps", "ms for each of {} short two-node steps", 1000, STEPS * scale),
        ("memory", "MiB for each of {} running steps", 1, RUNNING_STEPS * scale),
        ("array", "ms for each job of an array of {}", 1000, JOBS * scale),
    ]
    figures = {
        f"{title.format(count)}, {who}": found[name][side] * factor / count
        for name, title, factor, count in rows
        for side, who in (("plain", "plain Slurm"), ("ours", "Stepwire"))
    }
    return figures | {f"journal bytes for a byte, {how}": ratio for how, ratio in found["journal"].items()}
