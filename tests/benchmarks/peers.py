"""Four labelled tasks under each launcher in turn. Needs root, and Slurm installed."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

from tests.benchmarks.harness import fabric
from tests.support import REPO

LAUNCHERS = {
    "Stepwire on Slurm": "stepwire srun --backend slurm -l -N4",
    "With --carry": "stepwire srun --backend slurm --carry -l -N4",
    "Slurm": "/usr/bin/srun -l -N4",
    "Stepwire, local nodes": "stepwire srun -l -N4",
}


@contextlib.contextmanager
def beside_slurm():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        os.chmod(folder, 0o755)  # munged insists
        peer = {"SLURM_PEER_DIR": folder, "SLURM_PEER_PORT": "16917", "SLURM_CONF": f"{folder}/slurm.conf"}
        with fabric(STEPWIRE_LISTEN="127.0.0.1", **peer) as made:
            made.run("up", program=REPO / "tests/peers/slurm-cluster")
            try:
                yield made
            finally:
                made.run("down", program=REPO / "tests/peers/slurm-cluster")


def run_race(made, launchers, *flags):
    """For each figure, the median of each launcher that did not fail."""
    words = [f"{name}={command}" for name, command in launchers.items()]
    command = [REPO / "tests/peers/race", "--json", *flags, *words]
    process = made.start(*command, program=sys.executable, stderr=subprocess.DEVNULL)
    return json.loads(process.communicate()[0])


def race():
    with beside_slurm() as made:
        return run_race(made, LAUNCHERS)


def table(medians):
    names = [name for name in LAUNCHERS if any(name in row for row in medians.values())]
    lines = ["| | " + " | ".join(names) + " |", "|---" * (len(names) + 1) + "|"]
    for figure, row in medians.items():
        cells = (
            f"{row[name]:.{0 if row[name] >= 20 else 2}f}" if name in row else "failed" for name in names
        )
        lines.append(f"| {figure} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


def ratios(medians):
    return {
        f"{figure}: Stepwire on Slurm over plain Slurm": row["Stepwire on Slurm"] / row["Slurm"]
        for figure, row in medians.items()
        if {"Stepwire on Slurm", "Slurm"} <= row.keys()
    }
