"""Tab in real shells, switched on by the lines of the manual."""

import os
import pty
import re
import select
import shutil
import time

import pytest

from stepwire.srun.command_help import EXAMPLES
from tests.support import Fabric, need

BASH_LINE, ZSH_LINE, FISH_LINE = (line.partition("#")[0] for line in EXAMPLES["completion"])
COMPLETED = {
    "stepwire dash": "stepwire dashboard",
    "stepwire logs --fold-s": "stepwire logs --fold-similar",
    "stepwire why 10": "stepwire why 1001",
    "stepwire why train.0": "stepwire why train.0",
    "stepwire why train-": "stepwire why train-7.out",
    "stepwire why old/": r"stepwire why old/my\ run.log",
    "stepwire sbatch --on-hang=req": "stepwire sbatch --on-hang=requeue",
    "stepwire sbatch -N2 --hang-after 5m jo": "stepwire sbatch -N2 --hang-after 5m job.sh",
    "stepwire report --output=jo": "stepwire report --output=job.sh",
}


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    fabric = Fabric(tmp_path_factory.mktemp("completion"))
    fabric.env |= {"HOME": str(fabric.cwd.parent), "TERM": "dumb"}
    fabric.run("srun", "-J", "train", "true")
    fabric.run("down")
    (fabric.cwd / "old").mkdir()
    for name in ("train-7.out", "old/my run.log", "job.sh"):
        fabric.touch(name)
    yield fabric
    fabric.close()


def after_tab(fabric, shell, setup, lines):
    """Each line as it stands after a Tab. Ctrl-T, which `setup` binds, prints it and clears it."""
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = fabric.start("-c", *shell, program="setsid", **terminal)
    os.close(theirs)

    def answer(keys, pattern):
        os.write(ours, keys.encode())
        seen = b""
        while not (match := re.search(pattern, seen)):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 65536)
        return match

    try:
        answer(f"{setup}; PS1=rea''dy\n", rb"ready")
        return [answer(f"{line}\t\x14", rb"<<(.*)>>")[1].decode().rstrip() for line in lines]
    finally:
        process.kill()
        os.close(ours)


def test_bash(past):
    show = """bind -x '"\\C-t": echo "<<$READLINE_LINE>>"; READLINE_LINE='; """
    lines = {**COMPLETED, "stepwire why tr": "stepwire why train"}  # the job, and the file
    assert after_tab(past, ["bash", "--norc"], show + BASH_LINE, lines) == [*lines.values()]


def test_zsh(past):
    need(shutil.which("zsh"), "zsh is not installed")
    show = 'show() { print -r "<<$BUFFER>>"; BUFFER=; }; zle -N show; bindkey -e; bindkey "^T" show; '
    assert after_tab(past, ["zsh", "-f"], show + ZSH_LINE, COMPLETED) == [*COMPLETED.values()]


def test_fish(past):
    need(shutil.which("fish"), "fish is not installed")
    script = f"{FISH_LINE}; for line in $argv; echo (complete -C $line | cut -f1); end"
    offers = past.out("--no-config", "-c", script, *COMPLETED, program="fish").splitlines()
    assert offers == [line.replace("\\ ", "\0").split()[-1].replace("\0", " ") for line in COMPLETED.values()]


def test_a_state_folder_that_hangs_costs_only_the_jobs(fabric):
    (fabric.home / "jobs/7").mkdir(parents=True)
    os.mkfifo(fabric.home / "jobs/7/job")
    env = {"_STEPWIRE_COMPLETE": "bash_complete", "COMP_WORDS": "stepwire why ", "COMP_CWORD": "2"}
    started = time.monotonic()
    assert fabric.out(env=env, timeout=60) == "file,\n"
    assert time.monotonic() - started > 2, "nothing hung"
