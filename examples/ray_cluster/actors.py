"""One actor on each node. The second one crashes, and its last words are in Ray's files only."""

import ctypes
import os
import resource
import sys
import time

import ray


@ray.remote(resources={"learner": 1})
class Learner:
    def step(self, number: int) -> None:
        print(f"learner step {number} on {os.environ['SLURMD_NODENAME']}")


@ray.remote(resources={"simulator": 1})
class Simulator:
    def step(self, number: int) -> None:
        print(f"simulator step {number} on {os.environ['SLURMD_NODENAME']}")

    def crash(self) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)


def connect(address: str) -> None:
    """The head's port opens a moment before its node has registered."""
    deadline = time.monotonic() + 120
    while not ray.is_initialized():
        try:
            ray.init(address)
        except (ConnectionError, RuntimeError, ValueError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def await_word(word: str) -> None:
    while not os.path.exists(f"slurm_out/{word}_{os.environ['SLURM_JOB_ID']}"):
        time.sleep(0.1)


connect(sys.argv[1])
learner, simulator = Learner.remote(), Simulator.remote()
for number in range(3):
    ray.get([learner.step.remote(number), simulator.step.remote(number)])
await_word("crash")
try:
    ray.get(simulator.crash.remote())
except ray.exceptions.RayActorError:
    print("the simulator died, and the driver waits")
await_word("finish")
