"""A PyTorch job with groups, a pipeline, a progress bar and a planted fault: stages.py FAULT BAD_RANKS."""

import faulthandler
import json
import mmap
import os
import subprocess
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

fault, culprits = sys.argv[1:3]
cache = threading.Lock()


def read_index():
    with open(f"index{os.getpid()}", "w+b") as file:
        file.truncate(8192)
        mapped = mmap.mmap(file.fileno(), 8192)
        file.truncate(0)
        return mapped[5000]


def evict():
    with cache:
        pass


def insert():
    with cache:
        evict()


def stage_in():
    subprocess.run(["sleep", "100000"], check=False)


def skip_sample():
    try:
        raise OSError("cannot identify image file")
    except OSError:
        traceback.print_exc()


def strike(rank):
    if fault == "hard-exit":
        os._exit(7)
    if fault == "bus":
        read_index()
    if fault in ("lock", "groups", "pipeline") or (fault == "two-places" and rank == 1):
        insert()
    if fault == "two-places":
        stage_in()
    if fault in ("raise", "finally"):
        raise FloatingPointError(f"the gradient of rank {rank} overflowed")
    if fault == "message":
        sys.exit("the manifest lists no shards")
    if fault == "json":
        print(json.dumps({"level": "error", "msg": "tokenizer has 3 entries too few"}), flush=True)
        sys.exit(1)


def redraw(bar):
    while True:
        time.sleep(0.5)
        bar.refresh()


def train(rank, size):
    pair = [dist.new_group([first, first + 1]) for first in range(0, size, 2)][rank // 2]
    bar, value = tqdm(range(40 if fault == "noisy-end" else 10**5), disable=rank > 0), torch.ones(4)
    threading.Thread(target=redraw, args=(bar,), daemon=True).start()
    for step in bar:
        time.sleep(0.08)
        if step == 25:
            Path("struck").touch()
        if (fault.startswith("noisy") and step % 4 == rank) or (fault == "hard-exit" and step == 3):
            warnings.warn(f"retry {step} failed: connection reset by peer", stacklevel=1)
            skip_sample()
        if step == 30 and str(rank) in culprits:
            strike(rank)
        if fault == "pipeline" and rank:
            dist.recv(value, rank - 1)
        if fault == "pipeline" and rank + 1 < size:
            dist.send(value, rank + 1)
        if fault == "groups":
            dist.all_reduce(value, group=pair)
        dist.all_gather([torch.ones(4) for _ in range(size)], value)


def main(local, first, size):
    faulthandler.enable()
    dist.init_process_group("gloo", rank=first + local, world_size=size)
    try:
        train(first + local, size)
    finally:
        if fault == "finally":
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    task, tasks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    if sys.argv[3:]:
        each = int(sys.argv[3])
        torch.multiprocessing.spawn(main, (task * each, tasks * each), each)
    else:
        main(0, int(os.environ.get("RANK", task)), int(os.environ.get("WORLD_SIZE", tasks)))
