"""The step time of a job that keeps every core busy: plain, and with the watchdog on and a dashboard.

A virtual machine's speed drifts by more than the effect. So each task also reports the share of the time in
which it did not have its core, which is what other processes can take from it. Needs root.
"""

import os
import re
import statistics
import sys
import time

from tests.benchmarks.harness import cpu_seconds, named
from tests.benchmarks.peers import beside_slurm
from tests.srun.dashboard.dashboard_support import Terminal
from tests.support import wait_until

_ROUNDS = 3
_SETTLE_SECONDS, _SAMPLE_SECONDS = 10, 5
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
    """Returns the tasks' mean seconds for a step and share of time lost, and our share of one core."""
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

    def watch(seconds):
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            terminal.read(left) if terminal else time.sleep(left)

    watch(_SETTLE_SECONDS)
    made.touch("go")
    daemons = named(made, "") + ([terminal.process.pid] if terminal else [])
    used = -cpu_seconds(daemons)
    watch(_SAMPLE_SECONDS)
    used += cpu_seconds(daemons)
    while (text := made.read("out")).count(b"result") < cores:
        watch(1)
    if terminal:
        terminal.type(b"q")
        terminal.close()
    wait_until(lambda: not made.out("-h", program="/usr/bin/squeue"))
    results = [map(float, found) for found in re.findall(rb"result (\S+) (\S+)", text)]
    return [*map(statistics.mean, zip(*results, strict=True)), used / _SAMPLE_SECONDS]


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
        seconds, lost, used = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        figures |= {f"training step, {name}: ms": 1000 * seconds, f"time off the core, {name}: %": 100 * lost}
        figures[f"Stepwire's processes, {name}: % of one core"] = 100 * used
    return figures
