"""Some of the jobs of tests/usage/trial.py, on a real Slurm."""

import sys

import pytest

from tests.support import REPO, Fabric

pytestmark = pytest.mark.xdist_group("linuxproc")


def test_a_full_disk_gpus_and_a_straggler_are_told_from_a_healthy_job(linuxproc_conf, tmp_path):
    fabric = Fabric(tmp_path, SLURM_CONF=linuxproc_conf, STEPWIRE_LISTEN="127.0.0.1")
    try:
        pattern = "^(full-disk|xid|one-gpu|slow-gpu|busy-gpus|hanging-driver|loaders-on-one-core)$"
        done = fabric.run(
            REPO / "tests/usage/trial.py",
            "loopback",
            pattern,
            program=sys.executable,
            check=False,
            timeout=170,
        )
        assert b"7 of 7 are right" in done.stdout, (done.stdout + done.stderr).decode()
    finally:
        fabric.close()
