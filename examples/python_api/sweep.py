"""Runs a step and follows it, then a sweep of batch jobs from asyncio."""

import asyncio
import os
import sys

import stepwire

TRAIN = "import sys; rate = float(sys.argv[1]); print('loss', round((rate - 0.1) ** 2, 4))"


def greet() -> None:
    step = stepwire.run(["sh", "-c", "echo hello from $SLURMD_NODENAME"], nodes=2, ntasks=2)
    for line in step.logs(follow=True):
        print(f"task {line.task}: {line.text}")
    print(f"step {step.id}: {step.wait().state}")


async def loss_at(rate: float) -> float:
    script = '#!/bin/sh\nexec "$@"\n'
    command = [sys.executable, "-c", TRAIN, str(rate)]
    job = await stepwire.aio.submit(script, script_args=command, job_name=f"rate-{rate}", output=os.devnull)
    await job.wait()
    [last] = [line async for line in job.logs(grep="^loss ", tail=1)]
    return float(last.text.split()[1])


async def sweep(rates: list[float]) -> None:
    losses = await asyncio.gather(*map(loss_at, rates))
    print("best rate:", min(zip(losses, rates, strict=True))[1])


if __name__ == "__main__":
    greet()
    asyncio.run(sweep([0.01, 0.1, 1.0]))
