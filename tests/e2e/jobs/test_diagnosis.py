"""Grouping tasks, `stepwire why`, the failure summary and --warn-silent."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from stepwire.daemons.node.probe import Prober
from stepwire.fabric.journal.ledger import first_state
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.schemas.steps import Placement, StepInfo, StreamState, TaskState
from stepwire.srun.diagnosis import remembered
from stepwire.srun.diagnosis.gather.tails import visible_lines
from stepwire.srun.diagnosis.read.groups import group_tasks, with_victims_as_one
from stepwire.srun.reading.overview import all_jobs
from tests.support import Fabric, wait_until

NOW = 10**12


def groups_of(lines, silences=None, exits=None):
    """For tasks that run eight to a node, and have been silent for a minute unless told otherwise."""
    count = len(lines)
    info = StepInfo(key=StepKey(1, 0), name="train", task_count=count, started_ns=1)
    nodes = [Placement(f"gpu{at // 8:x}z", tuple(range(at, min(at + 8, count)))) for at in range(0, count, 8)]
    state = first_state(info, nodes)
    for source in state.sources:
        source.joined_ns = 1
    for task in range(count):
        state.streams[task * 2] = StreamState(last_output_ns=NOW - int((silences or {}).get(task, 60) * 1e9))
    for order, (task, exit) in enumerate((exits or {}).items()):
        state.tasks[task] = TaskState(task // 8, exit, NOW - 1000 + order)
    return group_tasks(state, {task: [line] for task, line in enumerate(lines)}, now_ns=NOW)


@pytest.mark.parametrize(
    "line",
    [
        "[rank{task}]: Watchdog caught timeout: SeqNum=41 ran for 6000{odd:02} milliseconds",
        "2026-01-02 03:04:{odd:02},{task:03} rank {task:2} on gpu{node:x}z timed out",
        "<Store at 0x7f{task:x}a> pid={task}1 local_rank={local} loss=0.{task}",
    ],
)
def test_ranks_hosts_and_clocks_do_not_set_lines_apart(line):
    lines = [line.format(task=n, node=n // 8, local=n % 8, odd=n == 20) for n in range(64)]
    lines[7] = "loading shard 7"
    odd, rest = groups_of(lines)
    assert (odd.tasks, odd.odd, len(rest.tasks), rest.odd) == ([7], True, 63, False)


def test_a_task_that_is_one_barrier_behind_stands_out():
    assert groups_of([f"rank {n} at barrier {13 - (n == 9)}" for n in range(16)])[0].tasks == [9]


def test_silence_stands_out_among_equal_lines_and_among_different_ones():
    talking = dict.fromkeys(set(range(24)) - {3, 4}, 0.1)
    assert groups_of(["working"] * 24, talking)[0].tasks == [3, 4]
    assert groups_of(["stuck" if n in (3, 4) else "x" * n for n in range(24)], talking)[0].tasks == [3, 4]


def test_the_killed_task_comes_before_the_many_that_timed_out():
    exits = {task: Exit(code=1) for task in (30, *range(64)) if task != 7} | {7: Exit(signal=15)}
    hung, rest = groups_of(["timeout"] * 64, exits=exits)
    assert (hung.tasks, hung.failed_first, rest.failed_first, rest.example) == ([7], False, True, 30)


def test_lines_are_what_a_terminal_would_show_and_cannot_steer_one():
    data = b"\x1b[31mred\x1b[0m\r\n\n10%\r20%\r\n\x1b]0;title\x07\xff\x01\x1b\n"
    assert visible_lines(data) == ["red", "20%", r"\xff\x01\x1b"]


def why(fabric, *args):
    return json.loads(fabric.out("why", "--json", *args))


def detached(fabric, tasks, script, *flags):
    return fabric.out("srun", "--detach", "-O", "-n", tasks, *flags, "bash", "-c", script).strip()


TIMEOUTS = """if [ $SLURM_PROCID = 7 ]; then echo loading shard; exec sleep 600; fi
    echo "$(date +%T.%N) rank $SLURM_PROCID timed out" >&2; exit 1"""


def test_the_summary_puts_the_hung_task_before_63_timeouts(cluster):
    with open(cluster.cwd / "err", "wb") as err:
        srun = cluster.start("srun", "-O", "-N2", "-n64", "bash", "-c", TIMEOUTS, stderr=err)
    cluster.running_step()
    wait_until(lambda: [len(group["tasks"]) for group in why(cluster)["groups"]] == [1, 63])
    cluster.await_text("err", b"Exited with exit code 1")
    srun.terminate()
    srun.wait()
    lines = cluster.read("err").decode().splitlines()
    summary = [line for line in lines if line.startswith("stepwire: ")]
    assert summary == lines[-len(summary) :]
    assert summary[0].startswith("stepwire: rank 7 on n1 did not reach the collective")
    summary = summary[-5:]
    assert "64 of 64 tasks" in summary[0]
    assert "task 7 on n1: signal 9" in summary[1]
    assert summary[2].endswith("| loading shard")
    assert "63 tasks (0-6,8-63) on n[1-2]: exit code 1; task " in summary[3]
    assert summary[4].endswith("timed out")


def test_the_summary_has_stderr_of_the_first_failure_and_quiet_hides_it(cluster):
    script = "[ $SLURM_PROCID = 1 ] || exit 0; seq 5 >&2; echo progress; exit 3"
    done = cluster.run("srun", "-N2", "bash", "-c", script, check=False)
    assert done.stderr.decode().splitlines()[-4:] == [
        "stepwire:   task 1 on n2: exit code 3, failed first",
        *(f"stepwire:     | {n}" for n in (3, 4, 5)),
    ]
    assert "task 1 on n2: exit code 3, failed first" in cluster.out("why")
    assert b"stepwire:" not in cluster.run("srun", "-Q", "-N2", "bash", "-c", script, check=False).stderr


def test_no_summary_for_a_step_that_was_only_cancelled(cluster):
    srun = cluster.start("srun", "-n2", "bash", "-c", "echo up; sleep 600", stderr=subprocess.PIPE)
    srun.stdout.readline()
    cluster.run("scancel", cluster.running_step())
    assert b"stepwire:" not in srun.communicate()[1]
    assert why(cluster)["verdict"]["summary"] == "the step was cancelled"


def test_a_thousand_tasks_fit_on_one_screen(cluster):
    script = 'echo "$SLURM_PROCID" | tr 0-9 a-j >&2; [ $SLURM_PROCID != 777 ]'
    cluster.run("srun", "-O", "-N2", "-n1000", "sh", "-c", script, check=False)
    lines = cluster.out("why", env={"LINES": "24", "COLUMNS": "80"}).splitlines()
    assert len(lines) <= 24
    assert lines[0] == "rank 777 on n2 failed: exit code 1, after: hhh"
    assert "task 777 on n2: exit code 1" in lines[5]
    assert "more tasks in" in lines[-1]
    assert sum(len(group["tasks"]) for group in why(cluster)["groups"]) == 1000


def test_tasks_are_compared_across_the_steps_of_a_job(cluster):
    step = 'srun --overlap -N1 -n1 sh -c "echo $word $n; exec sleep 600" &'
    loop = f"for n in $(seq 6); do word=ready; [ $n = 4 ] && word=refused; {step}\ndone; wait"
    job = cluster.bash(f"sbatch --parsable -o out --wrap '{loop}'").stdout.decode().strip()
    wait_until(lambda: cluster.read("out").count(b"\n") == 6)
    wait_until(lambda: len(why(cluster, job)["groups"]) == 3)
    lines = cluster.out("why", job).splitlines()[-7:]
    assert lines[1].startswith(f"* task 0 of step {job}.")
    assert lines[2] == "    | refused 4"
    assert lines[3].startswith("  5 tasks of steps ")
    assert lines[5].startswith("  batch script on n1")
    wait_until(
        lambda: cluster.out("why", job).startswith("the job has 6 running steps, and none stands out\n")
    )


SERVICE = "echo joining; [ $RANK = 2 ] || echo serving; exec sleep 600"
STARTS = {
    "one step": "srun -n4 sh -c 'RANK=$SLURM_PROCID; {}'",
    "a step for each": "for n in 0 1 2 3; do RANK=$n srun --overlap -N1 -n1 sh -c '{}' & done; wait",
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_rank_that_was_left_behind_is_still_named_after_scancel(cluster, start):
    job = cluster.out("sbatch", "--parsable", "-n4", "--wrap", start.format(SERVICE)).strip()
    wait_until(lambda: why(cluster, job)["verdict"]["kind"] == "hang")
    live = why(cluster, job)["verdict"]
    cluster.run("scancel", job)
    wait_until(lambda: why(cluster, job)["state"] == "CANCELLED")
    later = why(cluster, job)["verdict"]
    assert (later["kind"], later["cause"]) == ("hang", "joining")
    assert (later["step"], later["ranks"]) == (live["step"], live["ranks"])
    assert "was cancelled" in later["evidence"][-1]


def test_a_script_is_not_blamed_for_a_step_that_cannot_be_explained(cluster):
    step = "srun -n2 sh -c 'echo Connection closed by peer >&2; exit 1'"
    job = int(cluster.run("sbatch", "--parsable", "--wait", "-n2", "--wrap", step, check=False).stdout)
    found = why(cluster, job)["verdict"]
    assert (found["kind"], found["step"]) == ("error", f"{job}.0")
    assert found["summary"] == "ranks lost a peer, and it is not clear which"


def test_the_jobs_of_an_array_are_compared(cluster):
    script = "echo result $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 2 ]"
    done = cluster.run("sbatch", "--parsable", "--wait", "--array=0-4", "--wrap", script, check=False)
    job = int(done.stdout)
    verdict, _, *lines = cluster.out("why", job).splitlines()
    assert verdict.startswith(f"the batch script of job {job}_2 on ")
    assert lines[0] == f"array {job} (wrap): 5 jobs, FAILED"
    odd, rest = [line for line in lines if "batch script" in line]
    assert odd.startswith(f"* batch script of job {job}_2 on ")
    assert rest.startswith(f"  4 batch scripts of jobs {job}_[0-1,3-4]")
    assert f"\nstep {job}_3.batch (batch): COMPLETED" in cluster.out("why", f"{job}_3")


def activities(fabric, step):
    return {
        task["task"]: group["activity"] for group in why(fabric, step)["groups"] for task in group["tasks"]
    }


def test_activities(cluster):
    script = "case $SLURM_PROCID in 0) (while :; do :; done); true;; 1) sleep 600;; 2) kill -STOP $$;; esac"
    step = detached(cluster, 3, script)
    wait_until(lambda: activities(cluster, step) == {0: "computing", 1: "sleeping", 2: "stopped"})
    assert "no task is running a Python process" in cluster.out("why", "--stacks", step)


def test_a_task_that_we_hold_up_is_not_called_hung(tmp_path):
    fabric = Fabric(tmp_path, STEPWIRE_STEP_QUOTA="1M")
    try:
        fabric.start("srun", "yes")  # nobody reads it
        step = fabric.running_step()
        wait_until(lambda: activities(fabric, step) == {0: "back-pressure"})
        assert "blocked by back-pressure" in fabric.out("why")
    finally:
        fabric.close()


def test_a_node_that_does_not_answer_is_named(cluster):
    step = detached(cluster, 2, "echo up; sleep 600", "-N2")
    wait_until(lambda: activities(cluster, step) == {0: "sleeping", 1: "sleeping"})
    (stepd,) = cluster.pids("stepd", "n2")
    os.kill(stepd, signal.SIGSTOP)
    try:
        assert "note: no answer from n2" in cluster.out("why", step)
    finally:
        os.kill(stepd, signal.SIGCONT)


def test_a_missing_py_spy_is_said_plainly(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr("stepwire.__path__", [str(tmp_path / "lib/python3/site-packages/stepwire")])
    (probe,) = Prober().probe({0: os.getpid()}, stacks=True)
    assert (probe.stacks, "py-spy is not installed" in probe.stack_error) == ([], True)


def test_a_tasks_parent_does_not_hide_a_native_program(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "stepwire.daemons.node.sensors.tools.stack_tools.native_stack", lambda *_, **__: ["main (solver.c:1)"]
    )
    solver = shutil.copy(shutil.which("cat"), tmp_path)
    titled = "from stepwire.daemons.slurm.task.parent import set_title; set_title('task')"
    command = [sys.executable, "-c", f"{titled}; import subprocess; subprocess.run([{solver!r}])"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as parent:
        parent.stdin.write(b"up\n")
        parent.stdout.readline()
        (probe,) = Prober().probe({0: parent.pid}, stacks=True)
    assert probe.stacks == [["main (solver.c:1)"]]


def test_a_pending_job_and_an_unknown_one(cluster):
    first = cluster.out("sbatch", "--parsable", "--wrap", "sleep 600").strip()
    second = cluster.out("sbatch", "--parsable", "-d", f"afterok:{first}", "--wrap", "true").strip()
    assert cluster.out("why", second) == f"job {second} (wrap): PENDING\nreason: Dependency\n"
    failed = cluster.run("why", "99", check=False)
    assert (failed.returncode != 0, failed.stderr.count(b"\n")) == (True, 1)


def test_each_silence_is_reported_once_to_srun_and_to_viewers(cluster):
    script = """warned() { until [ $(grep -c silent err) = $1 ]; do sleep 0.05; done; }
        warned 1; sleep 1.5; echo awake; warned 2"""
    with open(cluster.cwd / "err", "wb") as err:
        cluster.run("srun", "--warn-silent=1", "bash", "-c", script, stderr=err)
    assert cluster.read("err").count(b"task 0 on n1 has been silent for 1s") == 2
    assert cluster.run("logs").stderr.count(b"has been silent") == 2


def test_a_divergence_is_traced_back_beyond_the_end_of_the_output(cluster):
    loop = "for n in range(40000): print(f'step {n} loss={1.5 if n < 9000 else 1e999}', flush=n % 500 == 0)"
    cluster.run("srun", sys.executable, "-c", loop)
    assert why(cluster)["verdict"]["cause"] == "the loss is infinite from step 9000"


def test_a_divergence_is_traced_back_into_a_large_batch(cluster):
    text = "''.join(f'step {n} loss={1.5 if n < 9000 else 1e999}\\n' for n in range(60000))"
    cluster.run("srun", sys.executable, "-c", f"import sys; sys.stdout.write({text})")
    assert why(cluster)["verdict"]["cause"] == "the loss is infinite from step 9000"


def test_jobs_shows_each_cause_and_remembers_it(cluster, monkeypatch):
    leak = "import os; raise KeyError(os.environ['HF_TOKEN'])"
    cluster.run("srun", sys.executable, "-c", leak, check=False, env={"HF_TOKEN": "s3cr3t-0123456789"})
    assert "KeyError" in cluster.out("jobs") and "s3cr3t" not in cluster.out("jobs")
    cluster.run("srun", sys.executable, "-c", "raise MemoryError('no room')", check=False)
    cluster.run("srun", "true")
    *_, failed, completed = map(json.loads, cluster.out("jobs", "--json").splitlines())
    assert (failed["cause"], failed["fault"], completed["cause"]) == ("MemoryError: no room", "limit", None)
    assert cluster.out("jobs").splitlines()[-2].endswith("failed: MemoryError: no room")

    monkeypatch.setenv("STEPWIRE_HOME", str(cluster.home))
    monkeypatch.setattr(remembered, "_SETTLED_NS", 0)
    first = remembered.causes_of(all_jobs("local"))
    monkeypatch.setattr(remembered, "_READING_SECONDS", -1)
    assert remembered.causes_of(all_jobs("local")) == first
    (cluster.home / "causes").write_bytes(b"damaged")
    causes, unread = remembered.causes_of(all_jobs("local"))
    assert unread and not any(causes)


LOADER = """
import multiprocessing, os, sys, time
def load(queue, rank):
    for n in range(int(sys.argv[1]) if rank else 5):
        queue.put(n)
    raise OSError("image file is truncated") if rank else SystemExit
queue, rank = multiprocessing.Queue(int(sys.argv[2])), int(os.environ["SLURM_PROCID"])
multiprocessing.get_context("fork").Process(target=load, args=(queue, rank), daemon=True).start()
for step in range(1, 6 + 1000 * rank):
    queue.get(); time.sleep(0.15); print("step", step if rank else step + 500, flush=True)
"""


@pytest.mark.parametrize(("batches", "prefetched"), [(12, 2), (40, 40)], ids=["at once", "long before"])
def test_a_rank_that_waits_for_its_crashed_loader_is_named(cluster, batches, prefetched):
    words = [sys.executable, "-c", LOADER, str(batches), str(prefetched)]
    step = cluster.out("srun", "--detach", "-n2", *words).strip()
    wait_until(lambda: f"step {batches}\n" in cluster.out("logs", step, "--rank=1", check=False))

    def stalled():
        found = json.loads(cluster.out("why", "--json", step))["verdict"]
        return found if found["kind"] != "healthy" else None

    found = wait_until(stalled)
    assert f"the last progress was step {batches}" in str(found["evidence"])
    if prefetched > 10:
        assert not found["ranks"] and found["summary"].endswith("all but rank 1 have completed")
    else:
        assert (found["kind"], found["ranks"], found["fault"]) == ("hang", [1], "code")
    cluster.run("scancel", step)
    cluster.run("wait", step, "--for=end", check=False)
    assert stalled()["cause"] == ("cancelled" if prefetched > 10 else "OSError: image file is truncated")


def test_a_listing_shows_the_failure_that_a_script_went_past(cluster):
    for script in ("srun sh -c 'echo KeyError: 7; exit 1'; true", "srun true"):
        cluster.run("sbatch", "-W", "--wrap", script)
    *_, failed, good = map(json.loads, cluster.out("jobs", "--json").splitlines())
    assert (failed["state"], failed["cause"]) == ("COMPLETED", "KeyError: 7") and good["fault"] is None


def test_victims_show_the_lines_of_the_one_who_writes():
    info = StepInfo(key=StepKey(1, 0), name="train", task_count=4, started_ns=NOW - 10**9)
    state = first_state(info, [Placement("n1", (0, 1, 2, 3))])
    state.sources[0].joined_ns, state.streams[2] = 1, StreamState(last_output_ns=NOW)
    groups = with_victims_as_one(group_tasks(state, {1: ["step 9"]}, now_ns=NOW, blamed=[3]))
    assert [(group.tasks, group.lines) for group in groups] == [([3], []), ([0, 1, 2], ["step 9"])]
    assert groups[1].speaker == 1


def test_members_whose_errors_differ_in_numbers_are_told_apart(cluster):
    (cluster.cwd / "vol2").write_bytes(b"\xe9")
    (cluster.cwd / "read.py").write_text("import sys\nopen(f'vol{sys.argv[1]}', encoding='utf-8').read()\n")
    script = f"{sys.executable} read.py $SLURM_ARRAY_TASK_ID"
    job = cluster.out("sbatch", "--parsable", "-W", "-a0-2", "--wrap", script, check=False).strip()
    said = cluster.out("why", job)
    assert re.search(f"job {job}_1 has: FileNotFoundError.*vol1", said) and "alike but for numbers" in said
    said = cluster.out("why", f"{job}_2")
    assert 'read.py", line 2' in said.splitlines()[1] and f"step {job}_2.batch" in said
    cluster.run("srun", "./vol2", check=False)
    assert "failed: execve(): ./vol2: Permission denied" in cluster.out("why")


def test_what_did_not_stop_a_job_is_mentioned(cluster):
    crash = "import threading; (t := threading.Thread(target=lambda: {}['lr'])).start(); t.join()"
    cluster.run("srun", sys.executable, "-c", crash, check=False)
    assert "a thread or process of rank 0 crashed: KeyError: 'lr'" in cluster.out("why")
    stays = f"{crash}; import os; os.dup2(os.pipe()[0], 0); breakpoint()"
    step = cluster.out("srun", "--detach", sys.executable, "-c", stays).strip()
    wait_until(lambda: b"(Pdb)" in cluster.run("logs", step, check=False).stdout)
    said = cluster.out("why", "--no-stacks", step)
    assert "rank 0 waits in a debugger" in said and "has crashed: KeyError: 'lr'" in said


def test_a_task_that_never_prints_is_not_silent(cluster):
    step = detached(cluster, 2, "[ $SLURM_PROCID = 0 ] && echo up; sleep 600")
    wait_until(lambda: "| up" in cluster.out("why", step))
    heads = {
        line.split()[1]: line for line in cluster.out("why", step).splitlines() if line.startswith("  task")
    }
    assert ("silent for" in heads["0"], "silent" in heads["1"]) == (True, False)
