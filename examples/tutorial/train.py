"""A stand-in for training on several nodes, with faults to order. It needs only Python and a shared folder.

train.py [--steps N] [--fault crash|hang|leak|slow]
"""

import argparse
import math
import os
import signal
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--fault", choices=["crash", "hang", "leak", "slow"])
options = parser.parse_args()
rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
fault = options.fault if rank == size - 1 else None
meeting = Path(".barriers", "-".join(os.environ.get(f"SLURM_{x}", "0") for x in ("JOB_ID", "RESTART_COUNT")))
kept = []


def load_batch(step: int) -> dict[str, float]:
    if fault == "hang" and step == 8:
        signal.pause()
    if fault == "leak":
        kept.append(b"x" * 8_000_000)
    until = time.monotonic() + (1 if fault == "slow" else 0.01)
    while time.monotonic() < until:
        pass
    return {} if fault == "crash" and step == 8 else {"label": 0.1 * math.sin(step)}


def barrier(step: int, timeout: float) -> None:
    (folder := meeting / str(step)).mkdir(parents=True, exist_ok=True)
    (folder / str(rank)).touch()
    deadline = time.monotonic() + timeout
    while len(os.listdir(folder)) < size:
        if time.monotonic() > deadline:
            raise ConnectionResetError("Connection closed by peer")
        time.sleep(0.1)


for step in range(1, options.steps + 1):
    loss = 4 / math.sqrt(step) + load_batch(step)["label"]
    time.sleep(0.1)
    barrier(step, timeout={"crash": 3, "leak": 15}.get(options.fault, 600) if step >= 8 else 600)
    print(f"step {step}/{options.steps} loss={loss:.3f}")
