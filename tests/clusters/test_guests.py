"""Separate kernels, with an NFS home, Yama and clocks of their own: some of tests/cases/guests.toml."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.clusters.conftest import copy_sources, open_folder
from tests.support import REPO, clean_environment, need

pytestmark = [pytest.mark.xdist_group("site"), pytest.mark.timeout(900)]
PEERS = REPO / "tests/peers"


@pytest.fixture(scope="module")
def env():
    """With an installation of its own, which is no link to the sources and has few files."""
    need(os.geteuid() == 0 and shutil.which("apt-get"), "needs root on Debian")
    need(os.uname().machine == "x86_64", "needs User Mode Linux")
    folder = open_folder("guests-")
    env = clean_environment() | {"TMPDIR": str(folder)}  # conform passes on no SLURM_GUESTS_DIR
    env["PATH"] = f"{folder}/venv/bin:{env['PATH']}"
    try:
        subprocess.run([sys._base_executable, "-m", "venv", folder / "venv"], check=True)
        copy_sources(folder / "sources")
        subprocess.run([folder / "venv/bin/pip", "-q", "install", f"{folder}/sources[stacks]"], check=True)
        yield env
    finally:
        subprocess.run([PEERS / "slurm-guests", "down"], env=env, check=True)
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    "case",
    [
        "yama-reads",
        "clock-ahead",
        "clock-behind",
        "doctor",
        "few-nfs-calls",
        "crash-of-other",
        "memory-kills",
        "guide",
        "crash-of-scripts-node-costs",
    ],
)
def test_cases(env, case):
    conform = [sys.executable, PEERS / "conform", "--timeout=400", f"-k^guest-{case}"]
    done = subprocess.run(
        [*conform, REPO / "tests/cases/guests.toml"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "1 of 1" in done.stdout, done.stdout + done.stderr
