"""`stepwire wait` on local nodes."""

import asyncio
import json
import signal
import threading

import psutil
import pytest

import stepwire
from stepwire.schemas.steps import StepInfo, StepState
from stepwire.srun.waiting import stalls, troubles, waiter
from tests.support import wait_until

HOLD = "until [ -e go ]; do sleep 0.1; done"


@pytest.fixture
def hasty(inside, monkeypatch):
    for module in (troubles, waiter):
        monkeypatch.setattr(module, "FAILURE_SECONDS", 0.5)
    return inside


def submit(fabric, script, *options, **settings):
    (fabric.cwd / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
    return fabric.out("sbatch", "--parsable", "-oout", *options, "job.sh", **settings).strip()


def wait(fabric, *words):
    done = fabric.run("wait", "--json", *words, check=False)
    assert not done.stderr
    return done.returncode, json.loads(done.stdout)


def outcome(waited):
    return waited.exit_code, waited.event, waited.state


def test_an_end_is_told_as_a_hook_hears_it_also_long_afterwards(fabric):
    script = "echo step 7/9 loss=0.25; echo 'ValueError: bad batch' >&2; exit 7"
    job = submit(fabric, script, "-Jtrain", "--notify=cat >payload")
    code, told = wait(fabric)
    assert (code, told["event"], told["state"], told["id"], told["name"]) == (
        1,
        "end",
        "FAILED",
        job,
        "train",
    )
    assert told["progress"].items() >= {"step": 7, "total": 9, "loss": 0.25}.items()
    assert json.loads(fabric.await_text("payload", b'"event": "end"')) == told
    said = fabric.run("wait", job, check=False)
    assert (said.returncode, said.stdout.decode()) == (1, told["text"] + "\n")
    assert told["text"].startswith(f"job {job} (train) has failed\n") and "bad batch" in told["text"]


def test_our_own_errors_have_a_code_of_their_own(fabric):
    fabric.touch("a.log")
    for words, cause in (
        (["99"], "no job 99"),
        (["--grep", "("], "not a regular expression"),
        (["--for", "end,fire"], "no event 'fire'"),
        (["--for", "line"], "add --grep"),
        (["--for", "end", "--hang-after", "5"], "add hang"),
        (["--timeout", "soon"], "not a duration"),
        (["./a.log"], "name the job"),
    ):
        done = fabric.run("wait", *words, check=False)
        assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (2, b"", 1)
        assert cause in done.stderr.decode()


def test_a_wait_in_the_queue_is_no_hang_and_ctrl_c_leaves_the_job_alone(fabric):
    first = submit(fabric, HOLD)
    job = submit(fabric, "true", f"--dependency=afterok:{first}")
    code, told = wait(fabric, job, "--hang-after=0.2", "--timeout=1.5")
    assert (code, told["event"], told["state"]) == (124, "timeout", "PENDING")
    # A shell that starts the tests in the background has them ignore SIGINT.
    waiting = fabric.start("wait", job, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    (reader,) = wait_until(psutil.Process(waiting.pid).children)
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(30) == 130
    wait_until(lambda: reader not in fabric.processes())
    fabric.touch("go")
    assert wait(fabric, job)[0] == 0


def test_the_timeout_holds_against_a_pattern_that_never_returns(fabric):
    job = submit(fabric, f"echo {'a' * 60}b; {HOLD}")
    fabric.await_text("out")
    code, told = wait(fabric, job, "--grep", "(a+)+$", "--timeout=0.5")
    assert (code, told["event"], told["state"], told["id"]) == (124, "timeout", "RUNNING", job)


def test_a_failed_step_that_the_script_gets_over_is_no_trouble_but_a_rank_that_leaves_others_waiting_is(
    hasty,
):
    task = "[ $SLURM_PROCID = 1 ] && echo ValueError: bad >&2 && exit 3; exec sleep 600"
    job = submit(hasty, f"srun false; {HOLD}; srun sh -c '{task}'", "-n2")
    assert outcome(stepwire.wait(f"{job}.0")) == (1, "end", "FAILED")
    with pytest.raises(TimeoutError, match="still RUNNING"):
        stepwire.wait(job, timeout=1.5)
    hasty.touch("go")
    waited = stepwire.wait(job, events=["hang,failure", "limit"])
    assert outcome(waited) == (3, "failure", "RUNNING") and waited.verdict.ranks == [1]
    with pytest.raises(TimeoutError):
        stepwire.wait(job, events="end", timeout=0.5)
    hasty.run("scancel", job)
    assert outcome(stepwire.wait(job)) == (1, "end", "CANCELLED")
    assert stepwire.wait(f"{job}.1").exit_code == 1
    never = stepwire.wait(f"{submit(hasty, 'sleep 1')}.0")
    assert outcome(never) == (1, "end", "COMPLETED") and "without a journal of step" in never.text


def test_a_member_that_fails_is_named_while_its_array_goes_on(hasty):
    job = submit(hasty, f"[ $SLURM_ARRAY_TASK_ID = 11 ] && exit 5; {HOLD}", "--array=1-12")
    waited = stepwire.wait(job)
    assert (waited.exit_code, waited.event, waited.data["id"]) == (3, "failure", f"{job}_11")
    hasty.touch("go")
    waited = stepwire.wait(job, events="end")
    assert outcome(waited) == (1, "end", "FAILED") and "--array=11" in waited.text
    assert stepwire.wait(f"{job}_1").exit_code == 0


def test_the_end_of_an_attempt_is_not_the_jobs_nor_the_steps(fabric):
    job = submit(
        fabric,
        "srun sh -c 'echo attempt ${SLURM_RESTART_COUNT:=0}; [ $SLURM_RESTART_COUNT = 1 ] || sleep 600'",
    )
    fabric.await_text("out", b"attempt 0")
    waits = [
        fabric.start("wait", *words)
        for words in ([job], [f"{job}.0"], [job, "--grep=attempt 1", "--for=line"])
    ]
    wait_until(lambda: all(psutil.Process(each.pid).children() for each in waits))
    fabric.run("scontrol", "requeue", job)
    assert [each.wait(60) for each in waits] == [0, 0, 0]


def test_hangs_go_by_the_jobs_own_limit_or_the_default_and_work_is_none(inside, monkeypatch):
    beats = "while :; do echo still waiting; sleep 0.5; done"
    own, unwatched = submit(inside, f"srun sh -c '{beats}'", "--hang-after=2"), submit(inside, "sleep 600")
    saving = submit(inside, "while :; do echo $RANDOM >>checkpoint; sleep 0.3; done")
    healthy = inside.start("wait", saving, "--hang-after=2")
    assert stepwire.wait(own).event == "hang"
    monkeypatch.setattr(troubles, "DEFAULT_SECONDS", 1.5)
    waited = stepwire.wait(unwatched)
    assert outcome(waited) == (3, "hang", "RUNNING") and waited.data["hung"] and waited.verdict.kind == "hang"
    with pytest.raises(TimeoutError):
        stepwire.wait(unwatched, hang_after=0, timeout=0.5)
    assert healthy.poll() is None
    assert "no progress" not in inside.out("logs", unwatched, "--json")  # nothing was saved in the job


def test_a_watchdog_that_acts_has_the_first_turn():
    def state(**options):
        info = StepInfo(key=stepwire.StepKey(1, 0), name="", task_count=1, started_ns=0, **options)
        return StepState(info, [])

    assert stalls.own_limit([state()]) is None
    assert stalls.own_limit([state(hang_seconds=60), state(hang_seconds=600)]) == 600
    assert stalls.own_limit([state(hang_seconds=600, on_hang="requeue")]) > 1200


def test_a_divergence_and_a_forecast_each_end_their_own_wait(inside):
    loop = "x=0.5; for i in $(seq 9000); do [ $i = 9 ] && x=nan; echo step $i/9000 loss=$x; sleep 0.1; done"
    job = submit(inside, loop, "-t1")
    diverged = stepwire.wait(job, events="divergence")
    assert outcome(diverged) == (3, "divergence", "RUNNING") and "NaN from step 9" in diverged.text
    assert json.dumps(diverged.data, allow_nan=False) and "loss nan" in diverged.data["progress"]["text"]
    late = stepwire.wait(job, events="limit")
    assert outcome(late) == (3, "limit", "RUNNING") and "next: --time=" in late.text


def test_lines_are_found_as_a_terminal_shows_them_and_quoted_as_they_may_be_sent_on(inside):
    script = rf"""printf 'is \e[32mready\e[0m? no\n 10%%|#\r 50%%|##\r 60%%|###\n'
        printf '%09000d needle %s %09000d\n' 0 $MY_TOKEN 0
        printf -- '-----BEGIN PRIVATE KEY-----\n%s\nc2hvcnQ=\n-----END PRIVATE KEY-----\n' {"QUJD" * 16}
        x=$(srun echo captured words)
        {HOLD}; printf 'listening on 80'; sleep 600"""
    job = submit(inside, script, env={"MY_TOKEN": "tulip2424"})

    def line(pattern):
        waited = stepwire.wait(job, grep=pattern)
        assert outcome(waited) == (0, "line", "RUNNING") and len(waited.text) < 2000
        assert not any(each in json.dumps(waited.data) for each in ("tulip", "c2hv", "captured words"))
        return waited.data["line"]["text"]

    assert line("is ready") == "is ready? no"
    assert line(r"^ 50%\|##$") == " 50%|##"
    assert line("captured w").startswith("(left out")
    assert "0 needle ********* 0" in line("needle")
    assert line("c2hvcnQ") == "*" * 8
    threading.Timer(0.5, inside.touch, ["go"]).start()
    assert line(r"on \d+$") == "listening on 80"


def test_a_line_counts_before_an_end_and_its_absence_only_if_it_was_needed(inside):
    job = submit(inside, "printf 'saved'; exit 1")
    assert stepwire.wait(job).exit_code == 1
    assert outcome(stepwire.wait(job, grep="saved")) == (0, "line", "FAILED")
    job = submit(inside, "true")
    waited = stepwire.wait(job, grep="saved")
    assert outcome(waited) == (0, "end", "COMPLETED") and "no line has matched" in waited.text
    assert outcome(stepwire.wait(job, grep="saved", events="line")) == (1, "end", "COMPLETED")


def test_asyncio_can_cancel_a_wait_and_await_another(inside):
    job = submit(inside, HOLD)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(stepwire.aio.wait(job), 0.5)
        wait_until(lambda: not [each for each in threading.enumerate() if each.name == "stepwire"])
        inside.touch("go")
        return await stepwire.aio.wait(job)

    assert outcome(asyncio.run(main())) == (0, "end", "COMPLETED")
    with pytest.raises(stepwire.NotFound):
        stepwire.wait(99)
    with pytest.raises(stepwire.UsageError):
        stepwire.wait(job, timeout=-1)
