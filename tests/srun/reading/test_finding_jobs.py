"""`stepwire jobs`, searches across jobs, and the types of the API."""

import json
import subprocess
import sys

import pytest

from stepwire.srun.api.types import RunOptions, SubmitOptions
from stepwire.srun.options.table import options_of
from tests.srun.dashboard.dashboard_support import Terminal
from tests.support import REPO

TYPED = """
import stepwire
stepwire.run(["true"], tiem=3)
job = stepwire.submit(wrap="true", time=3, nodes=(1, 2), array=range(3), hold=True)
assert job.info().state == "COMPLETE"
"""


def test_jobs_are_listed_and_searched(fabric):
    script = 'echo "loss $SLURM_ARRAY_TASK_ID"; exit $SLURM_ARRAY_TASK_ID'
    fabric.run("sbatch", "--wait", "-J", "sweep", "--array=0-1", "--wrap", script, check=False)
    fabric.run("srun", "-J", "single", "echo", "loss 7")

    def listed(*flags):
        return [json.loads(line) for line in fabric.out("jobs", "--json", *flags).splitlines()]

    sweep, single = listed()
    assert (sweep["state"], sweep["array"]) == ("FAILED", {"COMPLETED": "0", "FAILED": "1"})
    assert listed("--state", "failed") == [sweep] and listed("--name", "si*") == [single]
    assert listed("--until", "1d") == listed("--since", "2999-01-01") == []
    assert f"{sweep['id']}_[0-1]" in fabric.out("jobs").splitlines()[1]
    found = fabric.out("logs", "--all", "--since", "7d", "--grep", "loss [17]").splitlines()
    assert found == [f"{sweep['id']}_1.batch 0: loss 1", f"{single['id']}.0 0: loss 7"]


def test_all_attempts_read_as_one_log(fabric):
    script = 'echo "try ${SLURM_RESTART_COUNT:-0}"; [ "$SLURM_RESTART_COUNT" ] || '
    fabric.run("sbatch", "--wait", "--wrap", script + "{ scontrol requeue $SLURM_JOB_ID; sleep 60; }")
    assert fabric.out("logs", "--grep", "try") == "try 1\n"
    assert fabric.out("logs", "--grep", "try", "--attempt", "all") == "try 0\ntry 1\n"


def test_context_stays_within_a_stream(fabric):
    log = b"0: a\n0: b\n1: x\n0: hit\n1: y\n0: c\n0: d\n0: e\n0: hit\n"
    said = fabric.out("logs", "-", "--grep", "hit", "-C1", input=log)
    assert said.split() == ["b", "hit", "c", "--", "e", "hit"]


@pytest.mark.parametrize("command, keywords", [("srun", RunOptions), ("sbatch", SubmitOptions)])
def test_every_option_has_a_type(command, keywords):
    names = {name for option in options_of(command) for name in (*option.names, *option.keywords)}
    untyped = {name.replace("-", "_") for name in names if len(name) > 1} - keywords.__optional_keys__
    assert untyped <= {"help", "usage", "version", "async"}


def test_mypy_finds_a_misspelt_option_and_state(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    done = subprocess.run([sys.executable, "-m", "mypy", tmp_path / "user.py"], cwd=REPO, capture_output=True)
    option, state = (line for line in done.stdout.decode().splitlines() if ": error:" in line)
    assert '"tiem"' in option and "COMPLETE'" in state


def test_a_row_is_one_line_on_a_narrow_terminal(fabric):
    fabric.run(
        "sbatch", "--wait", "-J", "a-long-sweep", "-a0-1", "--wrap", "exit $SLURM_ARRAY_TASK_ID", check=False
    )
    terminal = Terminal(fabric, command="jobs")
    try:
        terminal.see("SUBMITTED            NOTE", "1 completed, 1 failed")
    finally:
        terminal.close()
