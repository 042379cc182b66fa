"""What viewers, floods and idleness cost, and how much memory a long flood takes."""

import fcntl
import signal
import statistics
import subprocess
import sys
import time

from tests.benchmarks.harness import (
    LINE,
    cpu_seconds,
    fabric,
    lines_file,
    named,
    percentile,
    seconds,
    tick_delays_ms,
)
from tests.support import peak_mib, wait_until

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# Nothing on the machine can keep a real-time process waiting, but a virtual machine's host can.
FREEZES = """import os, time
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
times = [time.sleep(0.002) or time.monotonic() for _ in range(5000)]
print(sum(after - before > 0.012 for before, after in zip(times, times[1:])))"""


def _flood(made, path, viewers, stopped):
    """The job's seconds and the collector's CPU seconds, for 512 MiB."""
    with open(made.cwd / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        srun = made.start("srun", "-N4", "-l", "flock", "-s", "gate", "cat", path, path, **QUIET)
        step = made.running_step()
        watching = [made.start("logs", "-f", step, **QUIET) for _ in range(viewers)]
        wait_until(lambda: made.status()["steps"][0]["viewers"] == viewers + 1)
        for viewer in watching if stopped else ():
            viewer.send_signal(signal.SIGSTOP)
        controller = made.pids("controller")
        cpu, start = cpu_seconds(controller), time.perf_counter()
    assert srun.wait() == 0
    result = time.perf_counter() - start, cpu_seconds(controller) - cpu
    for viewer in watching:
        viewer.send_signal(signal.SIGCONT)
        assert viewer.wait() == 0
    return result


def viewer_costs(runs=5):
    with fabric(STEPWIRE_TOTAL_QUOTA="1200M") as made:
        path = lines_file(made, 64)
        setups = {"none": (0, False), "stopped": (8, True), "one": (1, False), "eight": (8, False)}
        samples = [{name: _flood(made, path, *setup) for name, setup in setups.items()} for _ in range(runs)]

    def median(name, index):
        return statistics.median(sample[name][index] for sample in samples)

    return {
        "eight stopped viewers: % of the job's rate lost": 100
        * (1 - median("none", 0) / median("stopped", 0)),
        "eight reading viewers: collector CPU over one's": median("eight", 1) / median("one", 1),
    }


def _quiet_beside_flood():
    with fabric() as made:
        flood = made.start("srun", "-N4", "-l", "yes", LINE, **QUIET)
        wait_until(lambda: any(step["journal_bytes"] > 1 << 20 for step in made.status()["steps"]))
        sleeper = made.start("-S", "-c", FREEZES, program=sys.executable)
        delays = tick_delays_ms(made, 1000)
        flood.terminate()
        flood.wait()
        return percentile(delays, 50), percentile(delays, 99), int(sleeper.communicate()[0])


def quiet_beside_flood():
    p50, p99, freezes = map(statistics.median, zip(*(_quiet_beside_flood() for _ in range(5)), strict=True))
    return {
        "quiet step beside a flood: p50 ms": p50,
        "quiet step beside a flood: p99 ms": p99,
        "meanwhile: times that the whole machine stood still for over 10 ms": freezes,
    }


def lone_writer():
    """`seq` writes 4 KiB at a time, so it shows whether the pace ever leaves a pipe full."""
    with fabric() as made:
        runs = [
            (
                seconds(made, "srun", "seq", 30_000_000),
                seconds(made, "-c", "seq 30000000 | cat", program="sh"),
            )
            for _ in range(5)
        ]
    return {"seq, 247 MiB: time under srun over that into cat": statistics.median(a / b for a, b in runs)}


def idle():
    with fabric() as made:
        for _ in range(16):
            made.start("srun", "sleep", "90", **QUIET)
        wait_until(lambda: len(made.pids("stepd")) == 16)
        time.sleep(5)  # until the heartbeats slow down
        daemons = [each["pid"] for each in made.status()["daemons"]]
        everything = [each.pid for each in made.processes()]
        before = cpu_seconds(daemons), cpu_seconds(everything)
        time.sleep(20)
        return {
            "16 silent steps: % of a core, daemons": (cpu_seconds(daemons) - before[0]) * 5,
            "16 silent steps: % of a core, with their 16 sruns": (cpu_seconds(everything) - before[1]) * 5,
        }


def long_flood():
    """10 GiB with a viewer, and a stop of the reader on the way. Then tails of that journal."""
    with fabric(STEPWIRE_STEP_QUOTA="11G", STEPWIRE_TOTAL_QUOTA="12G") as made:
        path = lines_file(made, 64)
        made.run("srun", "-N4", "head", "-c", 1 << 18, path)
        small = min(seconds(made, "logs", "--tail", "10") for _ in range(5))
        task = f"for i in $(seq 40); do cat {path}; done; touch wrote.$SLURM_PROCID; "
        task += "until [ -e go ]; do sleep 1; done"
        srun = made.start("srun", "-N4", "-l", "sh", "-c", task, **QUIET)
        viewer = made.start("logs", "-f", "-l", made.running_step(), **QUIET)
        srun.send_signal(signal.SIGSTOP)
        time.sleep(3)
        srun.send_signal(signal.SIGCONT)
        wait_until(
            lambda: (
                len(list(made.cwd.glob("wrote.*"))) == 4 and not made.status()["steps"][0]["unread_bytes"]
            ),
            600,
        )
        figures = {
            "10 GiB: peak MiB of a stepd": max(map(peak_mib, made.pids("stepd"))),
            "10 GiB: peak MiB of srun": max(map(peak_mib, [srun.pid, *named(made, "srun")])),
            "10 GiB: peak MiB of a viewer": peak_mib(viewer.pid),
            "10 GiB: peak MiB of the controller": peak_mib(made.pids("controller")[0]),
        }
        made.touch("go")
        assert srun.wait() == viewer.wait() == 0
        large = min(seconds(made, "logs", "--tail", "10") for _ in range(5))
    return figures | {"tail of 1 MiB: s": small, "tail of 10 GiB: s": large}


def measure():
    return viewer_costs() | quiet_beside_flood() | lone_writer() | idle() | long_flood()
