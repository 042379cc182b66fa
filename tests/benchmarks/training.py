"""The step time of a job that keeps every core busy: plain, and with the watchdog on and a dashboard.

A virtual machine's speed drifts by more than the effect. So each task also reports the share of the time in
which it did not have its core, which is what other processes can take from it. Needs root.
"""

import os
import re
import statistics
import sys

from tests.benchmarks.peers import beside_slurm
from tests.srun.dashboard.dashboard_support import Terminal
from tests.support import wait_until

_ROUNDS = 3
_TRAIN = """import os, time
def steps(count):
    began, used = time.perf_counter(), time.process_time()
    for step in range(count):
        total = sum(number * number for number in range(4_000_000))
        print(f"step {step} loss={1 / (step + 1):.4f}", flush=True)
    return time.perf_counter() - began, time.process_time() - used
while not os.path.exists("go"):
    steps(1)
steps(4)
wall, cpu = steps(60)
print("result", wall / 60, 1 - cpu / wall)
"""
_SCRIPT = "#!/bin/bash\nsrun {guard} {python} train.py\n"


def _train(made, *, ours, dashboard):
    """Returns the mean over the tasks of the seconds for a step, and of the share of time lost."""
    for name in ("go", "out"):
        (made.cwd / name).unlink(missing_ok=True)
    guard = "--hang-after 60" if ours else ""
    (made.cwd / "job.sh").write_text(_SCRIPT.format(guard=guard, python=sys.executable))
    cores = len(os.sched_getaffinity(0))
    words = ["--parsable", f"-N{min(cores, 4)}", f"-n{cores}", "-o", "out", "job.sh"]
    job = (made.out("sbatch", *words) if ours else made.out(*words, program="/usr/bin/sbatch")).strip()
    made.await_text("out", b"loss")
    terminal = Terminal(made, job, size=(160, 48)) if dashboard else None
    if terminal:
        terminal.see("loss")
    made.touch("go")
    while (text := made.read("out")).count(b"result") < cores:
        terminal.read(1) if terminal else made.run(1, program="sleep")
    if terminal:
        terminal.type(b"q")
        terminal.close()
    wait_until(lambda: not made.out("-h", program="/usr/bin/squeue"))
    results = [map(float, found) for found in re.findall(rb"result (\S+) (\S+)", text)]
    return [statistics.mean(column) for column in zip(*results, strict=True)]


def measure():
    kinds = {
        "plain Slurm": {"ours": False, "dashboard": False},
        "with the watchdog": {"ours": True, "dashboard": False},
        "with a dashboard too": {"ours": True, "dashboard": True},
    }
    with beside_slurm() as made:
        made.env["STEPWIRE_BACKEND"] = "slurm"
        (made.cwd / "train.py").write_text(_TRAIN)
        rounds = [{name: _train(made, **kind) for name, kind in kinds.items()} for _ in range(_ROUNDS)]
    figures = {}
    for name in kinds:
        seconds, lost = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        figures |= {f"training step, {name}: ms": 1000 * seconds, f"time off the core, {name}: %": 100 * lost}
    return figures
