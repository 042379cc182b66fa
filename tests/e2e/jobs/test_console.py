"""srun's input, its terminal, and what happens when it goes away."""

import fcntl
import hashlib
import os
import select
import struct
import subprocess
import sys
import termios

import psutil
import pytest

from tests.e2e.jobs.batch import final_state
from tests.support import STEPWIRE, alive, peak_mib, wait_until

MIB = 1 << 20


def test_input_flows_on_when_a_task_or_a_whole_node_is_done_with_it(cluster):
    data = os.urandom(24 * MIB)
    script = "case $SLURM_PROCID in 0) head -c 9 >/dev/null;; 1) ;; 2) exec <&-; sleep 0.3;; *) md5sum;; esac"
    shown = cluster.out("srun", "-N2", "-n5", "sh", "-c", script, input=data)
    assert shown.split() == [hashlib.md5(data).hexdigest(), "-"] * 2


def test_a_file_reaches_every_task_from_where_the_caller_stopped(cluster):
    data = os.urandom(24 * MIB + 1)
    (cluster.cwd / "data").write_bytes(b"header\n" + data)
    shown = cluster.bash("{ read header; srun -N2 -n3 md5sum; wc -c; } <data").stdout.decode()
    assert shown.split() == [hashlib.md5(data).hexdigest(), "-"] * 3 + ["0"]


def test_a_terminal_takes_large_input_too(cluster):
    (cluster.cwd / "data").write_bytes(b"line\n" * 60_000)
    cluster.bash("srun --pty sh -c 'head -n 60000 >copy' <data >/dev/null")
    assert cluster.read("copy") == cluster.read("data")


def test_input_for_one_task_and_for_none(cluster):
    for target, expected in (("1", ["0: 0", "1: 3"]), ("none", ["0: 0", "1: 0"])):
        shown = cluster.out("srun", "-l", "-N2", "-i", target, "wc", "-c", input=b"abc")
        assert sorted(shown.splitlines()) == expected


def test_input_waits_for_a_slow_task_instead_of_piling_up(cluster):
    script = "until [ -e go ]; do sleep 0.02; done; wc -c; until [ -e end ]; do sleep 0.02; done"
    srun = cluster.start("srun", "-N2", "sh", "-c", script, stdin=subprocess.PIPE)
    cluster.running_step()
    fd, block, total, sent = srun.stdin.fileno(), bytes(MIB), 300 * MIB, 0
    os.set_blocking(fd, False)
    while sent < total and select.select([], [fd], [], 0.5)[1]:
        sent += os.write(fd, block)
    assert sent < 32 * MIB
    cluster.touch("go")
    os.set_blocking(fd, True)
    while sent < total:
        sent += os.write(fd, block[: total - sent])
    srun.stdin.close()
    assert [int(srun.stdout.readline()) for _ in range(2)] == [total] * 2
    assert (
        max(map(peak_mib, [srun.pid, *cluster.pids("controller"), *cluster.pids("stepd")])) < total / MIB / 2
    )
    cluster.touch("end")
    assert srun.wait() == 0


class Terminal:
    """An interactive shell with job control, on a real terminal."""

    def __init__(self, fabric):
        self.fd, inner = os.openpty()
        resize(self.fd, 30, 100)
        self.text = b""
        take = "import os; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execlp('sh', 'sh', '-i')"
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), inner)
        self.shell = fabric.start("-c", take, program=sys.executable, start_new_session=True, **streams)
        os.close(inner)

    def type(self, text):
        os.write(self.fd, text.encode())

    def expect(self, text):
        def arrived():
            for _ in range(32):  # as slow as a real terminal
                if select.select([self.fd], [], [], 0.002)[0]:
                    self.text += os.read(self.fd, 65536)
            return text.encode() in self.text

        try:
            wait_until(arrived, what=text)
        finally:
            print(self.text[-4000:])
        self.text = self.text.partition(text.encode())[2]


def resize(fd, rows, columns):

    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


@pytest.fixture
def terminal(cluster):
    terminal = Terminal(cluster)
    yield terminal
    os.close(terminal.fd)
    terminal.shell.kill()


def test_a_backgrounded_srun_leaves_the_terminal_alone_until_fg(cluster, terminal):
    script = (
        "echo task-$((1+1)); until [ -e go ]; do sleep 0.02; done; echo still-$((1+1)); read x; echo got-$x"
    )
    terminal.type(f"{STEPWIRE} srun sh -c '{script}' &\n")
    terminal.expect("task-2")
    terminal.type("echo shell-$((2+2))\n")
    terminal.expect("shell-4")
    cluster.touch("go")
    terminal.expect("still-2")
    terminal.type("jobs\n")
    terminal.expect("Running")
    terminal.type("fg\nline\n")
    terminal.expect("got-line")


def test_ctrl_z_stops_the_printing_and_gives_the_keys_back_until_fg(cluster, terminal):
    script = (
        "echo task-$((1+1)); until [ -e go ]; do sleep 0.02; done; echo late-$((1+1)); read x; echo got-$x"
    )
    terminal.type(f"{STEPWIRE} srun sh -c '{script}'\n")
    terminal.expect("task-2")
    (srun,) = psutil.Process(terminal.shell.pid).children()
    terminal.type("\x1a")
    terminal.expect("Stopped")
    cluster.touch("go")
    wait_until(lambda: "late-2" in cluster.out("logs"))
    terminal.type("echo shell-$((2+2))\n")
    terminal.expect("shell-4")
    terminal.type("fg\n")
    terminal.expect("late-2")
    terminal.type("line\n")
    terminal.expect("got-line")


def test_two_ctrl_c_end_the_step(cluster, terminal):
    terminal.type(f"{STEPWIRE} srun sh -c 'echo task-$((1+1)); exec sleep 300'; echo code-$?\n")
    terminal.expect("task-2")

    def aborted():
        terminal.type("\x03")
        return not psutil.Process(terminal.shell.pid).children()

    wait_until(aborted)
    terminal.expect("one more within 1 sec")
    wait_until(lambda: not cluster.out("squeue", "-h"))


def test_a_cancelled_flood_gives_the_terminal_back_and_names_what_is_not_shown(cluster, terminal):
    terminal.type(f"{STEPWIRE} srun sh -c 'yes | head -c 300M; exec sleep 300'; echo code-$?\n")
    wait_until(lambda: any(step["unread_bytes"] > 250 * MIB for step in cluster.status()["steps"]))
    psutil.Process(terminal.shell.pid).children()[0].terminate()
    terminal.expect("of its output is not shown: `stepwire logs ")
    terminal.expect("code-137")


def test_pty_has_the_size_the_keys_and_the_exit_code(cluster, terminal):
    script = 'trap "stty size" WINCH; trap "exit 7" INT; stty size; while :; do sleep 0.05; done'
    terminal.type(f"{STEPWIRE} srun --pty sh -c '{script}'; echo code-$?; stty -a\n")
    terminal.expect("30 100")
    resize(terminal.fd, 40, 90)
    terminal.expect("40 90")
    terminal.type("\x03")
    terminal.expect("code-7")
    terminal.expect(" icanon")


TASK = "echo $$; until [ -e go ]; do sleep 0.02; done; echo finished"


def test_a_step_outlives_its_srun_and_says_so(cluster):
    srun = cluster.start("srun", "sh", "-c", TASK)
    srun.stdout.readline()
    step = cluster.running_step()
    srun.kill()
    wait_until(lambda: b"runs on" in cluster.run("logs", step).stderr)
    listed = cluster.run("squeue")
    assert f"sattach {step}".encode() in listed.stdout + listed.stderr
    cluster.touch("go")
    assert cluster.out("sattach", step).endswith("finished\n")
    assert final_state(cluster, step.partition(".")[0]) == "COMPLETED|0:0"


def test_on_disconnect_cancel_ends_the_step_and_records_why(cluster):
    srun = cluster.start("srun", "--on-disconnect=cancel", "sh", "-c", TASK)
    task = int(srun.stdout.readline())
    step = cluster.running_step()
    srun.kill()
    assert final_state(cluster, step.partition(".")[0]).startswith("CANCELLED")
    assert not alive(task)
    assert b"--on-disconnect=cancel" in cluster.run("logs", step).stderr


def test_detach_returns_at_once_and_the_files_are_still_written(cluster):
    step = cluster.out("srun", "--detach", "-o", "out", "sh", "-c", TASK).strip()
    cluster.touch("go")
    assert final_state(cluster, step.partition(".")[0]) == "COMPLETED|0:0"
    assert cluster.read("out").endswith(b"finished\n")
