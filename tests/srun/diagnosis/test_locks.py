"""Real locks of real processes, from the sensor to the verdict."""

import fcntl
import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from stepwire.daemons.host import processes
from stepwire.daemons.node.probe import Prober
from stepwire.schemas.locks import LOCKS, Lock, Locks
from stepwire.schemas.status import TaskProbe
from tests.srun.diagnosis.probed import verdict_on_probes
from tests.support import Fabric, wait_until

PRELUDE = """
import fcntl, os, struct, subprocess, sys, time
def fd(name): return os.open(name, os.O_RDWR | os.O_CREAT)
def flock(name, how=fcntl.LOCK_EX): fcntl.flock(fd(name), how)
def posix(name, start=0, size=0): fcntl.lockf(fd(name), fcntl.LOCK_EX, size, start)
def ofd(name): fcntl.fcntl(fd(name), fcntl.F_OFD_SETLKW, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
def child(code):
    global kept
    code = PRELUDE + code + "; print(flush=True); sys.stdin.read()"
    (kept := subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)).stdout.readline()
def take_lock(name):
    file = open(name, "w")
    while True:
        try: return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError: time.sleep(0.05)
"""


@pytest.fixture
def start(tmp_path):
    """Each rank does its first part, and when all have, its second. Returns their processes."""

    def run(*ranks):
        started = []
        for first, second in ranks:
            code = f"{PRELUDE}PRELUDE = {PRELUDE!r}\n{first}\nprint(flush=True); input()\n{second}\ninput()"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            started.append(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes))
            )
            stack.callback(started[-1].kill)
            assert started[-1].stdout.readline()
        for each in started:
            os.write(each.stdin.fileno(), b"\n")
        return {rank: each.pid for rank, each in enumerate(started)}

    with ExitStack() as stack:
        yield run


def verdict_with(roots, words, *, stacks=False):
    def look():
        verdict = verdict_on_probes(Prober().probe(roots, stacks=stacks))
        return words in "\n".join(verdict.lines) and verdict

    return wait_until(look)


@pytest.fixture(params=["open", "yama"])
def kernel(request, monkeypatch):
    """Under Yama, a thread's system call cannot be read."""
    if request.param == "yama":
        read = processes.read_proc
        monkeypatch.setattr(
            processes, "read_proc", lambda pid, name: b"" if "syscall" in name else read(pid, name)
        )


IDLE = ("open('a', 'a')", "")


@pytest.mark.parametrize("call", ["flock", "posix", "ofd"])
def test_the_holder_the_waiter_and_the_file_are_named(start, kernel, tmp_path, call):
    roots = start((f"{call}('b')", ""), ("", f"{call}('a')"), IDLE, (f"child('{call}(\"a\")')", ""))
    verdict = verdict_with(roots, "the lock on")
    assert verdict.summary == f"rank 3 on n1 holds the lock on {tmp_path}/a, for which rank 1 waits"
    assert (verdict.kind, verdict.ranks) == ("hang", [3])
    assert "\n".join(verdict.lines).count("the lock on") == 1


@pytest.mark.parametrize(
    ("ranks", "guilty", "words"),
    [
        ([("posix('a', 0, 5)", ""), ("posix('a', 5, 5)", ""), ("", "posix('a', 6, 1)")], [1], "rank 2 waits"),
        ([("posix('a')", ""), ("flock('a')", ""), ("", "flock('a')")], [1], "rank 2 waits"),
        ([("flock('a', 1)", ""), ("flock('a', 1)", ""), ("", "flock('a')")], [0, 1], "hold the lock"),
        (
            [("flock('a')", ""), ("flock('b')", "flock('a')"), ("", "flock('b')")],
            [0],
            "/b, which rank 1 holds",
        ),
        (
            [("flock('a')", "flock('b')"), ("flock('b')", "flock('a')"), ("", "flock('a')")],
            [0, 1],
            "each other's",
        ),
        ([IDLE, ("flock('a')", "flock('a')")], [1], "which it holds itself"),
    ],
    ids=["ranges", "kinds", "readers", "chain", "circle", "itself"],
)
def test_only_what_is_in_the_way_is_blamed(start, ranks, guilty, words):
    assert verdict_with(start(*ranks), words).ranks == guilty


def test_a_holder_outside_the_job_is_named_by_its_process(start, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    holder = start(("flock('a')", ""))[0]
    verdict = verdict_with(start(IDLE, ("", "flock('a')")), f"which process {holder} (python")
    assert verdict.ranks == [1] and "of job 77 holds on n1, outside this step" in verdict.summary


def test_a_holder_at_work_does_not_hang(start):
    roots = start(("flock('a')", "while True: pass"), ("", "flock('a')"))
    assert verdict_with(roots, "/a, which rank 0 holds").kind != "hang"


def test_processes_of_one_rank_that_take_turns_do_not_hang(start):
    roots = start(("child('flock(\"a\")')", "flock('a')"))
    assert verdict_with(roots, "/a, which its process").kind != "hang"


def test_a_worker_is_named_and_not_its_launcher(start):
    worker = "os.environ.update(TORCHELASTIC_RUN_ID='1', RANK='5'); child('flock(\"a\")')"
    assert verdict_with(start((worker, ""), ("", "flock('a')")), "for which rank 1 waits").ranks == [5]


def test_waiters_that_poll_are_told_by_their_stacks(start):
    filelock = "import filelock; lock = filelock.FileLock('x.lock')"
    roots = start(
        (f"{filelock}; lock.acquire()", ""), (filelock, "lock.acquire()"), ("", "take_lock('x.lock')"), IDLE
    )
    assert verdict_with(roots, "x.lock, for which ranks 1-2 wait", stacks=True).ranks == [0]


def test_the_file_of_a_poller_is_seen_though_it_is_hardly_ever_open(start):
    holder = start(("flock('x')", ""))[0]
    roots = start(("import filelock", "filelock.FileLock('x').acquire(poll_interval=0.005)"))
    assert "inferred" not in "".join(verdict_with(roots, f"/x, which process {holder} ", stacks=True).lines)


def probes_of(*readings):
    return [
        LOCKS.added_to(TaskProbe(task=n, pid=7, activity="sleeping"), each) for n, each in enumerate(readings)
    ]


def test_a_servers_lock_is_matched_across_nodes_and_a_nodes_own_is_not():
    def summary(held, **wants):
        return verdict_on_probes(probes_of(Locks(held=[held]), Locks(**wants)), nodes=["n1", "n2"]).summary

    served, log = Lock(b"/home/a.lock", "nfs4", True, 9, pid=7), Lock(b"/home/log", "nfs4", True, 5)
    mounted_elsewhere = Lock(b"/data/a.lock", "nfs4", True, 9, pid=7)
    named = "rank 0 on n1 holds the lock on /home/a.lock, for which rank 1 waits"
    assert (
        summary(mounted_elsewhere, wanted=[served]) == summary(served, perhaps_wanted=[log, served]) == named
    )
    here, there = (Lock(b"/tmp/a.lock", f"{boot} 8:1", False, 9) for boot in "ab")
    assert summary(here, wanted=[there]).endswith("/tmp/a.lock, which none of the ranks holds")
    assert "lock" not in summary(served, perhaps_wanted=[log])


def test_a_secret_in_the_path_stays_out_of_the_report(tmp_path):
    fabric, secret = Fabric(tmp_path), "Zq81xLk20PwMn47Rt"
    try:
        with open(fabric.cwd / f"{secret}.lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            task = ["sh", "-c", "echo step 1; exec flock $HF_TOKEN.lock true"]
            step = fabric.out("srun", "--detach", *task, env={"HF_TOKEN": secret}).strip()
            wait_until(lambda: secret in json.loads(fabric.out("why", "--json", step))["verdict"]["summary"])
            fabric.run("report", step, "-o", "page.html")
        page = fabric.read("page.html").decode()
        assert "waits for the lock on" in page and secret[:8] not in page
    finally:
        fabric.close()
