"""The ways of docs/install.md. Each puts only `stepwire` on PATH, and brings what reads stacks."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from stepwire import __version__
from tests.support import BIN, REPO, need

MAIN_JOB = "for i in $(seq 1 1000); do echo tick-$i; sleep 1; done"
STUCK = """import sys, time
def read_shard():
    print(sys.executable, flush=True)
    time.sleep(600)
read_shard()"""


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def install(way, requirement, folder):
    """Returns the folder for PATH."""
    commands, python = folder / "bin", os.path.realpath(sys.executable)
    places = {"UV_TOOL_DIR": folder / "uv", "UV_TOOL_BIN_DIR": commands}
    places |= {"PIPX_HOME": folder / "pipx", "PIPX_BIN_DIR": commands, "PIPX_MAN_DIR": folder / "man"}
    env = os.environ | places | {"PIP_NO_COMPILE": "0"}  # which, to pip, means not to compile
    if way == "uv":
        run(BIN / "uv", "tool", "install", "--python", python, requirement, env=env)
    elif way == "pipx":
        run(BIN / "pipx", "install", "--python", python, requirement, env=env)
    else:
        venv = folder / "venv"
        run(python, "-m", "venv", "--without-pip", venv)
        run(BIN / "pip", "--python", venv / "bin/python", "install", requirement, env=env)
        commands.mkdir()
        (commands / "stepwire").symlink_to(venv / "bin/stepwire")
    return commands


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("way", "source"), [("uv", "git"), ("pipx", "wheel"), ("venv", "git")])
def test_a_job_keeps_its_python_and_shows_its_stack(fabric, tmp_path, way, source):
    need((REPO / ".git").exists(), "needs a git checkout")
    run("git", "clone", "-q", REPO, tmp_path / "clone")
    requirement = f"git+file://{tmp_path}/clone"
    if source == "wheel":
        run(sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "clone")  # by way of an sdist
        (requirement,) = tmp_path.glob("*.whl")
    commands = install(way, requirement, tmp_path)
    assert os.listdir(commands) == ["stepwire"]
    (package,) = (commands / "stepwire").resolve().parent.parent.glob("lib/*/site-packages/stepwire")
    assert (package / "py.typed").exists() and (package / "daemons/slurm/task/task.sh").exists()

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "own")
    path = f"{commands}:{tmp_path}/own/bin:/usr/bin:/bin"
    assert shutil.which("py-spy", path=path) is None
    installed = {"program": "stepwire", "env": {"PATH": path}}
    assert fabric.out("--version", **installed) == f"stepwire {__version__}\n"
    (fabric.cwd / "train.py").write_text(STUCK)
    script = 'eval "$(stepwire env)"; sbatch --parsable -o out --wrap "srun python train.py"'
    job = fabric.out("-c", script, program="bash", env={"PATH": path}).strip()
    assert fabric.await_text("out").decode() == f"{tmp_path}/own/bin/python\n"
    told = fabric.out("why", job, "--json", **installed)
    need("not permitted" not in told, "py-spy may not read other processes here")
    assert json.loads(told)["ranks"][0]["stack"][0] == f"read_shard ({fabric.cwd}/train.py:4)"

    srun = fabric.start("srun", "-N4", "-l", "bash", "-c", MAIN_JOB, **installed)
    expected = {b"%d: tick-%d\n" % (task, tick) for task in range(4) for tick in (1, 2)}
    while expected:
        line = srun.stdout.readline()
        assert line
        expected.discard(line)
    srun.terminate()
    assert srun.wait(60) == 137
