"""Tasks meet at a barrier after each step. In step 3, task 5 takes a lock that it already holds."""

import os
import socket
import threading

rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
cache_lock = threading.Lock()


def refill_cache() -> None:
    with cache_lock:
        pass


def load_batch(step: int) -> None:
    with cache_lock:
        if (rank, step) == (5, 3):
            refill_cache()


def barrier(peers: list[socket.socket]) -> None:
    for peer in peers:
        peer.send(b".")
    for peer in peers:
        peer.recv(1)


def connect_all() -> list[socket.socket]:
    """Each task listens for the higher ranks and calls the lower ones."""
    name = f"\0deadlock-{os.getcwd()[-60:]}-{os.environ['SLURM_JOB_ID']}-"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{name}{rank}")
    listener.listen(size)
    peers = [socket.socket(socket.AF_UNIX) for _ in range(rank)]
    for lower, peer in enumerate(peers):
        while peer.connect_ex(f"{name}{lower}"):
            threading.Event().wait(0.02)
    return peers + [listener.accept()[0] for _ in range(rank + 1, size)]


peers = connect_all()
for step in range(10):
    print(f"rank {rank} begins step {step}")
    load_batch(step)
    barrier(peers)
