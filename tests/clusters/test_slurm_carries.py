"""The job's own output is Slurm's, whatever becomes of the fabric, which gets a copy."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.rig import daemons
from tests.support import BIN, REPO, alive, wait_until

pytestmark = pytest.mark.xdist_group("slurm")

WAIT = "until [ -e go ]; do sleep 0.1; done"
ID = "echo $SLURM_JOB_ID.$SLURM_STEP_ID >id"
PYXIS = f"{REPO}/tests/peers/lookalikes/pyxis"


def numbers(first, last):
    return b"".join(b"%d\n" % number for number in range(first, last + 1))


def start(cluster, *flags, then):
    """Returns once the journal has the task's first line."""
    with open(cluster.cwd / "own", "wb") as own:
        task = f"echo 0; {ID}; {WAIT}; {then}"
        srun = cluster.start("srun", *flags, "sh", "-c", task, stdout=own, stderr=subprocess.PIPE)
    step = cluster.await_text("id").decode().strip()
    wait_until(lambda: cluster.out("logs", step, check=False) == "0\n")
    return srun, step


@pytest.fixture
def pyxis(cluster):
    """The flags for a container that sees the working folder."""
    cluster.env["PATH"] = f"{BIN}:{PYXIS}:/usr/bin:/bin"
    return ["--container-image=any", f"--container-mounts={cluster.cwd}:{cluster.cwd}"]


def test_the_output_is_whole_when_the_collector_and_then_the_publisher_are_killed(cluster):
    srun, step = start(cluster, then="seq 300000; exit 3")
    for role in ("collector", "stepd"):
        daemons(cluster, role)[0].kill()
    cluster.touch("go")
    assert b"Exited with exit code 3" in srun.communicate(timeout=60)[1] and srun.returncode == 3
    assert cluster.read("own") == numbers(0, 300000)
    verdict = cluster.run("verify", step, check=False)
    assert verdict.returncode == 1 and b"cut after byte 2" in verdict.stdout


def test_a_flood_waits_on_the_nodes_disk_while_the_publisher_stands_still(cluster):
    srun, step = start(cluster, "-o", "out.%t", then="seq 3000000; touch written")
    (publisher,) = daemons(cluster, "stepd")
    publisher.send_signal(signal.SIGSTOP)
    cluster.touch("go")
    wait_until((cluster.cwd / "written").exists)
    publisher.send_signal(signal.SIGCONT)
    assert srun.wait(60) == 0
    assert cluster.read("out.0") == cluster.run("logs", step).stdout == numbers(0, 3000000)
    cluster.run("verify", step)


def test_what_the_node_cannot_buffer_is_a_gap_of_known_size(cluster):
    # A limit on files, which only our parent inherits, stands for a small disk.
    limit = cluster.write("limit", "#!/bin/sh\nprlimit --pid $SLURM_TASK_PID --fsize=1000000\n")
    flood = "kill -STOP $(cat publisher); head -c 20000000 /dev/zero; kill -CONT $(cat publisher); echo last"
    srun, step = start(cluster, f"--task-prolog={limit}", then=flood)
    cluster.write("publisher", str(daemons(cluster, "stepd")[0].pid))
    cluster.touch("go")
    assert srun.wait(60) == 0 and len(cluster.read("own")) == 20_000_007
    events = [json.loads(line) for line in cluster.out("logs", "--json", step, check=False).splitlines()]
    missing = sum(each["size"] for each in events if each["type"] == "gap")
    assert missing and missing + len(cluster.run("logs", step, check=False).stdout) == 20_000_007


def test_a_child_that_outlives_its_task_writes_on_while_the_nodes_other_tasks_run(cluster):
    child = "(until [ ! -e /proc/$PPID ]; do sleep 0.1; done; echo late; touch go) &"
    task = f"if [ $SLURM_PROCID = 0 ]; then {child} else {WAIT}; sleep 0.5; fi"
    assert cluster.out("srun", "-N1", "-n2", "sh", "-c", task) == "late\n"
    assert cluster.out("logs") == "late\n"


def test_a_tasks_own_file_keeps_the_order_of_both_streams(cluster):
    cluster.run("srun", "-o", "out.%t", "sh", "-c", "for n in $(seq 200); do echo $n; echo $n >&2; done")
    assert cluster.read("out.0") == b"".join(b"%d\n%d\n" % (n, n) for n in range(1, 201))


def test_slurms_reason_for_ending_a_step_is_read_from_its_file(cluster):
    srun, step = start(cluster, "-o", "out", then="true")
    cluster.real("scancel", step.partition(".")[0])
    assert srun.wait(60) == 143
    assert f"STEP {step} ON n".encode() in cluster.run("logs", step).stderr


@pytest.mark.parametrize("variable", [False, True])
def test_carried_lines_are_whole_and_unfinished_ones_live(cluster, variable):
    task = f"printf '%03000d\\n' 7; printf bar; {WAIT}; echo"
    flags, env = ([], {"STEPWIRE_CARRY": "1"}) if variable else (["--carry"], {})
    srun = cluster.start("srun", *flags, "-l", "sh", "-c", task, env=env)
    assert srun.stdout.readline() == b"0: %03000d\n" % 7 and srun.stdout.read(6) == b"0: bar"
    cluster.touch("go")
    assert srun.communicate(timeout=60)[0] == b"\n" and srun.returncode == 0


def test_carried_output_waits_for_a_slow_reader_and_goes_to_slurm_without_a_publisher(cluster):
    srun = cluster.start(
        "srun", "--carry", "sh", "-c", f"seq 3000000; {WAIT}; echo last", stderr=subprocess.PIPE
    )
    assert srun.stdout.read(len(numbers(1, 3000000))) == numbers(1, 3000000)
    (publisher,) = daemons(cluster, "stepd")
    publisher.kill()
    wait_until(lambda: not alive(publisher.pid))
    cluster.touch("go")
    out, err = srun.communicate(timeout=60)
    assert out == b"last\n" and b"was killed or cut off" in err


def test_carried_files_are_written_and_a_failure_is_loud(cluster):
    cluster.run("srun", "--carry", "-N2", "-o", "new/%t/out", "sh", "-c", "echo $SLURM_PROCID")
    assert cluster.read("new/1/out") == b"1\n"
    done = cluster.run("srun", "--carry", "-o", "/dev/full", "seq", "1000", check=False)
    assert done.returncode == 1 and b"/dev/full" in done.stderr
    assert cluster.run("logs").stdout == numbers(1, 1000)


def test_forwarded_lines_join_slurms_file_and_stay_out_of_what_is_captured(cluster):
    task = "echo task; echo note >>a.log"
    cluster.run("srun", "--forward-files=*.log", "-o", "out", "sh", "-c", task)
    assert sorted(line.rpartition(b" ")[2] for line in cluster.read("out").splitlines()) == [b"note", b"task"]
    script = f"#!/bin/bash\nsaid=$(srun --forward-files='*.log' sh -c '{task}'); echo \"[$said]\""
    cluster.run("sbatch", "-W", "-o", "job", input=script.encode())
    assert cluster.read("job").endswith(b"a.log: note\n[task]\n")


def test_a_containers_output_is_exact_and_its_environment_has_no_trace_of_flags(cluster, pyxis):
    words = [*pyxis, "-N2", "sh", "-c", "env | grep -E '^(SRUN_DEBUG|SLURM_LABELIO)='; printf '%02000d' 0"]
    plain, ours = cluster.run(*words, program=f"{PYXIS}/srun"), cluster.run("srun", *words)
    assert (sorted(ours.stdout), ours.stderr) == (sorted(plain.stdout), plain.stderr)
    assert cluster.run("logs").stdout == ours.stdout


@pytest.mark.parametrize("flags", [["-l"], ["--carry"], ["-o", "out.%t"], ["-l", "-o", "out"]], ids=" ".join)
def test_a_containers_journal_is_by_task_where_slurm_tells_them_apart(cluster, pyxis, flags):
    for name in ("out", "out.1"):
        os.chown(cluster.write(name, "0: from an earlier run\n"), cluster.user["user"], -1)
    cluster.run("srun", *pyxis, "-N2", *flags, "sh", "-c", "echo from $SLURM_PROCID")
    shown = cluster.out("logs", "--label-format", "{task} {node} ")
    assert sorted(shown.splitlines()) == ["0 n1 from 0", "1 n2 from 1"]
    cluster.run("verify")


def test_a_containers_python_is_live_and_its_children_are_buffered(cluster, pyxis):
    program = f"import os; print(os.getenv('PYTHONUNBUFFERED')); os.system({WAIT!r})"
    srun = cluster.start("srun", *pyxis, "python3", "-c", program, stdout=subprocess.PIPE)
    assert srun.stdout.readline() == b"None\n"
    cluster.touch("go")
    assert srun.wait(60) == 0


def test_a_step_is_named_after_its_program(cluster):
    task = "/usr/bin/squeue -hs -j $SLURM_JOB_ID -o %j; echo $SLURM_JOB_NAME"
    assert cluster.out("srun", "sh", "-c", task) == "sh\nsh\n"


def test_a_containers_output_that_slurm_discards_is_not_called_whole(cluster, pyxis):
    cluster.run("srun", *pyxis, "-o", "none", "echo", "gone")
    assert cluster.run("verify", check=False).returncode == 1


def test_the_users_prolog_still_runs_for_a_container(cluster, pyxis):
    prolog = cluster.write("it's a prolog", '#!/bin/sh\necho "before $SLURM_STEP_ID"\n')
    assert cluster.out("srun", *pyxis, f"--prolog={prolog}", "echo", "task") == "before 0\ntask\n"


def test_a_containers_journal_outlives_its_srun(cluster, pyxis):
    srun, step = start(cluster, *pyxis, then="echo after; exit 3")
    srun.kill()
    cluster.touch("go")
    assert cluster.out("logs", "-f", step, check=False) == "0\nafter\n"
    assert "exit code 3" in cluster.out("why", step, check=False)


def test_srun_gives_the_exit_code_once_its_package_is_gone(cluster):
    package = cluster.cwd / "copy/stepwire"
    package.parent.mkdir()
    subprocess.run(["cp", "-rL", REPO / "stepwire", package], check=True)
    subprocess.run(["chown", "-R", "nobody", package.parent], check=True)
    script = "#!/bin/bash\nsrun -n2 sh -c 'rm -rf copy; echo said; exit 3'; echo code $?\n"
    words = ["-m", "stepwire", "sbatch", "-W", "-n2", "-o", "out"]
    cluster.run(
        *words, program=sys.executable, env={"PYTHONPATH": str(package.parent)}, input=script.encode()
    )
    out = cluster.read("out")
    assert out.count(b"said\n") >= 2 and out.endswith(b"code 3\n") and b"Traceback" not in out


@pytest.mark.parametrize(
    ("program", "ranks"),
    [
        ("rank == 3 and 1 / 0", [3]),
        ("1 / 0", []),
        ("rank == 3 and 1 / 0; time.sleep(rank + 2); print('on', rank); time.sleep(3 - rank); exit(1)", []),
        ("rank == 3 and 1 / 0; time.sleep(1); raise ConnectionResetError('reset by peer')", []),
        (
            "sys.exit(f'[rank{rank}]: ' + ['Connection reset by peer', 'ZeroDivisionError: x'][rank == 2])",
            [2],
        ),
    ],
)
def test_lines_that_slurm_has_mixed_blame_no_innocent_task(cluster, pyxis, program, ranks):
    program = f"import os, sys, time; rank = int(os.environ['SLURM_PROCID']); print('up'); {program}"
    cluster.run("srun", *pyxis, "-N2", "-n4", "python3", "-c", program, check=False)
    verdict = json.loads(cluster.out("why", "--json", check=False))["verdict"]
    assert (verdict["kind"], verdict["ranks"]) == ("error", ranks), cluster.run("logs").stderr.decode()
    assert "ZeroDivisionError" in verdict["summary"]


def test_slurm_hears_of_a_failure_while_the_reader_of_srun_takes_nothing(cluster):
    task = "if [ $SLURM_PROCID = 0 ]; then timeout 2 yes; exit 3; fi; echo $$ >pid; exec sleep 300"
    srun = cluster.start("srun", "-N1", "-n2", "-K", "sh", "-c", task, stdout=subprocess.PIPE)
    other = int(cluster.await_text("pid"))
    wait_until(lambda: not alive(other), what="the end of the other task")
    srun.communicate(timeout=60)
    assert srun.returncode


def test_srun_says_when_a_tasks_own_file_cannot_be_written(cluster):
    (cluster.cwd / "full.0").symlink_to("/dev/full")
    done = cluster.run("srun", "-o", "full.%t", "echo", "kept")
    assert b"file of task 0 cannot be written (No space left on device)" in done.stderr
    assert cluster.out("logs") == "kept\n"


def test_the_last_lines_of_a_tasks_tee_reach_both_slurm_and_the_journal(cluster):
    assert cluster.out("srun", "bash", "-c", "exec > >(tee copy); seq 3") == "1\n2\n3\n"
    assert cluster.out("logs") == "1\n2\n3\n"


def test_a_child_that_writes_after_its_nodes_journal_has_ended_is_announced(cluster):
    task = f"if [ $SLURM_PROCID = 0 ]; then ({WAIT}; echo late) & else {ID}; {WAIT}; fi"
    srun = cluster.start("srun", "-N2", "sh", "-c", task, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    step = cluster.await_text("id").decode().strip()
    wait_until(lambda: b"holds its output open" in cluster.run("logs", step, check=False).stderr)
    cluster.touch("go")
    srun.communicate(timeout=60)
    assert cluster.run("verify", step, check=False).returncode == 1


def test_a_preloaded_library_from_the_tasks_own_path_adds_no_complaint(cluster):
    (cluster.cwd / "libmine.so").symlink_to(next(Path("/lib").glob("*/libm.so.6")))
    variables = f"--export=ALL,LD_LIBRARY_PATH={cluster.cwd},LD_PRELOAD=libmine.so"
    done = cluster.run("srun", variables, "printenv", "LD_PRELOAD")
    assert (done.stdout, done.stderr) == (b"libmine.so\n", b"")
