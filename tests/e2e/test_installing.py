"""The README's job, from installations outside the checkout."""

import subprocess
import sys
import sysconfig

import pytest

from tests.support import REPO, need

MAIN_JOB = "for i in $(seq 1 1000); do echo tick-$i; sleep 1; done"


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs(fabric, tmp_path, source):
    need((REPO / ".git").exists(), "needs a git checkout")
    subprocess.run(["git", "clone", "-q", REPO, tmp_path / "clone"], check=True)
    requirement = f"git+file://{tmp_path}/clone"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "clone"],
            check=True,
            capture_output=True,
        )
        (requirement,) = tmp_path.glob("*.whl")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-compile", requirement], check=True)
    packages = sysconfig.get_path("purelib", vars={"base": str(venv)})
    assert (
        subprocess.check_output(
            ["find", packages, "-name", "task.sh", "-o", "-name", "py.typed", "-path", "*/stepwire/*"]
        ).count(b"\n")
        == 2
    )
    srun = fabric.start("srun", "-N4", "-l", "bash", "-c", MAIN_JOB, program=venv / "bin/stepwire")
    expected = {b"%d: tick-%d\n" % (task, tick) for task in range(4) for tick in (1, 2)}
    while expected:
        line = srun.stdout.readline()
        assert line
        expected.discard(line)
    srun.terminate()
    assert srun.wait(60) == 137
