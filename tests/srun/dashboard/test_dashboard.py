import asyncio
import os
import random
import re
import signal
import sys
import time

import pytest

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.frames import Exit, Notice, SourceLost, TaskExited, WorkerChanged
from stepwire.srun.backends.local.backend import LocalBackend
from stepwire.srun.dashboard.escapes import coloured, plain
from stepwire.srun.dashboard.pane import LineFilter, Pane
from stepwire.srun.dashboard.query import ERRORS
from stepwire.srun.dashboard.steps import PaneScope, Steps
from tests.srun.dashboard.dashboard_support import Stage, Terminal, seated

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def test_only_colours_survive():
    line = b"old\r\x1b[2J\x1b]0;title\x07\x1b[1;31mred\x1b[0m [b]x\x00\xff\xc2\x9b\x1b]52;c;open"
    segments = coloured(line)
    assert "".join(each.text for each in segments) == r"red [b]x\x00\xff\x9b52;c;open"
    assert segments[0].style.bold and segments[0].style.color.number == 1 and not segments[1].style
    assert plain(b"1%\r2%\r\n\x1b[32mok\x1b[m") == "2%\nok"


def test_errors_are_told_from_metrics():
    text = "val_error 3\nerror=0.1\n0 errors\nerror: 0.25\nKeyError: 'a'\n[ERROR] x\nno error"
    assert ERRORS.lines_in(text) == [4, 5]


def settle(pane):
    pane.poll()
    while pane.busy:
        pane.advance()
    return [row.strip.text for row in pane.rows]


@pytest.mark.parametrize("quota", [10**9, 16_000])
def test_scrolling_meets_every_line_once_or_its_gap(tmp_path, quota):
    stage, dice = Stage(tmp_path, 2, segment_bytes=2000, quota_bytes=quota), random.Random(1)
    lines = [f"line {number}" for number in range(1500)]
    data = rest = "".join(f"{line}\n" for line in lines).encode()
    while rest:
        cut = dice.choice([1, 3, 40, 200])
        stage.write(0, rest[:cut])
        stage.write(1, b"other\n")
        rest = rest[cut:]
    steps = Steps(stage.backend.catalog(), 1, None, None)
    steps.refresh()
    pane = Pane(steps, PaneScope("n1"))
    pane.shape(200, 10, LineFilter())
    assert settle(pane) == lines[-10:]
    walks = []
    for way in (-7, 7):
        seen, before = {}, None
        while before != (before := [row.place for row in pane.rows]):
            seen |= {row.place: row.strip.text for row in pane.rows}
            pane.scroll(way)
            settle(pane)
        walks.append([seen[place] for place in sorted(seen)])
    assert walks[0] == walks[1] and pane.following
    if quota > len(data) * 100:
        assert walks[0] == lines
    else:
        (gap,) = (row for row in walks[0] if row.startswith("gap"))
        size, offset = map(int, re.match(r"gap of (\d+) bytes after byte (\d+): removed", gap).groups())
        assert walks[0] == [
            *data[:offset].decode().splitlines(),
            gap,
            *data[offset + size :].decode().splitlines(),
        ]


def test_following_pausing_searching_and_saving(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stage = Stage(tmp_path, 4)
    stage.write(1, b"ValueError: early\n", 1)
    for task in range(4):
        stage.write(task, "".join(f"t{task} row {number}.\n" for number in range(300)).encode())

    async def use():
        async with seated(stage.backend, 1) as seat:
            stage.write(0, b"bar 10%")
            await seat.see("[b]staged", "n4 ● running", "t3 row 299.", "bar 10%")
            stage.write(0, b"\rbar 20%")
            await seat.see("bar 20%", without=["bar 10%"])
            await seat.see("paused", after="space")
            stage.write(2, b"while away\n")
            await seat.see("t0 row 0.", after="home", without=["while away"])
            await seat.see("while away", "bar 20%", after="space", without=["paused"])
            await seat.see("t3 row 77.", after="/ space 7 7 . enter")
            await seat.see("t2 row 77.", after="n")
            await seat.see("ValueError: early", "zoom", after="e", without=["t0 row"])
            await seat.see("stderr only", "ValueError", after="escape end 2", without=["t1 row"])
            await seat.see("t1 row 5.", after="2 f space 5 . enter", without=["ValueError", "row 6."])
            await seat.see("n1 task 0: t0 row 5.", "n4 task 3: t3 row 5.", after="m")
            await seat.see("saved", after="s")
            (saved,) = tmp_path.glob("*.log")
            assert saved.read_text() == "".join(
                f"n{task + 1} task {task}: t{task} row 5.\n" for task in range(4)
            )
            for size in ((1, 1), (10, 4), (80, 24)):
                await seat.pilot.resize_terminal(*size)
            await seat.see("n4 task 3: t3 row 5.", "q quit")

    asyncio.run(use())


def test_trouble_comes_first_among_a_thousand_nodes(tmp_path):
    stage = Stage(tmp_path, 1000)
    for task in range(1000):
        stage.write(task, f"hello from {task}.\n".encode())
    stage.add(900, TaskExited(900, Exit(code=3), 0))
    stage.add(5, TaskExited(5, Exit(signal=9), 0))
    stage.collector.note(
        stage.step, Notice("silent", "task 700 is mute", time.time_ns(), [700]), time.time_ns()
    )

    async def use():
        async with seated(stage.backend, 1, size=(80, 24)) as seat:
            await seat.see("✗ ✗ ◆ ●", "n901 ✗ exit 3", "failed first", "hello from 900.")
            await seat.see("n701 ◆ silent", "task 700 is mute", after="right right")
            await seat.see("n701", "n702", "page 117 of 167", after="o")
            await seat.see("hello from 704.", "page 118 of 167", after="]")
            await seat.click("hello from 705.")
            await seat.click("hello from 705.")
            await seat.see("hello from 705.", without=["hello from 704."])
            stage.collector.note(stage.step, SourceLost(705, "no sign of life"), time.time_ns())
            await seat.see("n706 ! lost", "cut here: no sign of life")

    asyncio.run(use())


def test_a_job_of_many_steps_is_picked_survives_a_restart_and_is_cancelled(inside):
    inside.run("up", "--nodes", "2", "--cpus", "4")
    task = "echo step $SLURM_STEP_ID here; until [ -e go ]; do sleep 0.05; done; echo went on; sleep 600"
    script = f"""
        stepwire srun -N1 -n1 -w n1 --overlap bash -c '{task}' &
        stepwire srun -N1 -n1 -w n2 --overlap --forward-files 'side.*' bash -c 'echo aside >side.log; {task}'
        wait"""
    inside.run("sbatch", "-N2", "-J", "pair", "--wrap", script)

    async def use():
        async with seated(LocalBackend()) as seat:
            await seat.see("pair", ".batch", "1.1 ")
            await seat.see("step 0 here", "step 1 here", "side.log: aside", after="enter")
            os.kill(inside.pids("controller")[0], signal.SIGKILL)
            inside.touch("go")
            await seat.see("went on", "side.log: aside", after="right enter", without=["n1 "])
            await seat.see("side.log ● running", "task 0 of ", after="t")
            await seat.see("Cancel step", after="c")
            await seat.see("running", after="n", without=["Cancel step"])
            await seat.see("✗ SIG", after="c y")
            await seat.see("CANCELLED", after="m c J")

    asyncio.run(use())


def test_in_a_real_terminal(fabric):
    fabric.run("up", "--nodes", "2")
    task = r"printf '\033]0;mine\007\033]52;c;eA==\007\033[2J\033[38;5;200mpink\033[0m [red]\n'; sleep 600"
    fabric.run("srun", "--detach", "-N2", "bash", "-c", task)
    step = fabric.running_step()
    terminal = Terminal(fabric, step)
    terminal.see("n1 ● running", "n2 ● running", "pink [red]")
    y, row = next((y, row) for y, row in enumerate(terminal.screen.display) if "pink" in row)
    assert terminal.screen.buffer[y][row.index("pink")].fg == "ff00d7"
    assert b"mine" not in terminal.received and b"]52" not in terminal.received
    terminal.resize(160, 40)
    terminal.process.send_signal(signal.SIGWINCH)
    terminal.see("c cancel")
    terminal.type(b"q")
    assert terminal.close() == 0 and fabric.status()["steps"]

    fabric.run("down")
    terminal = Terminal(fabric, step)
    terminal.see("pink [red]")
    terminal.type(b"\x03")
    assert terminal.close() == 0


def test_without_a_terminal_it_points_to_logs(fabric):
    done = fabric.run("dashboard", check=False)
    assert done.returncode and b"stepwire logs" in done.stderr and done.stderr.count(b"\n") == 1


def test_damage_and_a_missing_end_are_shown(tmp_path):
    stage = Stage(tmp_path, 1)
    for line in (b"before\n", b"spoilt\n", b"after\n"):
        stage.write(0, line)
    (segment,) = tmp_path.glob("1/*/*.seg")
    segment.write_bytes(segment.read_bytes().replace(b"spoilt", b"SPOILT"))
    catalog = stage.backend.catalog
    stage.backend.catalog = lambda: Catalog(catalog().files, revive=lambda: False)

    async def use():
        async with seated(stage.backend, 1) as seat:
            await seat.see("before", "gap of 7 bytes after byte 7: the journal is damaged", "after")
            await seat.see("n1 ! lost", "cut here: the journal has no end record", without=["SPOILT"])

    asyncio.run(use())


def test_one_printing_rank_gets_the_room_a_header_and_a_plot(tmp_path):
    stage = Stage(tmp_path, 4)
    for step in range(1, 41):
        bar = f"\rtrain: {step}%|{'█' * step:100}| {step}/100 [00:10<00:15, 4.00it/s, loss={1 / step:.3f}]"
        stage.write(0, bar.encode(), 1)

    async def use():
        async with seated(stage.backend, 1, size=(80, 24)) as seat:
            await seat.see("step 40/100 · loss 0.025 · 4 it/s · 15s left", "loss=0.025]", "● n[2-4] running")
            await seat.see("drawn over", "loss=0.125]", without=["loss=0.025]"], after="/ = 0 . 1 2 5 enter")
            await seat.see("loss=0.025]", after="escape")
            await seat.see("0.025 ┤", " rate", after="v")

    asyncio.run(use())


def test_a_search_goes_to_a_state_of_a_bar_far_up(tmp_path):
    stage = Stage(tmp_path, 1)
    stage.write(0, b"one\ntwo\n\rbar 1\rbar nan\r")
    stage.write(0, b"bar 3\nbehind\n" + b"filler\n" * 200)

    async def use():
        async with seated(stage.backend, 1) as seat:
            await seat.see("filler", without=["behind"])
            await seat.see("two", "behind", without=["bar 3"], after="/ n a n enter")
            await seat.see("bar 3", after="escape")

    asyncio.run(use())


def test_the_verdict_the_stacks_and_the_list(inside):
    inside.run("sbatch", "--wait", "-a1-3", "-Jsweep", "--wrap", "exit $SLURM_ARRAY_TASK_ID", check=False)
    inside.run("srun", "-N2", "-Jbroken-" + "x" * 60, "sh", "-c", "echo last words; exit 137", check=False)
    stuck = "import time\ndef read_shard(): print('reading'); time.sleep(600)\nread_shard()"
    inside.run("srun", "--detach", "-Jzombie", sys.executable, "-c", stuck)

    async def use():
        async with seated(LocalBackend(), size=(80, 24)) as seat:
            await seat.see("1001_*", "exit 3 ", "exit 137 2 ", " reading", without=["1001_2"])
            await seat.see("by state", after="s")
            await seat.see("filter by words", after="?")
            await seat.see("1001_*", after="? / s w e e enter", without=["zombie"])
            await seat.see("1001_1 ", "1001_3 ", after="enter")
            await seat.see("zombie", "1001_*", after="escape escape")
            await seat.see("last words", after="/ b r o k enter", without=["zombie"])
            await seat.see("zombie", " reading", after="escape / z o enter", without=["broken"])
            await seat.see("n1 ● running", after="enter")
            await seat.see("read_shard (<string>:2)", after="x")
            await seat.see("task 0 on n1: sleeping", "│ reading", after="escape d")

    asyncio.run(use())


def test_each_worker_that_writes_has_a_pane(tmp_path):
    stage = Stage(tmp_path, 1)
    stage.add(0, *(WorkerChanged(0, rank, time.time_ns()) for rank in range(3)))
    stage.write(0, b"launching\n")
    stage.write(0, b"from zero\n", rank=0)

    async def use():
        async with seated(stage.backend, 1) as seat:
            await seat.see("rank 0: from zero")
            await seat.see("rank 0 on n1", "task 0 on n1", "no output:  ● rank 1-2", after="t")
            stage.write(0, b"from two\n", rank=2)
            stage.add(0, WorkerChanged(0, 2, time.time_ns(), True, Exit(code=3)))
            await seat.see("rank 2 on n1 ✗ exit 3", "from two", "● rank 1 running")
            stage.write(0, b"\rbar 1\rbar 2", rank=0)
            stage.write(0, b"shutting down\n")
            stage.add(0, WorkerChanged(0, 1, time.time_ns(), True, Exit(signal=15)))
            await seat.see("✗ rank 1 failed", "shutting down", without=["2shutting", "rank 1 on"])
            await seat.see("from zero", "bar 2", after="enter", without=["from two", "launching", "shutting"])

    asyncio.run(use())


def test_a_log_file_is_not_called_a_job(fabric):
    (fabric.cwd / "run.log").write_text("a line\n")
    terminal = Terminal(fabric, "run.log")
    try:
        terminal.see("stepwire  run.log", "a line")
    finally:
        terminal.type(b"q")
        terminal.close()
