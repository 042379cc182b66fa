"""Four labelled tasks under each launcher in turn. Needs root, and the peers installed."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile

from tests.benchmarks.harness import fabric
from tests.support import REPO

PEERS = {
    "Slurm": "/usr/bin/srun -l -N4",
    "Open MPI": "mpirun --allow-run-as-root --oversubscribe --tag-output -n 4",
    "pdsh": "pdsh -R exec -w n[1-4]",
    "clush": "clush -R exec -w n[1-4]",
}
OURS = {"Stepwire": "stepwire srun -l -N4", "Stepwire on Slurm": "stepwire srun --backend slurm -l -N4"}


@contextlib.contextmanager
def beside_slurm():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        os.chmod(folder, 0o755)  # munged insists
        peer = {"SLURM_PEER_DIR": folder, "SLURM_PEER_PORT": "16917", "SLURM_CONF": f"{folder}/slurm.conf"}
        with fabric(**peer) as made:
            made.run("up", program=REPO / "tests/peers/slurm-cluster")
            try:
                yield made
            finally:
                made.run("down", program=REPO / "tests/peers/slurm-cluster")


def run_race(made, launchers, *flags):
    """For each figure, the median of each launcher that did not fail."""
    words = [f"{name}={command}" for name, command in launchers.items()]
    command = [REPO / "tests/peers/race", "--json", *flags, *words]
    loopback = {"STEPWIRE_LISTEN": "127.0.0.1"}
    process = made.start(*command, program=sys.executable, env=loopback, stderr=subprocess.DEVNULL)
    return json.loads(process.communicate()[0])


def race():
    installed = {name: command for name, command in PEERS.items() if shutil.which(command.split()[0])}
    with beside_slurm() as made:
        return run_race(made, OURS | installed)


def table(medians):
    names = [name for name in (*OURS, *PEERS) if any(name in row for row in medians.values())]
    lines = ["| | " + " | ".join(names) + " |", "|---" * (len(names) + 1) + "|"]
    for figure, row in medians.items():
        cells = (
            f"{row[name]:.{0 if row[name] >= 20 else 2}f}" if name in row else "failed" for name in names
        )
        lines.append(f"| {figure} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


def ratios(medians):
    def over_best_peer(figure):
        return medians[figure]["Stepwire"] / max(medians[figure].get(name, 0) for name in PEERS)

    def over_slurm(figure, name="Stepwire"):
        return medians[figure][name] / medians[figure]["Slurm"]

    launch = medians["launch ms"]
    return {
        "bulk rate over the best peer's (goal 5)": over_best_peer("bulk MiB/s"),
        "line rate over the best peer's (goal 5)": over_best_peer("chatty klines/s"),
        "input rate over the best peer's (goal 2)": over_best_peer("stdin MiB/s"),
        "p50 latency over Slurm's (goal at most 3)": over_slurm("latency p50 ms"),
        "p99 latency over Slurm's (goal at most 0.2)": over_slurm("latency p99 ms"),
        "launch time over Slurm's (goal at most 1)": over_slurm("launch ms"),
        "on Slurm: bulk rate over plain srun's (goal 5)": over_slurm("bulk MiB/s", "Stepwire on Slurm"),
        "on Slurm: ms added to a launch (goal at most 300)": launch["Stepwire on Slurm"] - launch["Slurm"],
    }


def plot(medians, path):
    """Needs matplotlib."""
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "stepwire", "font.size": 9}
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(2, 3, figsize=(10, 4.4), sharey=True, layout="constrained")
    names = [*OURS, *PEERS]
    for axes, (title, row) in zip(grid.flat, medians.items(), strict=True):
        colours = ["#1f6feb" if name in OURS else "#9aa4af" for name in names]
        bars = axes.barh(names, [row.get(name, 0) for name in names], color=colours)
        axes.bar_label(
            bars,
            [f"{row[name]:.{0 if row[name] >= 20 else 2}f}" if name in row else "failed" for name in names],
            padding=2,
        )
        axes.set_title(f"{title} ({'lower' if title.endswith('ms') else 'higher'} is better)", fontsize=9)
        if title.startswith("latency"):
            axes.set_xscale("log")
            axes.set_xlim(0.05, 4 * max(row.values()))
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    grid[0][0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
