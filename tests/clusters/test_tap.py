import os
import shutil
import signal
import sys

import pytest

from stepwire.schemas.errors import UsageError
from stepwire.srun.backends.rank_variables import find_rank
from tests.support import alive, need, wait_until

MPIRUN = [
    "--allow-run-as-root",
    "--oversubscribe",
    "--mca",
    "btl",
    "self,vader",
    "--mca",
    "oob_tcp_if_include",
    "lo",
]


def test_the_ranks_of_an_mpirun_form_one_step(fabric):
    need(shutil.which("mpirun"), "needs Open MPI")
    program = "from mpi4py import MPI; c = MPI.COMM_WORLD; print('rank', c.rank, 'of', c.allreduce(1))"
    for _ in range(2):
        out = fabric.out(
            *MPIRUN, "-n", "3", "stepwire", "tap", "--", sys.executable, "-c", program, program="mpirun"
        )
        assert out.count("rank") == out.count("3") == 3
        assert sorted(fabric.out("logs", "-f", "-l").splitlines()) == [
            f"{n}: rank {n} of 3" for n in range(3)
        ]
        fabric.run("verify")
    assert len(list((fabric.home / "jobs").iterdir())) == 2


def test_streams_and_endings_pass_through(fabric):
    done = fabric.run("tap", "sh", "-c", "cat; echo err >&2; exit 7", input=b"\xff\0in", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (7, b"\xff\0in", b"err\n")
    assert fabric.run("logs", "-f").stdout == b"\xff\0in"
    assert fabric.run("tap", "sh", "-c", "kill -SEGV $$", check=False).returncode == -signal.SIGSEGV
    missing = fabric.run("tap", "no-such-command", check=False)
    assert missing.returncode == 127 and b"no-such-command: No such file" in missing.stderr


def test_a_signal_arrives_once_whether_sent_to_tap_or_to_its_group(fabric):
    program = (
        "import os, signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])\n"
        "print(os.getpid())\nwhile True: print(signal.sigwait([signal.SIGUSR1, signal.SIGUSR2]).name)"
    )
    tap = fabric.start("tap", sys.executable, "-c", program, start_new_session=True)
    task = int(tap.stdout.readline())
    os.killpg(tap.pid, signal.SIGUSR1)
    assert tap.stdout.readline() == b"SIGUSR1\n"
    wait_until(lambda: fabric.out("logs").count("\n") == 2)
    tap.send_signal(signal.SIGUSR2)
    assert tap.stdout.readline() == b"SIGUSR2\n"
    tap.kill()
    wait_until(lambda: not alive(task))
    assert b"lost node" in fabric.run("logs", "-f").stderr


def test_the_task_runs_without_a_fabric(fabric):
    done = fabric.run("tap", "echo", "hi", env={"STEPWIRE_HOME": "/proc/nowhere"})
    assert done.stdout == b"hi\n" and done.stderr.count(b"\n") == 1 and b"warning" in done.stderr


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({"RANK": "3", "WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, (3, 8)),
        ({"RANK": "gold", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"FLUX_TASK_RANK": "2", "FLUX_JOB_SIZE": "4", "FLUX_JOB_ID": "ƒ2x"}, (2, 4)),
        ({"PMI_RANK": "5", "PMI_SIZE": "6"}, (5, 6)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "ENVIRONMENT": "BATCH"}, (0, 1)),
        ({}, (0, 1)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(variables, expected):
    found = find_rank(variables, None, None)
    assert (found.rank, found.size) == expected


def test_a_launcher_without_a_size_needs_one():
    with pytest.raises(UsageError, match="--size"):
        find_rank({"JOB_COMPLETION_INDEX": "2"}, None, None)
    assert find_rank({"JOB_COMPLETION_INDEX": "2"}, 3, "train").rank == 2


def test_a_slow_reader_does_not_cost_the_rank(fabric):
    fabric.env["STEPWIRE_NODE_TIMEOUT"] = "1"
    tap = fabric.start("tap", "seq", "1000000")
    fabric.running_step()
    fabric.run("srun", "sleep", "4")  # longer than the hub waits for a silent rank
    assert tap.stdout.read().count(b"\n") == 1000000 and tap.wait(60) == 0
    assert fabric.out("logs", "-f", "seq").count("\n") == 1000000
