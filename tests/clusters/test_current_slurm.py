"""The newest Slurm that Debian has, with real accounting, used by somebody who is not root.

The site is built anew, which takes a few minutes. With SLURM_SITE_DIR, one that is built there is kept.
SLURM_SITE_SUITE=trixie gives Slurm 24.11, which has PMIx, but neither --async nor SLUIDs.
"""

import os
import shutil
import subprocess

import pytest

from tests.clusters.conftest import copy_sources, free_port_run, open_folder
from tests.support import REPO, clean_environment, need

SITE = REPO / "tests/peers/slurm-site"
SUITE = os.environ.get("SLURM_SITE_SUITE", "forky")
pytestmark = [pytest.mark.xdist_group("site"), pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def at_site():
    need(os.geteuid() == 0 and shutil.which("apt-get"), "needs root on Debian")
    need(os.access("/sys/fs/cgroup/freezer", os.W_OK), "needs the freezer cgroup")
    folder = open_folder("site-")
    env = clean_environment() | {
        "SLURM_SITE_DIR": os.environ.get("SLURM_SITE_DIR", str(folder / "root")),
        "SLURM_SITE_SUITE": SUITE,
        "SLURM_SITE_PORT": str(free_port_run(6)),
        "SLURM_SITE_SHARE": str(folder / "sources"),
    }

    def run(script):
        done = subprocess.run([SITE, "run", "bash", "-ec", script], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def at_site(command):
        run(f"cd src; export PATH=~/venv/bin:$PATH STEPWIRE_LISTEN=127.0.0.1; {command}")

    try:
        copy_sources(folder / "sources")
        if subprocess.run([SITE, "up"], env=env).returncode:
            pytest.fail(subprocess.getoutput(f"tail -30 {env['SLURM_SITE_DIR']}.log"))
        run(f"rm -rf src venv; cp -a {folder}/sources src")
        run("python3 -m venv venv; venv/bin/pip -q install ./src")
        yield at_site
    finally:
        subprocess.run([SITE, "down"], env=env, check=True)
        subprocess.run(["rm", "-rf", "--one-file-system", folder], check=True)


@pytest.mark.parametrize(
    ("cases", "pattern"),
    [
        ("site", f"^site-(?!alone|{'async' if SUITE == 'trixie' else 'mpi'})"),
        ("releases", "^(?!.*sluid)" if SUITE == "trixie" else ""),
        ("compared", "^(ending-|signal-(cancel|scancel)|output-per-task|script-(environment|as-slurm))"),
        ("live", "^act-"),
    ],
    ids=["site", "releases", "compared", "live"],
)
def test_cases(at_site, cases, pattern):
    conform = f"python tests/peers/conform --timeout=100 -j4 -k '{pattern}' tests/cases/{cases}.toml"
    recording = f"{conform} --record" if cases == "compared" else ":"  # from this release's plain Slurm
    at_site(f'{recording}; eval "$(stepwire env)"; {conform}')


def test_the_tutorial_and_the_guides(at_site):
    """The others need guests, containers, Ray or dask, and run beside the tests of those."""
    guides = {page.stem for page in (REPO / "docs/guides").iterdir()} - {
        "killed",
        "containers",
        "ray",
        "dask",
    }
    at_site("python tests/docs/pages.py docs/tutorial.md " + " ".join(f"docs/guides/{x}.md" for x in guides))


def test_twin_runs(at_site):
    at_site("python -m tests.twins --seeds 0-11 --shrink 0 --jobs 4")
