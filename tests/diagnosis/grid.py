"""An mpi4py job with a planted fault: grid.py FAULT BAD_RANK."""

import sys
import time
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
fault, bad = sys.argv[1], world.rank == int(sys.argv[2])


def read_tile():
    time.sleep(10**6)


for step in range(10**6):
    time.sleep(0.05)
    if step == 10 and bad:
        Path("struck").touch()
        if fault == "hang":
            read_tile()
        if fault == "raise":
            print({}["tile"])
        if fault == "barrier":
            world.Barrier()
    total = world.allreduce(step)
    if world.rank == 0 and step % 20 == 0:
        print("sweep", step, total, flush=True)
