"""Fits a line by gradient descent. On SIGUSR1 it saves a checkpoint and requeues its job."""

import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

STEPS = 60
POINTS = [(x / 10, 3 * x / 10) for x in range(-10, 11)]
job = os.environ["SLURM_JOB_ID"]
checkpoint = Path(f"checkpoint-{job}.json")
time_is_short = threading.Event()
signal.signal(signal.SIGUSR1, lambda number, frame: time_is_short.set())

first, slope = json.loads(checkpoint.read_text()) if checkpoint.exists() else (0, 0.0)
print(f"starting at step {first}", flush=True)
for step in range(first, STEPS):
    if time_is_short.is_set():
        checkpoint.write_text(json.dumps([step, slope]))
        print(f"SIGUSR1: saved a checkpoint before step {step}, requeueing", flush=True)
        subprocess.run(["scontrol", "requeue", job], check=True)
        signal.pause()  # until Slurm ends this attempt
    slope -= 0.2 * sum(2 * x * (slope * x - y) for x, y in POINTS) / len(POINTS)
    print(f"step {step} loss={sum((slope * x - y) ** 2 for x, y in POINTS) / len(POINTS):.6f}", flush=True)
    time.sleep(0.1)
print(f"done: slope={slope:.2f}")
