"""The dashboard in a real terminal, over four nodes that run `yes`.

python -m tests.benchmarks.dashboard
"""

import statistics
import tempfile
import time

import psutil

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk
from tests.srun.dashboard.dashboard_support import Terminal
from tests.support import Fabric, peak_mib

_ROUNDS = 3
_ROUND_SECONDS = 2


def _drain(terminal, seconds):
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        terminal.read(left)


def _key_milliseconds(terminal, key, effect):
    began, received = time.monotonic(), b""
    terminal.type(key)
    while effect not in received:
        assert time.monotonic() < began + 30, f"{key} had no effect"
        received += terminal.read(1)
    return (time.monotonic() - began) * 1000


def _mib_per_second(catalog, wait):
    def written():
        state = catalog.state(catalog.steps(catalog.job_ids()[-1])[0])
        return sum(stream.size for stream in state.streams.values()), time.monotonic()

    before, began = written()
    wait(_ROUND_SECONDS)
    after, ended = written()
    return (after - before) / (ended - began) / 2**20


def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        fabric = Fabric(folder)
        try:
            fabric.run("up", "--nodes", "4")
            fabric.run("srun", "--detach", "-N4", "yes")
            catalog = Catalog(LocalDisk(str(fabric.home / "jobs")))
            terminal = Terminal(fabric, fabric.running_step(), size=(160, 48))
            terminal.see("n4 ● running", "│y ")
            process = psutil.Process(terminal.process.pid)
            alone, watched, keys = [], [], []
            busy = -sum(process.cpu_times()[:2])
            for _ in range(_ROUNDS):
                process.suspend()
                alone.append(_mib_per_second(catalog, time.sleep))
                process.resume()
                watched.append(_mib_per_second(catalog, lambda seconds: _drain(terminal, seconds)))
            busy += sum(process.cpu_times()[:2])
            for _ in range(20):  # each of these keys lays out and fills the whole screen anew
                for effect in (b"all nodes", "┏".encode()):
                    keys.append(_key_milliseconds(terminal, b"m", effect))
                    _drain(terminal, 0.13)
            memory = peak_mib(process.pid)
            terminal.type(b"q")
            terminal.close()
        finally:
            fabric.close()
    return {
        "key_median_ms": statistics.median(keys),
        "key_worst_ms": max(keys),
        "peak_mib": memory,
        "core_percent": 100 * busy / (_ROUNDS * _ROUND_SECONDS),
        "job_alone_mib_per_s": statistics.mean(alone),
        "job_watched_mib_per_s": statistics.mean(watched),
    }


if __name__ == "__main__":
    for name, value in measure().items():
        print(f"{name:24}{value:8.1f}")
