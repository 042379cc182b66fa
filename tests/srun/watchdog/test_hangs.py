"""Which jobs --on-hang=cancel ends, on the local back end. They run side by side, as each takes seconds."""

import json
import shlex
import sys

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.timeout(400)

GUARD = "--hang-after=2", "--on-hang=cancel"
VERDICT_SECONDS = 240
"""Each look starts several processes, so on a busy machine a verdict takes many times the limit."""


def loop(body, seconds=0.4):
    return f"i=0; until [ -e ../over ]; do i=$((i+1)); {body}; sleep {seconds}; done"


def step(script):
    return f"stepwire srun -n1 --overlap sh -c {shlex.quote(script)}"


CHECKPOINT = "exec 3>ckpt; " + loop(r"printf 'a\0' >&3")
HEALTHY = {
    "checkpoint": step(CHECKPOINT),
    "appended by a child": step("mkdir logs; " + loop("echo alive; sh -c 'echo row >>logs/rows'")),
    "far away": step(loop("echo $i >>../far")),
    "quiet service": f"{step('exec sleep 600')} & {step(loop('echo step $i'))}",
    "script beside a quiet step": f"{step('exec sleep 600')} & {loop('echo step $i')}",
}
HUNG = {
    "retries": step(loop('echo "$(date +%T) refused, retrying (attempt $i)"', 1)),
    "retries in a file": step(loop('echo "waiting for the lock, try $i" >>own.log', 1)),
    "heartbeat of the script": f"{step('exec sleep 600')} & {loop('echo alive', 1)}",
}


def submit(fabric, name, script, *options):
    (folder := fabric.cwd / name).mkdir()
    words = "--parsable", "-D", str(folder), "-oout", *GUARD, *options, "--wrap", script
    return fabric.out("sbatch", *words).strip()


def final_state(fabric, job):
    """Waits without polling, which would take a CPU from the watchdog."""
    fabric.run("logs", "-f", job, check=False, timeout=VERDICT_SECONDS)
    asked = "sacct", "-nXP", "-oState", "-j", job
    return wait_until(lambda: {fabric.out(*asked).split()[0]} - {"RUNNING", "COMPLETING"}).pop()


def test_progress_of_any_kind_spares_a_job_and_repeats_do_not(fabric):
    healthy = {name: submit(fabric, name, script) for name, script in HEALTHY.items()}
    for name in healthy:
        wait_until((fabric.cwd / name / "out").exists, what=name)
    hung = {name: submit(fabric, name, script) for name, script in HUNG.items()}
    for name, job in hung.items():  # they began later, so they are the clock
        assert final_state(fabric, job) == "CANCELLED", name
    told = {name: fabric.read(f"{name}/out") for name in healthy}
    assert [name for name, out in told.items() if b"is hung" in out] == []
    assert [name for name, out in told.items() if b"is quiet" in out] in ([], ["far away"])
    assert "ckpt" in fabric.out("why", healthy["checkpoint"]).splitlines()[0]
    fabric.touch("over")
    for name, job in hung.items():
        assert json.loads(fabric.out("why", "--json", job))["verdict"]["kind"] == "hang", name
    for name, job in healthy.items():
        assert final_state(fabric, job) == "COMPLETED", name


def test_a_job_that_computes_in_silence_is_told_of_and_lives_until_it_hangs(fabric):
    program = "import os, time\nwhile not os.path.exists('events'): sum(range(10**5))\ntime.sleep(600)"
    words = *GUARD, "--notify=cat >>events", sys.executable, "-c", program
    done = fabric.run("srun", *words, check=False, timeout=VERDICT_SECONDS)
    notices = [line for line in done.stderr.decode().splitlines() if "no progress" in line]
    assert "is quiet" in notices[0] and "rank 0" in notices[0] and "is hung" in notices[1]
    told = [json.loads(line) for line in fabric.read("events").splitlines()[:2]]
    assert [(each["event"], each["hung"]) for each in told] == [("hang", False), ("hang", True)]
    assert [each["verdict"]["kind"] for each in told] == ["healthy", "hang"]


def test_the_steps_of_an_allocation_are_judged_together(fabric):
    watched = f"stepwire srun -n1 --overlap {' '.join(GUARD)} sleep 600"
    script = (
        f"{watched} & {step('for i in $(seq 16); do echo step $i; sleep 0.5; done')}; echo done >&2; wait"
    )
    said = fabric.run("salloc", "sh", "-c", script, check=False, timeout=VERDICT_SECONDS).stderr
    assert 0 <= said.find(b"done") < said.find(b"is hung") < said.find(b"cancelling step")
