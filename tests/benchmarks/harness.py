"""What the benchmarks share."""

import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import Fabric

LINE = "12:00:00 INFO step 123456 loss=0.123456 lr=1.00e-04 grad_norm=1.2345"
TICKS = """import os, time
for _ in range({count}):
    os.write(1, b"t=%d\\n" % time.monotonic_ns())
    time.sleep(0.01)"""


@contextlib.contextmanager
def fabric(*up, **settings):
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        made = Fabric(folder, **settings)
        try:
            made.run("up", *up)
            yield made
        finally:
            made.close()


def lines_file(made, mib):
    path = made.cwd / f"lines-{mib}"
    path.write_bytes(f"{LINE}\n".encode() * (mib * 2**20 // (len(LINE) + 1)))
    return path


def seconds(made, *args, **options):
    start = time.perf_counter()
    made.run(*args, **{"stdout": subprocess.DEVNULL, "timeout": 900, **options})
    return time.perf_counter() - start


def cpu_seconds(pids):
    """From the scheduler's own count, which is finer than clock ticks."""
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            total += sum(
                int(each.read_text().split()[0]) for each in Path(f"/proc/{pid}/task").glob("*/schedstat")
            )
    return total / 1e9


def thread_cpu_seconds(pid):
    """Of the main thread alone."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def named(made, name):
    found = []
    for process in made.processes():
        with contextlib.suppress(psutil.Error):
            if process.name().startswith(f"stepwire-{name}"):
                found.append(process.pid)
    return found


def tick_delays_ms(made, count):
    srun = made.start("srun", sys.executable, "-S", "-c", TICKS.format(count=count))
    delays = [(time.monotonic_ns() - int(re.search(rb"\d+", line)[0])) / 1e6 for line in srun.stdout]
    assert srun.wait() == 0 and len(delays) == count
    return delays


def percentile(values, percent):
    return statistics.quantiles(values, n=100)[percent - 1]
