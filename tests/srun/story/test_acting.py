"""--on-failure on the local back end. The jobs run side by side, as some take seconds."""

import json
import os
import signal
import sys

import pytest

from tests.support import Fabric, wait_until

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
ON_N1 = (
    f"""srun sh -c 'echo step 7; [ $SLURMD_NODENAME != n1 ] || {{ echo "{ECC} $API_TOKEN" >&2; exit 1; }}'"""
)
RESET = "echo ConnectionResetError: Connection reset by peer >&2; exit 1"
ONE_FAILS = "srun -n2 sh -c '[ $SLURM_PROCID = 1 ] && {{ echo KeyError: 3 >&2; exit 1; }}; {}'"
SAVING = "for n in $(seq 22); do head -c 99999 /dev/zero >>ckpt; sleep 1; done; touch saved"
TOKEN = "k3y-0f-the-j0b-91837465"
HANGS = """import os, time
def load(): time.sleep(600)
def barrier(): time.sleep(600)
load() if os.environ["SLURM_PROCID"] == "1" else barrier()"""
TWICE = "--on-failure=requeue --max-requeues=2"
PEER = 'srun -N1 -n1 sh -c "[ $i = 1 ] && sleep 3 && echo KeyError: 3 >&2 && exit 1; sleep 600"'
JOBS = {
    "peers": ("--on-failure=cancel -N3", f"for i in 0 1 2; do {PEER} & done; wait"),
    "helper": ("--on-failure=cancel -n2", "srun -n1 sh -c 'sleep 2; exit 1' & srun -n1 sleep 24"),
    "stranded": ("--on-failure=cancel -n2", ONE_FAILS.format("sleep 600")),
    "fallback": ("--on-failure=requeue -n2", ONE_FAILS.format("sleep 600") + " || srun true"),
    "saving": ("--on-failure=cancel -n2", ONE_FAILS.format(SAVING)),
    "node": ("--on-failure=requeue -N2 -xn2", ON_N1),
    "needed": ("--on-failure=requeue --max-requeues=1 -N4", ON_N1),
    "forbidden": ("--on-failure=requeue --no-requeue -wn1", ON_N1),
    "of_srun": ("-N2", ON_N1.replace("srun", "srun --on-failure=requeue")),
    "tolerated": ("--on-failure=requeue -N2 -xn2", f"srun python3 -c pritn || true; {ON_N1}"),
    "nan": ("--on-failure=requeue", "srun sh -c 'echo step 4 loss 0.5; echo step 5 loss nan; exit 1'"),
    "counter": ("--on-failure=requeue", "srun sh -c 'echo Volatile uncorrectable ECC errors: 0; exit 1'"),
    "bug": ("--on-failure=requeue", "srun python3 -c 'pritn(1)'"),
    "again": ("--on-failure=requeue", f"srun sh -c 'echo step 5; {RESET}'"),
    "further": (TWICE, f"echo step 1$SLURM_RESTART_COUNT; {RESET}"),
    "sparse": (TWICE, "srun sh -c 'echo step 1$SLURM_RESTART_COUNT; exit 9'"),
    "rows": (TWICE, f"echo processed 1$SLURM_RESTART_COUNT/90; {RESET}"),
    "hidden": ("--on-failure=requeue -wn1", f"{ON_N1}; echo done"),
    "captured": (TWICE, f"x=$(srun sh -c 'echo step 77$SLURM_RESTART_COUNT; {RESET}')"),
    "itself": (
        "--on-failure=requeue --max-requeues=1",
        f'case $SLURM_RESTART_COUNT in "") scontrol requeue $SLURM_JOB_ID; sleep 600;; 1) {RESET};; esac',
    ),
    "hung": ("--hang-after=3 --on-hang=requeue --max-requeues=0 -n3", f"srun {sys.executable} -c '{HANGS}'"),
    "signalled": ("--on-failure=requeue", "kill -USR1 $$"),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    fabric = Fabric(tmp_path_factory.mktemp("acting"), API_TOKEN=TOKEN)
    fabric.run("up", "--nodes=4", "--cpus=32")
    for name, (options, script) in JOBS.items():
        (fabric.cwd / name).write_text(f"#!/bin/bash\n#SBATCH -o {name}.out {options}\n{script}\n")
    fabric.bash("; ".join(f"sbatch {name}" for name in JOBS))
    yield fabric
    fabric.close()


pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("acting")]


def ended(fabric, name):
    def job():
        found = json.loads(fabric.out("jobs", "--json", f"--name={name}"))
        return found["ended"] and found

    found = wait_until(job, 120, f"the end of {name}")
    return found["state"], [each["action"] for each in found["story"]], found


@pytest.mark.parametrize(
    ("name", "state", "actions", "said"),
    [
        ("node", "COMPLETED", ["requeue", None], "without n1 (1 of 3): rank 0 on n1 failed"),
        ("needed", "FAILED", ["requeue", "none"], "n1 is not left out, since the job could never run"),
        ("forbidden", "FAILED", ["none"], "--no-requeue"),
        ("of_srun", "COMPLETED", ["requeue", None], "without n1"),
        ("tolerated", "COMPLETED", ["requeue", None], "without n1"),
        ("nan", "FAILED", ["none"], "the fault is in its code"),
        ("counter", "FAILED", ["none"], "the fault is in its code"),
        ("bug", "FAILED", ["none"], "the fault is in its code"),
        ("again", "FAILED", ["requeue", "none"], "no new progress"),
        ("further", "FAILED", ["requeue", "requeue", "none"], "--max-requeues is 2"),
        ("sparse", "FAILED", ["requeue", "requeue", "none"], "--max-requeues is 2"),
        ("rows", "FAILED", ["requeue", "requeue", "none"], "--max-requeues is 2"),
        ("hidden", "COMPLETED", [], "is not requeued, as its script exited with 0"),
        ("itself", "COMPLETED", [None, "requeue", None], "(1 of 1)"),
        ("hung", "CANCELLED", ["cancel"], "hangs in load"),
        ("signalled", "FAILED", ["none"], "on purpose"),
        ("stranded", "FAILED", ["cancel"], "the others only waited"),
        ("peers", "COMPLETED", ["cancel"], "and 1 other step: a task had failed"),
        ("fallback", "COMPLETED", ["cancel"], "the others only waited"),
    ],
)
def test_what_becomes_of_a_job(jobs, name, state, actions, said):
    assert ended(jobs, name)[:2] == (state, actions)
    assert said in jobs.read(f"{name}.out").decode()


def test_a_rank_that_saves_a_checkpoint_is_spared(jobs):
    assert ended(jobs, "saving")[:2] == ("FAILED", [])
    assert (jobs.cwd / "saved").exists()


def test_a_step_at_rest_outlives_a_failed_step_of_another_program(jobs):
    assert ended(jobs, "helper")[:2] == ("COMPLETED", [])


def test_a_fallback_that_works_draws_no_advice(jobs):
    ended(jobs, "fallback")
    assert b"not requeued" not in jobs.read("fallback.out")


def test_captured_steps_count_as_progress_and_are_not_shown(jobs):
    _, actions, job = ended(jobs, "captured")
    assert actions == ["requeue", "requeue", "none"]
    assert [each["reach"]["step"] for each in job["story"]] == [None] * 3


def test_the_story_is_told_and_holds_no_secret(jobs):
    job = ended(jobs, "node")[2]
    assert job["nodes"] == ["n3", "n4"]
    assert json.loads(jobs.out("why", "node", "--json"))["story"] == job["story"]
    line = f"attempt 0 reached step 7: requeued without n1; rank 0 on n1 failed: {ECC}"
    assert line in jobs.out("why", "node") and line in jobs.out("jobs")
    page = jobs.out("report", "node", "-o", "-")
    assert "requeued without n1" in page and TOKEN not in page
    (stored,) = jobs.home.rglob(f"{job['id']}/ruling-*")
    assert ECC.encode() in stored.read_bytes() and TOKEN.encode() not in stored.read_bytes()


def test_dependents_never_see_the_attempt_that_is_requeued(fabric):
    fabric.bash(
        """job=$(sbatch --parsable --on-failure requeue --wrap '[ "$SLURM_RESTART_COUNT" ] || exit 7')
        sbatch -d afternotok:$job --wrap 'touch failed'; sbatch --wait -d afterok:$job --wrap true"""
    )
    assert not (fabric.cwd / "failed").exists()


@pytest.mark.parametrize("meanwhile", ["scancel", "crash"])
def test_while_the_ruling_is_made(fabric, meanwhile):
    """The hook for the failure comes first, and here holds the ruling up."""
    hook = "--notify=[ $STEPWIRE_EVENT = end ] || { touch told; until [ -e go ]; do sleep 0.1; done; }"
    script = '[ "$SLURM_RESTART_COUNT" ] || exit 7'
    job = fabric.out("sbatch", "--parsable", "--on-failure=requeue", hook, "--wrap", script).strip()
    wait_until((fabric.cwd / "told").exists)
    if meanwhile == "scancel":
        fabric.run("scancel", job)
    else:
        os.kill(*fabric.pids("controller"), signal.SIGKILL)
    fabric.touch("go")
    expected = ("CANCELLED", []) if meanwhile == "scancel" else ("COMPLETED", ["requeue", None])
    assert ended(fabric, "wrap")[:2] == expected
