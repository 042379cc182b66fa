"""Data-parallel training that resumes from its checkpoint, and can meet a broken node or a bug.

BROKEN_NODE names a node that fails from step 12 on, as one with a bad GPU would. With BUG, all ranks do.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, CHECKPOINT = int(os.environ.get("STEPS", 30)), Path("checkpoint.pt")

rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo", rank=rank, world_size=size)
model = torch.nn.Linear(8, 1)
first = 1
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    first = saved["step"] + 1
parallel = torch.nn.parallel.DistributedDataParallel(model)

for step in range(first, STEPS + 1):
    if step >= 12 and os.environ.get("BROKEN_NODE") == os.environ["SLURMD_NODENAME"]:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    batch = torch.randn(32, 7 if step >= 12 and os.environ.get("BUG") else 8)
    loss = (parallel(batch) - batch.sum(1, keepdim=True)).square().mean()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.05 * parameter.grad
    model.zero_grad()
    if rank == 0:
        print(f"step {step}/{STEPS} loss={loss.item():.4f}")
        if step % 10 == 0:
            torch.save({"model": model.state_dict(), "step": step}, "checkpoint.new")
            os.replace("checkpoint.new", CHECKPOINT)
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
dist.destroy_process_group()
