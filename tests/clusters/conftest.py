"""A real Slurm on loopback, used by somebody who is not root."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import REPO, STEPWIRE, Fabric, clean_environment, need, wait_until

NOBODY = pwd.getpwnam("nobody")
SOURCES = ("stepwire", "srun", "daemons", "fabric", "schemas", "tests", "docs", "examples")
METADATA = ("setup.cfg", "pyproject.toml", "README.md", "LICENSE")
AS_USER = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []}


def open_folder(prefix):
    """pytest's own folders are closed to other users."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    folder.chmod(0o755)
    return folder


def copy_sources(folder):
    for name in SOURCES:
        shutil.copytree(
            REPO / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in METADATA:
        shutil.copy(REPO / name, folder)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)


def free_port_run(count):
    """A thousand times the first is the cluster's first job id, which Slurm keeps below 67 million."""

    def is_free(port):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                return False
            return True

    first = 17000 + os.getpid() % 500 * 10
    return next(port for port in range(first, 30000, 10) if all(is_free(port + n) for n in range(count)))


def real_slurm(tracking):
    need(os.geteuid() == 0 and os.path.exists("/usr/sbin/slurmd"), "needs root and the slurm-wlm package")
    need(tracking != "cgroup" or os.access("/sys/fs/cgroup/freezer", os.W_OK), "needs the freezer cgroup")
    try:
        usable = not subprocess.run(
            [STEPWIRE, "--version"], cwd="/", capture_output=True, **AS_USER
        ).returncode
    except PermissionError:
        usable = False
    need(usable, "needs an installation that the user nobody can run")
    folder = open_folder("slurm-")
    env = clean_environment() | {"SLURM_PEER_DIR": str(folder), "SLURM_PEER_PORT": str(free_port_run(5))}
    env["SLURM_PEER_TRACKING"] = tracking
    cluster = REPO / "tests/peers/slurm-cluster"
    try:
        subprocess.run([cluster, "up"], env=env, check=True)
        yield str(folder / "slurm.conf")
    finally:
        subprocess.run([cluster, "down"], env=env, check=True)
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def slurm_conf():
    """As at most sites, a signal goes to the task alone. Its tests are in the xdist group `slurm`."""
    yield from real_slurm("cgroup")


@pytest.fixture(scope="session")
def linuxproc_conf():
    """A signal goes to all of a task's descendants. Its tests are in the xdist group `linuxproc`."""
    yield from real_slurm("linuxproc")


class Cluster(Fabric):
    user = AS_USER

    def __init__(self, folder, conf):
        super().__init__(folder, SLURM_CONF=conf, STEPWIRE_LISTEN="127.0.0.1", HOME=str(folder))
        self.env["PATH"] = ":".join(
            each for each in self.env["PATH"].split(":") if not each.startswith("/root")
        )
        for path in (folder, self.cwd):
            os.chown(path, NOBODY.pw_uid, NOBODY.pw_gid)

    def start(self, *args, **options):
        return super().start(*args, **self.user, **options)

    def real(self, name, *args, **options):
        return self.out(*args, program=f"/usr/bin/{name}", **options)

    def write(self, name, text):
        path = self.cwd / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def await_job_end(self, job):
        wait_until(lambda: not self.real("squeue", "-h", "-j", job), 120, f"the end of job {job}")

    def close(self):
        self.real("scancel", "--partition=main")
        wait_until(lambda: not self.real("squeue", "-h"), 120, "an empty queue")
        super().close()


@pytest.fixture
def cluster(slurm_conf):
    folder = open_folder("cluster-")
    cluster = Cluster(folder, slurm_conf)
    yield cluster
    cluster.close()
    shutil.rmtree(folder)
