"""Time and peak memory of each view of `stepwire logs`. Run: python -m tests.benchmarks.logs_views"""

import os
import subprocess
import tempfile
import time

from tests.support import Fabric

MIB = 2**20
TASKS = 4
BY_FRAME = ([], ["-l"], ["--timestamps"], ["--tail", "10"], ["--since", "0s"], ["--grep", "needle"])
BY_LINE = (["--json"], ["--fold"], ["--grep", "loss"])


def write_step(fabric, mib):
    """Lines of 80 bytes."""
    script = f"yes 'loss {'x' * 74}' | head -c {mib * MIB // TASKS}"
    step = fabric.out("srun", "-Q", "--detach", "--overcommit", f"-n{TASKS}", "sh", "-c", script).strip()
    fabric.run("logs", "-f", "--stream", "stderr", step, timeout=600)
    return step


def measure(fabric, mib, *args):
    began = time.monotonic()
    process = fabric.start(*args, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    view = " ".join(args[:-1])
    print(f"{mib:5} MiB  {view:24} {seconds:6.2f} s  {cpu:6.2f} s of CPU  {usage.ru_maxrss / 1024:4.0f} MiB")


def main():
    with tempfile.TemporaryDirectory() as folder:
        fabric = Fabric(folder, STEPWIRE_STEP_QUOTA=str(2048 * MIB))
        try:
            for mib, views in ((1, [["--tail", "10"]]), (32, BY_LINE), (1024, BY_FRAME)):
                step = write_step(fabric, mib)
                for view in views:
                    measure(fabric, mib, "logs", *view, step)
            measure(fabric, mib, "verify", step)
        finally:
            fabric.close()


if __name__ == "__main__":
    main()
