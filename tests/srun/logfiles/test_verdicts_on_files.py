"""The verdict on logs of the kinds that people have lying about."""

import sys

import pytest

import stepwire

STEPS = "step 1\nstep 2\nstep 3\nstep 4\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\nValueError: bad shard\n'
TIMEOUT = (
    "[E ProcessGroupNCCL.cpp:6] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)\n"
)
OOM = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n"
MPI_ABORT = "MPI_ABORT was invoked on rank {} in communicator MPI_COMM_WORLD\n"


def cancelled(what="STEP 7.0", why=""):
    return f"slurmstepd: error: *** {what} ON n1 CANCELLED AT 2025-01-01T00:00:00{why} ***\n"


def told(task, how):
    return f"srun: error: n{task}: task {task}: {how}\n"


def labelled(label, text):
    return "".join(f"{label}{line}\n" for line in text.splitlines())


def table(rank, local, code):
    return f"torch/distributed/run.py\n  rank : {rank} (local_rank: {local})\n  exitcode : {code} (pid: 5)\n"


def timeouts(*ranks):
    return "".join(f"[rank{rank}]:{TIMEOUT}" for rank in ranks)


KILL_THE_REST = cancelled() + told(0, "Terminated")
CASES = {
    "-K after an error": (
        TRACEBACK + told(2, "Exited with exit code 1") + KILL_THE_REST,
        "error",
        [2],
        "bad shard",
    ),
    "-K after a crash": (told(2, "Segmentation fault") + KILL_THE_REST, "killed", [2], "signal 11"),
    "-K with labels": (
        "0: a\n1: a\n" + told(1, "Bus error") + "0: " + KILL_THE_REST,
        "killed",
        [1],
        "signal 7",
    ),
    "scancel of a step": (
        cancelled() + told(2, "Exited with exit code 1"),
        "ended",
        [],
        "the step was cancelled",
    ),
    "scancel, told late": (
        "srun: Job step aborted\n" + told(2, "Killed") + cancelled(),
        "ended",
        [],
        "cancelled",
    ),
    "time limit after a crash": (
        told(2, "Bus error") + cancelled("JOB 7", " DUE TO TIME LIMIT"),
        "killed",
        [2],
        "then the job reached its time limit",
    ),
    "Slurm's step is no progress": (STEPS + cancelled(), "ended", [], "progress was step 4"),
    "error after a requeue": (
        cancelled("JOB 7", " DUE TO JOB REQUEUE") + STEPS + TRACEBACK,
        "error",
        [],
        "bad shard",
    ),
    "work after preemption": (
        cancelled("JOB 7", " DUE TO PREEMPTION") + STEPS,
        "unknown",
        [],
        "went on after",
    ),
    "lost node": (
        "srun: error: Node failure on n9\n" + cancelled(why=" DUE TO NODE FAILURE"),
        "killed",
        [],
        "node n9 failed",
    ),
    "memory": (OOM, "killed", [], "ran out of memory"),
    "memory, polled": (
        "slurmstepd: error: Job 7 exceeded memory limit (9 > 4)\n" + cancelled("JOB 7"),
        "killed",
        [],
        "out of memory",
    ),
    "memory of a worker": (table(6, 2, -9) + OOM, "killed", [6], "Out Of Memory"),
    "no step": ("srun: error: Unable to create step for job 7: no GPUs\n", "error", [], "no GPUs"),
    "local rank": (
        "[default0]:a\n" + labelled("[default2]:", TRACEBACK) + table(6, 2, 1),
        "error",
        [6],
        "t.py",
    ),
    "local rank alone": (labelled("[default2]:", TRACEBACK), "error", [2], "its local rank"),
    "a host is no rank": ("gpu-1: a\n" + labelled("gpu-2: ", TRACEBACK), "error", [], "on gpu-2"),
    "Horovod": (
        "[0]<stderr>:Horovod has been shut down.\n" + labelled("[1]<stderr>:", TRACEBACK),
        "error",
        [1],
        "bad shard",
    ),
    "one did not time out": ("[rank1]: hello\n" + timeouts(0, 2, 3), "hang", [1], "did not reach"),
    "nor did unseen ones": ("[rank1]: hello\n" + timeouts(0, 2, 5), "hang", [], "rank 1,3-4"),
    "its watchdog fired": (
        "[rank1]: failure detected by watchdog at work: 5\n" + timeouts(0, 2),
        "hang",
        [],
        "above 2",
    ),
    "aborted by the watchdog": (TIMEOUT + table(2, 2, -6), "hang", [], "timed out"),
    "DeepSpeed": (
        f"[ERROR] [launch.py:1:sigkill_handler] {['--flag'] * 200} exits with return code = -9\n",
        "killed",
        [],
        "signal 9",
    ),
    "LAMMPS": (
        "ERROR on proc 3: no atoms (a.cpp:4)\nLast command\n" + MPI_ABORT.format(3),
        "error",
        [3],
        "no atoms",
    ),
    "GROMACS": (
        "Fatal error:\nthe box\nis too small\n\nSee the manual\n",
        "error",
        [],
        "the box is too small",
    ),
    "VASP": (
        "| EEE ### |\n| no POSCAR |\n| I REFUSE TO CONTINUE WITH THIS SICK JOB |\n ---\n",
        "error",
        [],
        "no POSCAR",
    ),
    "mpirun's rank 0": (MPI_ABORT.format(0), "error", [0], "rank 0 failed"),
    "bash": ("job.sh: line 9: syntax error: unexpected end of file\nbye\n", "error", [], "syntax error"),
    "perhaps survived": ("job.sh: line 2: module: command not found\nok\n", "unknown", [], "module: command"),
    "TensorFlow's greeting": (
        "E0000 00:00 a.cc:1] Unable to register cuDNN factory\n",
        "unknown",
        [],
        "no cause found",
    ),
    "an abort after its reason": (
        "OMP: Error #15: Two runtimes are linked\nforrtl: error (76): Abort trap signal\n",
        "error",
        [],
        "Two runtimes",
    ),
    "a quota of PBS": (
        "Job 7.pbs killed due to exceeding scratch quota.\n   Exit Status:   271 (Signal 15 SIGTERM)\n",
        "killed",
        [],
        "PBS ended the job: Job 7.pbs killed due to exceeding scratch quota",
    ),
    "a prolog": ("salloc: Prolog failure on node n4\n", "killed", [], "Prolog failure on node n4"),
    "a workflow's footer after a kill for memory": (
        "rule sort:\n    threads: 4\n" + OOM + "Error in rule sort:\n    jobid: 3\n",
        "killed",
        [],
        "out of memory",
    ),
    "a tool's stderr in a workflow's report": (
        "Command error:\n  Loading a\n  Loading b\n  \n  Error in f(x) : no such gene\n\n" + "tidy up\n" * 3,
        "error",
        [],
        "failed: Command error: Error in f(x) : no such gene",
    ),
    "Julia's lost worker": (
        told(1, "Illegal instruction") + "Unhandled Task ERROR: EOFError: read end of file\n",
        "killed",
        [1],
        "Illegal instruction",
    ),
    "Perl's die": ("sort failed at run.pl line 9.\n", "error", [], "sort failed"),
    "a chore": ("rm: cannot remove 'x': No such file or directory\n", "unknown", [], "rm: cannot"),
    "a step that was retried": (told(0, "Aborted") + "again\n" * 9, "killed", [0], "goes on for 9 lines"),
    "clearing up": (TRACEBACK.replace("<module>", "_run_finalizers"), "unknown", [], "no cause found"),
    "logging": ("--- Logging error ---\n" + TRACEBACK, "unknown", [], "no cause found"),
}


@pytest.mark.parametrize("text, kind, ranks, words", CASES.values(), ids=CASES)
def test_verdict(tmp_path, text, kind, ranks, words):
    (tmp_path / "log").write_text(text)
    verdict = stepwire.why(tmp_path / "log")
    assert (verdict.kind, verdict.ranks) == (kind, ranks)
    assert words in "\n".join(verdict.lines)


def test_the_rank_that_why_names_can_be_read_behind_sruns_label(fabric):
    (fabric.cwd / "log").write_text("0: a\n1: [rank5]: b\n1: [rank6]: c\n1: d\n1: [default2]:[rank6]: e\n")
    assert fabric.out("logs", "log", "--rank", "6") == "[rank6]: c\n[default2]:[rank6]: e\n"
    assert fabric.out("logs", "log", "--task", "1").count("\n") == 4


def test_slurms_own_errors_are_listed(fabric):
    assert OOM in fabric.out("logs", "--errors", "-", input=(STEPS + OOM).encode())


def test_a_setting_is_not_plotted_beside_the_loss(fabric):
    (fabric.cwd / "log").write_text("decay=0.1\n" * 9 + "".join(f"step {n} loss=0.{n}\n" for n in range(5)))
    lines = fabric.out("metrics", "log").splitlines()
    assert "loss" in lines and "decay" not in lines


def test_a_crash_that_the_script_has_passed_over_and_an_unread_stderr(fabric):
    crash = f"srun {sys.executable} -c 'import os, time; time.sleep(1); os.kill(os.getpid(), 11)'; echo done"
    fabric.run("sbatch", "-W", "-oa.out", "-ea.err", "--wrap", crash)
    shown = fabric.out("why")
    assert "next: export PYTHONFAULTHANDLER=1" in shown and "`srun ... || exit`" in shown
    assert "a.err was not read" in fabric.out("why", "a.out")
    assert "was not read" not in fabric.out("why", "a.out", "a.err")
