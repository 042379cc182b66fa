"""Which lines are progress."""

import pytest

from stepwire.schemas.progress import Progress

STANDING = [
    "heartbeat: still alive",
    "2026-12-31 09:14:{n:02},123 INFO heartbeat",
    "[17671738{n:02}.25{n}] ok",
    "heartbeat {n}",
    "heartbeat seq={n} rss=10{n}.5MB uptime {n}s",
    "[{n}] still alive",
    "still at step 40 after {n} s",
    "Connection refused, retrying in {n}.5 seconds (attempt {n}/100)",
    "attempt {n} failed: server unavailable",
    "retry #{n}: could not reach db1:5432",
    "waiting for the lock ({n})",
    "waiting for server, try {n} of 50",
    "{n} retries left",
    "Retrying (Retry(total={n}, connect=None)) after <HTTPConnection object at 0x7f3a{n}c>",
    " 50%|#####| 50/100 [00:{n:02}<00:10, 5.{n}it/s]",
    "stepwire: step 1.0 is quiet: {n} s",
]
ADVANCING = [
    "step {n} loss=0.5",
    "{n}",
    "t = {n}.5 s",
    "loss=0.{n}",
    "processing 2020-03-{n:02}",
    "tokens 9000000000{n}",
    "heartbeat: step {n}",
    "heartbeat: processed {n}00 rows",
    "still running, {n} files done",
    "waiting for {n} jobs",
    "attempt 1: downloading shard_{n}.tar",
    "attempt {n}: loss=0.{n}",
    " 50%|#####| {n}/100 [00:10<00:10, 5.0it/s]",
]


def last_progress(lines):
    progress = Progress()
    for second, line in enumerate(lines, 1):
        progress.add_output(0, line, second)
    return progress.last_ns()


@pytest.mark.parametrize("form", STANDING + ADVANCING)
def test_lines(form):
    lines = [form.format(n=n) + "\n" for n in range(1, 13)]
    assert last_progress(lines) == 12 if form in ADVANCING else last_progress(lines) <= 1


def test_a_loop_of_several_lines_stands_unless_a_step_moves():
    assert last_progress(["connecting\n", "  File a.py, line 3\n", "OSError: no route\n"] * 4) == 3
    assert last_progress(["batch 1\n", "batch 2\n"] * 4) == 8


def test_open_lines_count_when_they_were_written():
    assert last_progress(["."] * 9) == 9
    assert last_progress(["alive\n", "al", "ive", "\n"]) == 1
    assert last_progress(["\rstep 1", "\rstep 1"]) == 1


@pytest.mark.parametrize(
    ("name", "line", "advances"),
    [
        ("data.csv", "0,0,0", True),
        ("train.log", "12:00:{n:02} step {n}", True),
        ("train.log", "12:00:{n:02} retrying, attempt {n}", False),
        ("last_seen", "17671738{n:02}", False),
        ("heartbeat.txt", "ok", False),
    ],
)
def test_files(name, line, advances):
    progress = Progress()
    assert [progress.advances_file(name, [line.format(n=n)]) for n in range(3)] == [True, advances, advances]


def test_our_own_notice_in_a_file_is_no_progress():
    assert not Progress().advances_file("out", ["srun: step 1.0 is hung: the job has made no progress"])
