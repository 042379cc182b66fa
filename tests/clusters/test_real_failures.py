"""A few of the scenarios in tests/diagnosis: real PyTorch and MPI jobs that fail on a real Slurm."""

import importlib.util
import shutil
import sys

import pytest

from tests.support import REPO, Fabric, need

SCENARIOS = REPO / "tests/diagnosis"
pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.timeout(400)]


@pytest.mark.parametrize(
    "file, run",
    [("scenarios.toml", "exception-then-footer/torchrun"), ("more.toml", "mpi-(hang|abort)/pmix")],
)
def test_the_guilty_rank_is_named(slurm_conf, tmp_path, file, run):
    need(sys.version_info >= (3, 11), "the scorer needs Python 3.11")
    if "torchrun" in run:
        need(importlib.util.find_spec("torch"), "needs PyTorch: pip install torch tqdm")
    else:
        need(shutil.which("mpicc") and (shutil.which("gdb") or shutil.which("eu-stack")), "needs MPI and gdb")
    fabric = Fabric(tmp_path, SLURM_CONF=slurm_conf, STEPWIRE_LISTEN="127.0.0.1", HOME=str(tmp_path))
    try:
        score = [SCENARIOS / "score", "-v", "-k", run, SCENARIOS / file]
        done = fabric.run(*score, program=sys.executable, check=False, timeout=380)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
    finally:
        fabric.close()
