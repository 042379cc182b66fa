"""In a batch job, srun stays a bare Python."""

import os
import signal
import sys

import pytest

import stepwire
from tests.faults.rig import daemons
from tests.support import wait_until

pytestmark = pytest.mark.xdist_group("slurm")


def until(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def submit(cluster, script, *flags):
    cluster.write("job.sh", f"#!/bin/bash\n{script}\n")
    return cluster.out("sbatch", "--parsable", "-o", "out", "-e", "err", *flags, "job.sh").strip()


def loads_zeromq(process):
    return any("zmq" in each.path for each in process.memory_maps())


def test_srun_stays_small_and_the_keeper_provides_the_publisher_of_its_node(cluster):
    job = submit(cluster, f"srun sh -c 'echo up; {until('go')}' & echo $! >srun; wait", "-N2")
    cluster.await_text("out", b"up\nup\n")
    (keeper,) = daemons(cluster, "keeper")
    copies = sorted(each.name().removeprefix("stepwire-") for each in keeper.children())
    assert copies == ["collec", "script", "stepd"]
    assert len(daemons(cluster, "stepd")) == 2
    (srun,) = (each for each in cluster.processes() if each.pid == int(cluster.await_text("srun")))
    assert loads_zeromq(keeper) and not loads_zeromq(srun)
    cluster.touch("go")
    cluster.await_job_end(job)
    assert cluster.run("verify", job).returncode == 0


def test_a_step_gets_its_callers_folder_umask_environment_and_descriptors(cluster):
    script = """
        mkdir inner; cd inner; umask 027; export SLURM_LABELIO=1 WORD=$'caf\\xe9'
        srun -o file printenv WORD
        unset SLURM_LABELIO
        srun -o /dev/fd/7 echo seven 7>seven
        srun cat <<<typed
        srun --no-such-flag true; echo "refused $?"
        srun sh -c 'exit 7'; echo "exit $?"
    """
    cluster.await_job_end(submit(cluster, script))
    assert cluster.read("inner/file") == b"0: caf\xe9\n" and cluster.read("inner/seven") == b"seven\n"
    assert (cluster.cwd / "inner/file").stat().st_mode & 0o777 == 0o640
    assert cluster.read("out") == b"typed\nrefused 255\nexit 7\n"


def test_a_step_has_its_callers_time_zone_and_limit_on_files(cluster):
    script = """
        TZ=FAR-5:17 srun --label-format '{time} ' date +%M >clock
        (ulimit -f 8; srun -o bounded seq 10000)
    """
    cluster.await_job_end(submit(cluster, script))
    label, minute = cluster.read("clock").split()
    assert (int(label.split(b":")[1]) - int(minute)) % 60 <= 2
    assert len(cluster.read("bounded")) == 8 * 1024


@pytest.mark.parametrize(
    "first",
    ["ulimit -f 2000;", "ulimit -t 1000;", "ulimit -n 200;", "nice", "LC_ALL=C PYTHONUTF8=0"],
)
def test_what_the_first_srun_ran_under_does_not_reach_later_ones(cluster, first):
    if first == "nice" and os.nice(0) == 19:
        pytest.skip("no priority is lower than ours")
    script = f"({first} stepwire srun true); stepwire srun sh -c 'echo \u00e9; {until('go')}'"
    cluster.write("job.sh", f"#!/bin/bash\n{script}\n")
    job = cluster.real("sbatch", "--parsable", "-o", "out", "job.sh").strip()
    assert cluster.await_text("out", b"\n") == "\u00e9\n".encode()
    (keeper,) = daemons(cluster, "keeper")
    assert "stepwire-stepd" not in [each.name() for each in keeper.children()]
    cluster.touch("go")
    cluster.await_job_end(job)


def test_steps_go_on_once_stepwire_is_uninstalled(cluster):
    venv = cluster.cwd / "venv"
    cluster.run("-m", "venv", "--without-pip", venv, program=sys.executable)
    cluster.write("job.sh", "#!/bin/bash\nsrun echo one; rm -r venv; srun echo two\n")
    env = {"PYTHONPATH": ":".join([os.path.dirname(stepwire.__path__[0]), *sys.path[1:]])}
    words = ["-m", "stepwire", "sbatch", "--parsable", "-o", "out", "job.sh"]
    job = cluster.out(*words, program=venv / "bin/python", env=env).strip()
    cluster.await_job_end(job)
    assert cluster.read("out") == b"one\ntwo\n" and cluster.out("logs", f"{job}.0") == "one\n"


def test_a_lock_that_srun_has_inherited_is_free_once_it_returns(cluster):
    script = "for i in {1..8}; do exec 9>lock; flock -n 9 || echo busy; srun true; exec 9>&-; done"
    cluster.await_job_end(submit(cluster, script))
    assert cluster.read("out") == b""


def test_a_killed_srun_lets_go_of_its_reader_and_the_step_runs_on(cluster):
    task = f"echo one; {until('go')}; echo two; touch over"
    srun = f"srun --on-disconnect=detach sh -c '{task}'"
    script = f"{{ {srun} & echo $! >srun; }} 2>&1 | cat; echo released; {until('end')}"
    job = submit(cluster, script)
    cluster.await_text("out", b"one\n")
    os.kill(int(cluster.await_text("srun")), signal.SIGKILL)
    cluster.await_text("out", b"released\n")
    wait_until(lambda: b"the step runs on" in cluster.run("logs", f"{job}.0").stderr)
    cluster.touch("go")
    assert cluster.out("logs", "-f", f"{job}.0") == "one\ntwo\n"
    cluster.touch("end")
    cluster.await_job_end(job)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_steps_run_whatever_has_become_of_the_keeper(cluster, number):
    job = submit(cluster, f"srun echo first; {until('go')}; srun echo second; srun echo third")
    cluster.await_text("out", b"first\n")
    daemons(cluster, "keeper")[0].send_signal(number)
    cluster.touch("go")
    cluster.await_job_end(job)
    assert cluster.read("out") + cluster.read("err") == b"first\nsecond\nthird\n"
    assert cluster.run("verify", job).returncode == 0


def test_a_collector_that_is_killed_just_after_a_step_misses_no_step(cluster):
    job = submit(cluster, f"{until('pid')}; srun echo one; kill -9 $(<pid); srun echo two")
    (collector,) = wait_until(lambda: daemons(cluster, "collector"))
    cluster.write("new", str(collector.pid)).rename(cluster.cwd / "pid")
    cluster.await_job_end(job)
    assert cluster.read("out") + cluster.read("err") == b"one\ntwo\n"
    cluster.run("verify", job)


def test_no_process_of_ours_shares_the_binding_of_a_task(cluster):
    cores = os.sched_getaffinity(0)
    bind = cluster.write("bind", f"#!/bin/sh\ntaskset -pc {min(cores)} $SLURM_TASK_PID >/dev/null\n")
    job = submit(
        cluster, f"srun --task-prolog={bind} sh -c 'echo $$ >pid.$SLURM_PROCID; {until('go')}'", "-N2"
    )
    tasks = {int(cluster.await_text(f"pid.{task}")) for task in range(2)}
    assert all(os.sched_getaffinity(task) == {min(cores)} for task in tasks)
    parents = [each.parent() for each in cluster.processes() if each.pid in tasks]
    witnesses = [each for parent in parents for each in parent.children() if each.pid not in tasks]
    ours = [*parents, *witnesses, *daemons(cluster, "stepd")]
    assert len(ours) == 6
    wait_until(lambda: all(cores <= os.sched_getaffinity(each.pid) for each in ours))
    cluster.touch("go")
    cluster.await_job_end(job)
