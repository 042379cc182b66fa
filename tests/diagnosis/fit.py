"""A DDP job with a planted fault: fit.py FAULT BAD_RANK. Only rank 0 prints."""

import ctypes
import os
import queue
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

fault, culprit = sys.argv[1], int(sys.argv[2])
os.environ.setdefault("RANK", os.environ["SLURM_PROCID"])
os.environ.setdefault("WORLD_SIZE", os.environ["SLURM_NTASKS"])
rank = int(os.environ["RANK"])
if fault.startswith("restart-"):
    first = not Path(f"began{rank}").exists()
    Path(f"began{rank}").touch()
    fault, culprit = ("first", 0) if first else (fault.removeprefix("restart-"), culprit)
bad = rank == culprit
batches = queue.Queue(2)


def prefetch():
    for index in range(10**6):
        if bad and index == 15 and fault == "thread":
            raise ValueError("record 15 has no label")
        batches.put(torch.ones(2, 5 if bad and index == 15 and fault == "shape" else 4))


def fetch_shard():
    time.sleep(10**6)


def train(model):
    for step in range(10**6):
        if step == 12 and fault != "first":
            Path("struck").touch()
        if bad and step == 15:
            if fault == "first":
                raise OSError("stale file handle")
            if fault == "hang":
                fetch_shard()
            if fault == "uneven":
                return
            if fault == "abort":
                ctypes.CDLL(None).abort()
        model(batches.get()).sum().backward()
        time.sleep(0.05)
        if rank == 0:
            print(f"step {step} loss {1 / (step + 1):.3f}", flush=True)


dist.init_process_group("gloo")
print(f"rank {rank} has pid {os.getpid()}", flush=True)
threading.Thread(target=prefetch, daemon=True).start()
train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)))
dist.barrier()
dist.destroy_process_group()
