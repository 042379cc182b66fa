"""A step's output from task to viewer, with real processes."""

import hashlib
import json
import os
import random
import signal

import pytest

from stepwire.fabric.journal.disk import LocalDisk
from tests.support import Fabric, alive, peak_mib, wait_until

WAIT = "until [ -e go ]; do sleep 0.05; done"


def digest(stream):
    total = hashlib.sha256()
    while data := stream.read(1 << 20):
        total.update(data)
    return total.hexdigest()


@pytest.mark.parametrize(
    "around", [[], ["salloc", "-Q", "-N4", "stepwire"]], ids=["alone", "in an allocation"]
)
def test_labelled_lines_of_every_node_come_before_the_exit(fabric, around):
    srun = fabric.start(
        *around, "srun", "-N4", "--label-format", "{node}/{task}: ", "sh", "-c", f"echo tick; {WAIT}; exit 3"
    )
    assert sorted(srun.stdout.readline() for _ in range(4)) == [
        b"n%d/%d: tick\n" % (n + 1, n) for n in range(4)
    ]
    assert srun.poll() is None
    fabric.touch("go")
    assert srun.wait(60) == 3


def test_racing_commands_get_one_fabric(fabric):
    sruns = [fabric.start("srun", "printenv", "SLURM_JOB_ID") for _ in range(20)]
    assert len({int(srun.communicate(timeout=120)[0]) for srun in sruns}) == 20
    names = [each.name() for each in fabric.processes()]
    assert names.count("stepwire-contro") == 1 and len(fabric.pids("agent")) == 4


def test_200_megabytes_are_byte_exact_live_and_after_down(fabric):
    block = random.Random(1).randbytes(1_000_003)
    (fabric.cwd / "block").write_bytes(block)
    expected = hashlib.sha256(block * 200).hexdigest()
    srun = fabric.start("srun", "cat", *["block"] * 200)
    assert digest(srun.stdout) == expected and srun.wait(60) == 0
    fabric.run("down")
    assert digest(fabric.start("logs").stdout) == expected
    assert not fabric.status()["running"]


def test_a_stopped_reader_holds_the_flood_at_the_quota_and_loses_nothing(fabric):
    fabric.env["STEPWIRE_STEP_QUOTA"] = "16M"
    srun = fabric.start("srun", "sh", "-c", f"echo 0; {WAIT}; exec seq 30000000")
    assert srun.stdout.readline() == b"0\n"
    srun.send_signal(signal.SIGSTOP)
    fabric.touch("go")
    step = wait_until(lambda: next((each for each in fabric.status()["steps"] if each["stalled"]), None))
    assert step["journal_bytes"] < 24 << 20
    assert peak_mib(fabric.pids("stepd")[0]) < 64 and peak_mib(fabric.pids("controller")[0]) < 128
    srun.send_signal(signal.SIGCONT)
    assert digest(srun.stdout) == digest(fabric.start("30000000", program="seq").stdout)
    assert srun.wait(60) == 0
    late = fabric.run("logs", step["id"])
    missing = int(late.stderr.partition(b"gap of ")[2].split()[0])
    assert late.stdout.startswith(b"0\n1\n") and late.stdout.endswith(b"\n30000000\n")
    assert len(late.stdout) + missing == 258_888_899


def test_finished_steps_make_way_oldest_first(fabric):
    fabric.env["STEPWIRE_TOTAL_QUOTA"] = "8M"
    task = "echo $SLURM_JOB_ID; head -c 3000000 /dev/urandom"  # noise keeps its size on disk
    jobs = [fabric.run("srun", "sh", "-c", task).stdout.split()[0].decode() for _ in range(4)]
    wait_until(lambda: fabric.run("logs", f"{jobs[1]}.0", check=False).returncode)
    assert [not fabric.run("logs", f"{job}.0", check=False).returncode for job in jobs] == [
        False,
        False,
        True,
        True,
    ]


def test_attach_kill_the_viewer_and_attach_again(fabric):
    srun = fabric.start("srun", "sh", "-c", f"seq 3; {WAIT}; seq 4 6")
    step = fabric.running_step()
    for _ in range(2):
        viewer = fabric.start("sattach", step)
        assert [viewer.stdout.readline() for _ in range(3)] == [b"1\n", b"2\n", b"3\n"]
        viewer.kill()
    viewer = fabric.start("sattach", step)
    assert viewer.stdout.readline() == b"1\n"
    fabric.touch("go")
    assert viewer.stdout.read() == b"2\n3\n4\n5\n6\n" and srun.stdout.read() == b"1\n2\n3\n4\n5\n6\n"


def test_eight_viewers_one_of_them_stopped(fabric):
    def start(name, *args):
        with open(fabric.cwd / name, "wb") as file:
            return fabric.start(*args, stdout=file)

    srun = start("own", "srun", "-N2", "-l", "sh", "-c", f"echo 0; {WAIT}; seq 500000")
    step = fabric.running_step()
    viewers = [start(f"seen{n}", *(["sattach"] if n % 2 else ["logs", "-f"]), "-l", step) for n in range(8)]
    wait_until(lambda: all(fabric.read(f"seen{n}").count(b"\n") == 2 for n in range(8)))
    viewers[0].send_signal(signal.SIGSTOP)
    fabric.touch("go")
    assert [each.wait(90) for each in (srun, *viewers[1:])] == [0] * 8
    viewers[0].send_signal(signal.SIGCONT)
    assert viewers[0].wait(60) == 0
    own = fabric.read("own").splitlines()
    assert [line[3:] for line in own if line.startswith(b"1: ")] == [b"%d" % n for n in range(500001)]
    for n in range(8):
        assert fabric.read(f"seen{n}").splitlines()[2:] == own[2:]


def test_cancelling_a_step_that_never_exits_while_nobody_reads(fabric):
    srun = fabric.start("srun", "-N2", "sh", "-c", "trap '' TERM INT; echo $$ >pid.$SLURM_PROCID; exec yes")
    pids = [int(fabric.await_text(f"pid.{n}")) for n in range(2)]
    srun.terminate()
    wait_until(lambda: not any(map(alive, pids)))
    assert srun.wait(60) == 137


def test_a_cancelled_srun_still_writes_its_backlog_into_a_pipe(fabric):
    srun = fabric.start("srun", "sh", "-c", "head -c 30M /dev/zero; exec sleep 300")
    wait_until(lambda: any(step["journal_bytes"] > 30 << 20 for step in fabric.status()["steps"]))
    srun.terminate()
    wait_until(lambda: not fabric.status()["steps"])
    assert len(srun.stdout.read()) == 30 << 20 and srun.wait(60) == 137


def test_200_steps_in_a_row_lose_no_line_and_stay_apart(fabric):
    out = fabric.bash(
        "salloc -Q bash -c 'for i in $(seq 0 199); do srun echo line $i; done'", timeout=170
    ).stdout
    assert out.decode().splitlines() == [f"line {n}" for n in range(200)]
    assert fabric.out("logs", "1001.1") == "line 1\n"


def test_live_steps_1_and_10_are_kept_apart(fabric):
    script = f"""for i in $(seq 0 10); do
        case $i in 1 | 10) srun --overlap sh -c "echo $i; {WAIT}; seq -f $i-%g 999" >out.$i &
            until [ -s out.$i ]; do sleep 0.05; done ;;
        *) srun --overlap true ;; esac
    done; wait"""
    (fabric.cwd / "job").write_text(script)
    salloc = fabric.start("-c", 'eval "$(stepwire env)"; salloc -Q bash job', program="bash")
    fabric.await_text("out.10")
    viewer = fabric.start("logs", "-f", "1001.1")
    assert viewer.stdout.readline() == b"1\n"
    fabric.touch("go")
    assert viewer.stdout.read().split() == [b"1-%d" % n for n in range(1, 1000)] and salloc.wait(60) == 0


def test_clients_say_that_the_link_is_down_and_resume(fabric):
    with open(fabric.cwd / "err", "wb") as err:
        srun = fabric.start("srun", "sh", "-c", f"echo one; {WAIT}; echo two", stderr=err)
    assert srun.stdout.readline() == b"one\n"
    wait_until(lambda: fabric.status()["steps"][0]["viewers"])
    os.kill(fabric.pids("controller")[0], signal.SIGKILL)
    assert b"link to the collector is down" in fabric.await_text("err", b"is back")
    fabric.touch("go")
    assert srun.stdout.read() == b"two\n" and srun.wait(60) == 0


def test_tasks_take_on_the_callers_surroundings(fabric):
    out = fabric.bash(
        "mkdir d; cd d; umask 027; ulimit -Sn 321; "
        "V=$'\\xff\\n' srun sh -c 'pwd; umask; ulimit -n; printf %s \"$V\"'"
    )
    assert out.stdout == b"%b/d\n0027\n321\n\xff\n" % bytes(fabric.cwd)


def test_an_idle_fabric_exits_and_the_next_command_starts_it_again(fabric):
    fabric.env["STEPWIRE_IDLE_EXIT"] = "2"
    fabric.run("up", "--nodes", "2")
    wait_until(lambda: not fabric.processes())
    assert fabric.out("sinfo", "-h", "-o", "%N") == "n[1-2]\n"


def test_a_home_too_long_for_a_socket_works(tmp_path):
    fabric = Fabric(tmp_path / ("long" * 40) / "with space")
    try:
        assert fabric.bash("srun echo fine").stdout == b"fine\n"
    finally:
        fabric.close()


@pytest.mark.parametrize(
    "args, env, cause",
    [
        (["sattach", "4242.0"], {}, "no job 4242"),
        (["logs", "4242.0"], {}, "no job 4242"),
        (["srun", "-w", "n9", "true"], {}, "n9"),
        (["srun"], {}, "no command"),
        (["srun", "--lable", "true"], {}, "--label"),
        (["up", "--nodes", "x"], {}, "--nodes"),
        (["up", "--hosts", "n[1-99999999999]"], {}, "65536"),
        (["up", "--listen", "127.0.0.1", "--ports", "5"], {}, "STEPWIRE_PORTS"),
        (["frobnicate"], {}, "frobnicate"),
        (["srun", "true"], {"STEPWIRE_HOME": "/proc/version/x"}, "STEPWIRE_HOME"),
        (["srun", "true"], {"STEPWIRE_STEP_QUOTA": "lots"}, "STEPWIRE_STEP_QUOTA"),
    ],
)
def test_bad_input_gets_one_clear_line(fabric, args, env, cause):
    done = fabric.run(*args, env=env, check=False)
    assert done.returncode and not done.stdout
    assert done.stderr.count(b"\n") == 1 and cause in done.stderr.decode()


def test_status_lists_every_daemon(fabric):
    fabric.start("srun", "-N2", "-o", "out", "sh", "-c", f"echo up; {WAIT}")
    wait_until(lambda: fabric.read("out").count(b"up") == 2)
    daemons = json.loads(fabric.out("status", "--json"))["daemons"]
    assert sorted(each["role"] for each in daemons) == ["agent"] * 4 + [
        "controller",
        "logger",
        "stepd",
        "stepd",
    ]
    assert len({each["pid"] for each in daemons if alive(each["pid"])}) == 8
    assert "n[1-2]" in fabric.out("status")


def test_inside_a_job_the_slurm_names_are_ours(fabric):
    fabric.run("sbatch", "--wait", "-o", "out", "--wrap", "command -v scancel")
    assert fabric.read("out").startswith(bytes(fabric.home))
    assert fabric.out("salloc", "sh", "-c", "command -v srun").startswith(str(fabric.home))


def test_commands_for_one_job_ask_which_task_of_an_array(fabric):
    fabric.run(
        "sbatch",
        "--wait",
        "-J",
        "sweep",
        "-a",
        "1-3",
        "--wrap",
        "exit $((SLURM_ARRAY_TASK_ID / 3))",
        check=False,
    )
    for command in (["sattach", "sweep"], ["forward", "1001", "-o", "out"]):
        assert b"as in 1001_1" in fabric.run(*command, check=False).stderr
    report = fabric.out("why", "sweep")
    assert "job 1001_3" in report and "1001_[1-2]" in report


def test_the_same_forward_twice_doubles_nothing(fabric):
    step = fabric.out("srun", "--detach", "sh", "-c", f"echo 1; {WAIT}; echo 2").strip()
    for _ in range(2):
        fabric.run("forward", step, "-o", "out")
    fabric.touch("go")
    wait_until(lambda: not fabric.pids("logger"))
    assert fabric.read("out") == b"1\n2\n"


def test_a_task_script_from_windows_gets_its_cause_named(fabric):
    (fabric.cwd / "task").write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    (fabric.cwd / "task").chmod(0o755)
    assert b"Windows line ends" in fabric.run("srun", "./task", check=False).stderr


def test_a_finished_journal_is_compressed_and_reads_the_same(fabric):
    shown = fabric.run("srun", "sh", "-c", "seq -f 'step %g of the run has the loss 0.41' 100000").stdout
    wait_until(lambda: fabric.status()["journal_bytes"] < len(shown) / 8)
    assert fabric.run("logs").stdout == shown
    assert fabric.run("logs", "--tail", "1").stdout == shown.splitlines(keepends=True)[-1]
    fabric.run("verify")


def test_the_next_controller_completes_an_interrupted_compression(fabric):
    shown = fabric.run("srun", "seq", 200_000).stdout
    fabric.run("down")
    (segment,) = fabric.home.glob("jobs/*/*/*.seg")
    segment.write_bytes(LocalDisk(str(segment.parent)).read(segment.name, 0, 1 << 24))
    segment.with_suffix(".seg.new").write_bytes(b"half")
    fabric.run("up")
    wait_until(lambda: segment.stat().st_size < len(shown))
    assert list(segment.parent.iterdir()) == [segment] and fabric.run("logs").stdout == shown
