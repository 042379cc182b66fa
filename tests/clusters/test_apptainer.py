"""A real container runtime, without root, with a real torchrun inside."""

import importlib.util
import shutil
import sys

import pytest

from tests.clusters.conftest import free_port_run
from tests.support import REPO, need, wait_until

pytestmark = [pytest.mark.xdist_group("linuxproc"), pytest.mark.timeout(400)]
TRAIN = """import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
def read_shard(): time.sleep(1000)
for step in range(1, 100):
    print(f"step {step} sees {os.path.exists('/inside-image')}\\n", end="")  # one write: workers share a pipe
    if step == 3 and dist.get_rank() == 3: read_shard()
    dist.all_reduce(torch.ones(1))
"""


@pytest.fixture
def slurm_conf(linuxproc_conf):
    return linuxproc_conf


def make_image(folder):
    """This machine's own system is bound into it."""
    for name in ("usr", "etc", "proc", "sys", "dev", "tmp", "var/tmp", sys.prefix[1:], str(REPO)[1:]):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in ("bin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    for name in ("inside-image", "etc/passwd", "etc/group", "etc/hosts", "etc/resolv.conf", "etc/localtime"):
        (folder / name).touch()


@pytest.mark.parametrize("isolation", ["", "--cleanenv --pid"])
def test_a_hung_rank_of_torchrun_in_a_container_is_named(cluster, isolation):
    need(
        apptainer := shutil.which("apptainer"), "needs Apptainer: micromamba create -c conda-forge apptainer"
    )
    need(importlib.util.find_spec("torch"), "needs PyTorch: pip install torch tqdm")
    make_image(cluster.cwd / "image")
    cluster.write("train.py", TRAIN)
    cluster.write(
        "task.sh",
        f"""#!/bin/sh
        exec {apptainer} -s exec {isolation} --env GLOO_SOCKET_IFNAME=lo \\
            --bind /usr,{sys.prefix},{REPO},$PWD image \\
            {sys.executable} -m torch.distributed.run --nnodes 2 --nproc-per-node 2 \\
            --node-rank $SLURM_PROCID --master-addr 127.0.0.1 --master-port {free_port_run(1)} train.py
        """,
    )
    job = cluster.out("sbatch", "--parsable", "-N2", "-o", "out", "--wrap", "srun ./task.sh").strip()
    wait_until(lambda: cluster.read("out").count(b"step 3 sees True") == 4, 200, cluster.cwd / "out")
    wait_until(lambda: "rank 3 on n2 hangs in read_shard" in cluster.out("why", job), 120)
    if not isolation:
        assert cluster.out("logs", f"{job}.0", "--rank=3", "--grep=^step").count("\n") == 3
