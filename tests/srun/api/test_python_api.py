import asyncio
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import stepwire
from tests.support import REPO, wait_until

AWAIT_GO = "until [ -e go ]; do sleep 0.02; done"


def texts(events):
    return [each.text for each in events]


def test_importing_the_package_imports_nothing_else():
    code = "import sys; known = set(sys.modules); import stepwire; print(*set(sys.modules) - known)"
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=REPO) == b"stepwire\n"
    assert all(getattr(stepwire, name) for name in stepwire.__all__)


def test_run_wait_and_read(inside):
    script = "echo $GREETING $SLURM_PROCID; echo bad >&2; exit $SLURM_PROCID"
    env = {**os.environ, "GREETING": "hello"}
    step = stepwire.run(["sh", "-c", script], nodes=2, ntasks=2, env=env, output=Path("out/%t"))
    outcome = step.wait()
    assert (outcome.state, outcome.exit.code) == ("FAILED", 1)
    assert b"hello 1\n" in inside.read("out/1")
    [line] = step.logs(task=1, stream="stdout")
    assert (line.step, line.task, line.data) == (step.key, 1, b"hello 1\n")
    assert texts(stepwire.logs(step.key.job, step=0, node=line.node, stream="stderr")) == ["bad"]
    exits = [each for each in stepwire.logs(step.id, events=True) if isinstance(each, stepwire.TaskExit)]
    assert {each.task: each.exit.code for each in exits} == {0: 0, 1: 1}
    assert stepwire.Job(step.key.job).wait().state == "FAILED"
    step.cancel()


def test_signal_timeout_and_cancel(inside):
    step = stepwire.run(["sh", "-c", f"trap 'printf caught' USR1; echo ready; {AWAIT_GO}"])
    with step.logs(follow=True, stream="stdout") as lines:
        assert next(lines).text == "ready"
        step.signal("USR1")
        assert next(lines).data == b"caught"
    with pytest.raises(TimeoutError):
        step.wait(0.1)
    assert step.poll() is None
    step.cancel()
    assert step.wait().exit.signal in (signal.SIGTERM, signal.SIGKILL)


@pytest.mark.parametrize("on_disconnect, state", [("detach", "COMPLETED"), ("cancel", "CANCELLED")])
def test_what_becomes_of_a_step_when_its_program_ends(inside, on_disconnect, state):
    code = f"import stepwire, sys; print(stepwire.run(sys.argv[1:], on_disconnect={on_disconnect!r}).id)"
    step = inside.out("-c", code, "sh", "-c", AWAIT_GO, program=sys.executable).strip()
    if on_disconnect == "detach":
        inside.touch("go")
    assert list(stepwire.logs(step, follow=True, events=True))[-1].outcome.state == state


def test_without_follow_a_slow_reader_stops_at_what_was_there(inside):
    step = stepwire.run(["sh", "-c", f"echo early; {AWAIT_GO}; echo late"])
    wait_until(lambda: list(step.logs()))
    lines = step.logs()
    inside.touch("go")
    step.wait()
    assert texts(lines) == ["early"]


def test_scripts_as_text_path_or_command(inside):
    text = '#!/bin/sh\n#SBATCH -J named\necho "$SLURM_JOB_NAME" "$@"\n'
    (inside.cwd / "job.sh").write_text(text)
    assert texts(stepwire.submit(text, script_args=["--a b"]).logs(follow=True)) == ["named --a b"]
    assert texts(stepwire.submit(Path("job.sh"), job_name="mine").logs(follow=True)) == ["mine"]
    array = stepwire.submit(wrap="echo $SLURM_ARRAY_TASK_ID", array=range(6), dependency="singleton")
    assert sorted(texts(array.logs(follow=True))) == list("012345")


def test_following_a_step_that_has_yet_to_start(inside):
    job = stepwire.submit(wrap=f"echo script; {AWAIT_GO}; stepwire srun echo late; sleep 100")
    lines = job.logs(step=0, follow=True)
    inside.touch("go")
    assert texts(lines) == ["late"]
    job.cancel()
    assert job.wait().state == "CANCELLED"


@pytest.mark.parametrize("kind", [bytes, os.fsdecode, lambda path: Path(os.fsdecode(path))])
def test_paths_arrive_byte_for_byte(inside, kind):
    folder = os.fsencode(inside.cwd) + b"/caf\xc3\xa9 \xff'$x"
    os.mkdir(folder)
    job = stepwire.submit(wrap="pwd", chdir=kind(folder), output=kind(folder + b"/o\xfe.txt"))
    info = job.wait()
    assert (info.work_dir, info.stdout) == (folder, folder + b"/o\xfe.txt")
    assert Path(os.fsdecode(info.stdout)).read_bytes() == folder + b"\n"
    shown = inside.run("scontrol", "show", "job", job.id).stdout
    assert b"WorkDir=%s\n" % folder in shown and b"StdOut=%s/o\xfe.txt\n" % folder in shown


@pytest.mark.parametrize(
    "call, said",
    [
        (lambda: stepwire.run(["true"], ntask=2), "did you mean ntasks"),
        (lambda: stepwire.run(["true"], ntasks=2.5), "whole number"),
        (lambda: stepwire.run(["true"], ntasks=0), "ntasks"),
        (lambda: stepwire.run("echo hello"), "list of words"),
        (lambda: stepwire.run(["echo", 1]), "type int"),
        (lambda: stepwire.run(["echo", "\0"]), "character"),
        (lambda: stepwire.run(["true"], env={"A": 1}), "type int"),
        (lambda: stepwire.submit(), "either a script"),
        (lambda: stepwire.submit("missing.sh"), "cannot read the script"),
        (lambda: stepwire.submit("echo\necho"), "must start with #!"),
        (lambda: stepwire.submit(wrap="true", outptu="x"), "did you mean output"),
        (lambda: stepwire.logs(folow=True), "did you mean follow"),
        (lambda: stepwire.logs(tail=-1), "number of lines"),
        (lambda: stepwire.logs(task=[0.5]), "type float"),
    ],
)
def test_mistakes_are_raised_before_anything_starts(inside, call, said):
    with pytest.raises(stepwire.UsageError, match=said):
        call()
    assert not inside.processes()


def test_asyncio(inside):
    async def main():
        step, job = await asyncio.gather(
            stepwire.aio.run(["seq", "20000"]), stepwire.aio.submit(wrap="echo hi")
        )
        assert [int(line.text) async for line in step.logs(follow=True)] == list(range(1, 20001))
        assert (await step.wait()).state == (await job.wait()).state == "COMPLETED"
        assert [frame.data async for frame in stepwire.aio.logs(job.id, frames=True)] == [b"hi\n"]
        with pytest.raises(stepwire.NotFound):
            await anext(stepwire.aio.logs(999_999))

    asyncio.run(main())


def test_cancelled_coroutines_leave_no_thread_and_no_job(inside):
    inside.run("up", "--nodes", "1", "--cpus", "1")
    threads = threading.active_count()

    async def main():
        step = await stepwire.aio.run(["sh", "-c", f"{AWAIT_GO}; echo late"])
        lines = step.logs(follow=True)
        queued = stepwire.aio.run(["touch", "ran"], job_name="queued")
        for call in (step.wait(), stepwire.aio.Job(step.key.job).wait(), anext(lines), queued):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(call, 0.2)
            assert threading.active_count() == threads
        inside.touch("go")
        assert [line.text async for line in lines] == ["late"]

    asyncio.run(main())
    wait_until(lambda: not inside.out("squeue", "-h"))
    assert not (inside.cwd / "ran").exists()
