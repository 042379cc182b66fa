"""The task of `stepwire doctor`: it tells its node's time, and waits to have its stack read."""

import os
import signal
import sys
import time

_LONGEST_SECONDS = 150


def main() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
    node, count = sys.argv[1], os.environ.get("SLURM_NNODES", "1")
    print("stepwire-doctor", node, "of", count, time.time_ns(), flush=True)
    time.sleep(_LONGEST_SECONDS)
