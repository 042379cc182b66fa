"""What sampling costs a node of 8 ranks, alone and with 4 loader workers each."""

import subprocess
import sys
import time

import psutil

from stepwire.daemons.node.usage.reporter import UsageReporter
from stepwire.fabric.publisher import Publisher
from stepwire.schemas.frames import NEWEST_TAG
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack

SECONDS = 180
RANK = """
import os, select, sys
kept = b"x" * (200 << 20)
for _ in range(int(sys.argv[1])):
    if not os.fork(): break
while not select.select([0], [], [], 0.2)[0]: sum(range(10000))
"""


def sample(workers):
    """In a process that is like a publisher, and has not sampled before."""
    command = [sys.executable, "-c", RANK, str(workers)]
    ranks = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(8)]
    publisher, me = Publisher(StepKey(1, 0), 0, 0), psutil.Process()
    publisher.acknowledge(Ack(0, 1 << 40, 0, newest_tag=NEWEST_TAG))
    before, cpu, began, size = me.memory_full_info().uss, time.process_time(), time.monotonic(), 0
    reporter = UsageReporter(publisher, lambda: {n: each.pid for n, each in enumerate(ranks)}, lambda: None)
    while (now := time.monotonic()) < began + SECONDS:
        reporter.pump(now)
        size += sum(map(len, publisher.outgoing(0)))
        time.sleep(1)
    print(
        (time.process_time() - cpu) / SECONDS * 100,
        (me.memory_full_info().uss - before) / 2**20,
        size / 8 / 1024,
    )
    for each in ranks:
        each.communicate()


def measure():
    figures = {}
    code = "import sys; from tests.benchmarks.usage import sample; sample(int(sys.argv[1]))"
    runs = {n: subprocess.Popen([sys.executable, "-c", code, str(n)], stdout=-1) for n in (0, 4)}
    for workers, run in runs.items():
        names = ("percent of a core", "MiB", f"KiB of journal for a rank's first {SECONDS} s")
        values = map(float, run.communicate()[0].split())
        figures |= {
            f"{name}, with {workers} workers for each rank": each
            for name, each in zip(names, values, strict=True)
        }
    return figures
