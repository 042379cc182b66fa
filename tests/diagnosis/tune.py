"""A small PyTorch job in which every rank logs, with a planted fault: tune.py FAULT BAD_RANKS."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

fault, culprits = sys.argv[1:]
os.environ.setdefault("RANK", os.environ["SLURM_PROCID"])
os.environ.setdefault("WORLD_SIZE", os.environ["SLURM_NTASKS"])
rank = int(os.environ["RANK"])
bad = str(rank) in culprits
logging.basicConfig(stream=sys.stdout, level="INFO", format="%(asctime)s %(levelname)s %(message)s")


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        if bad and index == 20 and fault == "loader-error":
            raise OSError("image file is truncated")
        if bad and index == 20 and fault == "loader-killed":
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(4)


def tokenize(text):
    time.sleep(10**6)


def wait_for_lock():
    while True:
        if fault == "chatty":
            logging.info("waiting for cache.lock")
        time.sleep(0.5)


def heartbeat():
    while True:
        logging.info("alive")
        time.sleep(1)


def strike():
    if fault in ("chatty", "heartbeat", "hang", "survived"):
        wait_for_lock()
    if fault == "pool":
        multiprocessing.Pool(1).map(tokenize, ["text"])
    if fault == "logged":
        logging.error("shard 17 has a wrong checksum")
        sys.exit(3)
    if fault == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "terminate":
        os.kill(os.getpid(), signal.SIGTERM)
    if fault == "leave":
        sys.exit(0)
    if fault == "raise" or (fault == "once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"):
        raise KeyError("labels")


if bad and fault in ("late", "config"):
    Path("struck").touch()
    if fault == "late":
        wait_for_lock()
    Path("config.yaml").read_text()
dist.init_process_group("gloo", timeout=timedelta(seconds=300))
if fault == "heartbeat":
    threading.Thread(target=heartbeat, daemon=True).start()
for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=int("loader" in fault))):
    if step == 14:
        Path("struck").touch()
    if step == 19 and rank == 0 and not bad:
        try:
            raise ConnectionError("the metrics server is away")
        except ConnectionError:
            logging.exception("could not upload the metrics")
    if step == 20 and bad:
        strike()
    time.sleep(1.3 if bad and step > 20 and fault == "quiet-slow" else 0.05)
    dist.all_reduce(batch)
    if fault != "quiet-slow":
        logging.info("step %d loss %.3f", step, 1 / (step + 1))
