"""A job with one planted fault of usage, or a habit that only looks like one: planted.py NAME.

Rank 1 has it. The ranks meet after each step, over sockets, as under Gloo.
"""

import ctypes
import mmap
import os
import socket
import sys
import time
from pathlib import Path

NAME, MIB = sys.argv[1], 1 << 20
RANK, SIZE = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
ODD, kept = RANK == min(1, SIZE - 1), []


def connect():
    """All ranks are on one node."""
    address = f"\0planted-{os.environ['SLURM_JOB_ID']}"
    link = socket.socket(socket.AF_UNIX)
    if RANK == 0:
        link.bind(address)
        link.listen()
        return [link.accept()[0] for _ in range(SIZE - 1)]
    while link.connect_ex(address):
        time.sleep(0.1)
    return [link]


def barrier():
    for action in ("recv", "send") if RANK == 0 else ("send", "recv"):
        for peer in PEERS:
            if not (peer.send(b".") if action == "send" else peer.recv(1)):
                raise RuntimeError("Connection closed by peer")


def compute(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass


def steps(seconds, work=lambda: None, pause=0.1):
    for step in range(1, 100_000):
        work()
        time.sleep(pause)
        barrier()
        if RANK == 0:
            print(f"step {step} loss {1 / step:.4f}", flush=True)
        if step * 0.1 >= seconds:
            return


def grow(mib):
    kept.append(b"x" * int(mib * MIB))


def loader(work):
    if not (pid := os.fork()):
        ctypes.CDLL(None).prctl(15, b"pt_data_worker")
        for peer in PEERS:
            peer.close()
        while os.getppid() == PID:
            work()
            time.sleep(0.1)
        os._exit(0)
    return pid


def check_loader(pid):
    if os.waitpid(pid, os.WNOHANG)[0]:
        raise RuntimeError(f"DataLoader worker (pid {pid}) is killed by signal: Killed.")


def fill(file):
    try:
        while True:
            os.write(file, bytes(64 << 10))
            os.fsync(file)
    except OSError:
        raise RuntimeError("[enforce fail at inline_container.cc:668] . unexpected pos 704 vs 598") from None


def gpu(index=RANK, busy=95):
    with open(f"gpus/{index}.pids", "a") as file:
        print(os.getpid(), 20 << 30, file=file)
    Path(f"gpus/{index}.busy").write_text(str(busy))


def gpu_fails(file, value, error):
    gpu()
    steps(7)
    if ODD:
        Path(f"gpus/{RANK}.{file}").write_text(str(value))
        time.sleep(3)
        raise RuntimeError(error)
    barrier()


PID, PEERS = os.getpid(), connect()
match NAME:
    case "leak":
        steps(600, lambda: grow(2 * ODD))
    case "leak-in-all":
        steps(600, lambda: grow(1))
    case "leak-late":
        steps(10)
        steps(600, lambda: grow(3 * ODD))
    case "leak-in-loader":
        worker = ODD and loader(lambda: grow(2))
        steps(600, lambda: worker and check_loader(worker))
    case "leak-by-copying":
        pages = bytearray(b"x") * (260 * MIB * ODD)
        touched = iter(range(0, len(pages), 2 * MIB))

        def touch():
            start = next(touched, 0)
            pages[start : start + 2 * MIB] = bytes(2 * MIB)

        worker = ODD and loader(touch)
        steps(600, lambda: worker and check_loader(worker))
    case "leak-kills-another":
        grow(240 * (RANK == 0))
        steps(600, lambda: grow(1.5 * ODD))
    case "sudden-allocation":
        steps(5)
        grow(900 * ODD)
        barrier()
    case "killed-by-chance":
        grow(30)
        steps(6)
        if ODD:
            os.kill(PID, 9)
        barrier()
    case "full-disk" | "full-quota":
        file = os.open(f"{'small' if NAME == 'full-disk' else '.'}/model.{RANK}", os.O_WRONLY | os.O_CREAT)
        steps(4)
        if ODD:
            fill(file)
        barrier()
    case "no-more-files":
        os.chdir("small")
        steps(4)
        for number in range(1000 * ODD):
            Path(f"sample.{number}").touch()
        barrier()
    case "one-core" | "own-cores":
        os.sched_setaffinity(0, [0 if NAME == "one-core" else RANK])
        steps(8, lambda: compute(0.1), pause=0)
    case "loaders-on-one-core":
        os.sched_setaffinity(0, [0])
        for _ in range(4):
            loader(lambda: compute(0.5))
        steps(12)
    case "slow-compute" | "slow-sleep":
        slow = compute if NAME == "slow-compute" else time.sleep
        steps(10, lambda: (compute(0.01), slow(0.2 * ODD)), pause=0)
    case "slow-under-a-coordinator":
        steps(12, lambda: (compute(0.01 * bool(RANK)), time.sleep(0.6 * ODD)), pause=0)
    case "one-gpu":
        gpu(0)
        steps(8)
    case "unused-gpus" | "idle-gpus":
        gpu(RANK, 95 if NAME == "unused-gpus" else 2)
        steps(63)
    case "slow-gpu":
        gpu(RANK, 35 if ODD else 99)
        steps(25, lambda: compute(0.002))
    case "xid":
        gpu_fails("xid", 79, "CUDA error: unspecified launch failure")
    case "ecc":
        gpu_fails("ecc", 2, "CUDA error: unknown error")
    case "lost-gpu":
        gpu_fails("lost", 1, "CUDA error: unspecified launch failure")
    case "xid-of-a-bug":
        gpu_fails("xid", 31, "CUDA error: an illegal memory access was encountered")
    case "busy-gpus":
        gpu()
        steps(8)
    case "hanging-driver":
        gpu()
        steps(4)
        Path("gpus/hang").write_text("1")
        steps(4)
    case "file-cache":
        with open(f"cache.{RANK}", "wb") as file:
            steps(12, lambda: (file.write(bytes(2 * MIB * ODD)), file.flush(), os.fsync(file.fileno())))
        os.remove(file.name)
    case "mapped-file":
        with open(f"data.{RANK}", "w+b") as file:
            file.truncate(600 * MIB)
            view, places = (
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ),
                iter(range(0, 600 * MIB, 5 * MIB)),
            )
            steps(12, lambda: view[(start := next(places, 0)) : start + 5 * MIB].count(b"x"))
        os.remove(file.name)
    case "loads-then-trains":
        for _ in range(60):
            grow(4 * ODD)
            time.sleep(0.1)
        steps(10)
    case "sawtooth":
        steps(15, lambda: kept.clear() if len(kept) > 30 else grow(3))
    case "shared-with-loaders":
        grow(150)
        for _ in range(4):
            loader(lambda: None)
        steps(8)
    case "evaluates-at-the-end":
        steps(6)
        compute(12 * (RANK == 0))
        barrier()
    case "even":
        steps(15, lambda: compute(0.02))
    case _:
        sys.exit(f"nothing is called {NAME}")
