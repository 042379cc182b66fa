import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.clusters.conftest import free_port_run
from tests.e2e.jobs.test_console import Terminal
from tests.support import BIN, REPO, STEPWIRE, alive, need, wait_until

# One cluster serves them all, so they stay on one worker.
pytestmark = pytest.mark.xdist_group("slurm")

WAIT = "until [ -e go ]; do sleep 0.1; done"
ID = "echo $SLURM_JOB_ID.$SLURM_STEP_ID >id.$SLURM_PROCID"
MPI = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_pml": "ob1"}


def step_of(cluster):
    return cluster.await_text("id.0").decode().strip()


@pytest.mark.timeout(400)
def test_the_recorded_cases_agree(cluster):
    for name in ("tests/peers/conform", "tests/cases/slurm.toml"):
        shutil.copy(REPO / name, cluster.cwd)
    cases = "^(label|output|live|stdin|exit|file|unbuffered|signal)-"
    done = cluster.bash(f"{sys.executable} conform -j2 -k '{cases}' slurm.toml", check=False, timeout=380)
    assert done.returncode == 0, done.stdout.decode()
    assert cluster.status()["backend"] == "slurm"
    assert len(list((cluster.home / "slurm/jobs").iterdir())) > 50


def test_the_back_end_is_chosen_unasked(cluster):
    assert cluster.status()["backend"] == "slurm"
    job = cluster.out("srun", "--backend", "local", "printenv", "SLURM_JOB_ID").strip()
    assert cluster.status()["backend"] == "slurm"  # the flag was for one command
    inside = cluster.real("salloc", "-Q", "stepwire", "status", "--json")
    assert json.loads(inside)["backend"] == "slurm"
    cluster.run("down")
    refused = cluster.run("scancel", job, check=False)
    assert refused.returncode and b"job of the local fabric" in refused.stderr
    assert cluster.out("logs", job) == f"{job}\n"


def test_tasks_keep_slurms_environment_and_flags(cluster):
    script = (
        "f() { echo kept; }; export -f f; salloc -Q -J outer -N2 -n4 {} --cpu-bind=none -c1 bash -c 'f; env'"
    )
    plain, ours = (cluster.bash(script.replace("{}", each)).stdout for each in ("/usr/bin/srun", "srun"))
    names = [{line.partition(b"=")[0] for line in text.splitlines()} for text in (plain, ours)]
    assert names[0] ^ names[1] == {b"PYTHONPATH", b"STEPWIRE_PYTHONPATH", b"STEPWIRE_LIVE_OUTPUT"}
    assert ours.count(b"\nSLURM_JOB_NAME=outer\n") == 4 and ours.splitlines().count(b"kept") == 4


def test_mpi_starts_over_pmi(cluster):
    need(shutil.which("mpirun"), "needs Open MPI")
    program = "from mpi4py import MPI; c = MPI.COMM_WORLD; print(c.rank, c.allreduce(1))"
    out = cluster.out("srun", "--mpi=pmix", "-N1", "-n3", sys.executable, "-c", program, env=MPI)
    assert sorted(out.splitlines()) == ["0 3", "1 3", "2 3"]


def test_the_descriptor_of_pmi2_reaches_the_task(cluster):
    talk = 'echo "cmd=init pmi_version=2 pmi_subversion=0" >&$PMI_FD; head -1 <&$PMI_FD'
    assert cluster.out("srun", "--mpi=pmi2", "-n2", "bash", "-c", talk).count("response_to_init rc=0") == 2


def test_viewers_during_the_job_and_journals_after_it(cluster):
    task = f"echo from $SLURM_PROCID; {ID}; {WAIT}; echo last"
    srun = cluster.start("srun", "-N2", "-n6", "sh", "-c", task)
    step = step_of(cluster)
    wait_until(lambda: cluster.out("logs", step).count("from") == 6)
    assert len(cluster.pids("stepd")) == 2
    assert cluster.status()["steps"][0]["id"] == step
    assert "sleeping" in cluster.out("why", step) or "computing" in cluster.out("why", step)
    attached = cluster.start("sattach", "-l", step)
    cluster.run("forward", step, "-o", "step.%t")
    cluster.run("forward", step.partition(".")[0], "-o", "job.txt")
    cluster.touch("go")
    assert srun.wait(60) == 0
    assert attached.communicate(timeout=60)[0].count(b": last\n") == 6
    wait_until(lambda: not cluster.processes(), what="no daemon")
    assert cluster.read("step.4") == b"from 4\nlast\n" and cluster.read("job.txt").count(b"\n") == 12
    assert cluster.out("logs", "--task", "5", step) == "from 5\nlast\n"
    cluster.run("verify", step)


def test_a_viewer_on_another_host_reads_through_the_hub(cluster):
    srun = cluster.start("srun", "sh", "-c", f"{ID}; seq 200000; {WAIT}; echo last", stdout=None)
    step = step_of(cluster)
    # Another PID namespace is another host to us, and here it also sees no segment of the journal.
    hide = f'for f in {cluster.home}/slurm/jobs/*/0@0/*.seg; do mount --bind /dev/null "$f"; done'
    viewer = super(type(cluster), cluster).start(
        "-pfm", "--mount-proc", "sh", "-c", f"{hide}; exec stepwire logs -f {step}", program="unshare"
    )
    for number in range(1, 200001):
        assert viewer.stdout.readline() == b"%d\n" % number
    cluster.touch("go")
    assert viewer.communicate(timeout=60)[0] == b"last\n" and viewer.returncode == srun.wait(60) == 0


def test_a_stopped_viewer_does_not_block_the_job(cluster):
    with open(cluster.cwd / "own", "wb") as own, open(cluster.cwd / "seen", "wb") as seen:
        srun = cluster.start("srun", "sh", "-c", f"echo 0; {ID}; {WAIT}; seq 5000000", stdout=own)
        viewer = cluster.start("sattach", step_of(cluster), stdout=seen)
    cluster.await_text("seen")
    viewer.send_signal(signal.SIGSTOP)
    cluster.touch("go")
    assert srun.wait(90) == 0
    viewer.send_signal(signal.SIGCONT)
    assert viewer.wait(60) == 0
    assert cluster.read("seen") == cluster.read("own") and cluster.read("own").count(b"\n") == 5000001


def test_lines_are_live_when_the_launcher_holds_its_output(cluster):
    holding = '#!/bin/bash\n/usr/bin/srun "$@" >held.out 2>held.err; code=$?\n'
    holding += "cat held.out; cat held.err >&2; exit $code\n"
    wrapper = cluster.write("bin/srun", holding)
    env = {"PATH": f"{wrapper.parent}:{cluster.env['PATH']}"}
    srun = cluster.start("srun", "--carry", "-N2", "-l", "sh", "-c", f"echo early; {WAIT}; exit 3", env=env)
    assert sorted(srun.stdout.readline() for _ in range(2)) == [b"0: early\n", b"1: early\n"]
    assert (cluster.cwd / "held.out").exists()
    cluster.touch("go")
    assert srun.wait(60) == 3


@pytest.mark.parametrize("fault", ["unreachable", "not installed"])
def test_a_node_that_cannot_publish_costs_only_the_journal(cluster, fault):
    if fault == "unreachable":
        cut_off = '[ $SLURM_NODEID = 1 ] && apart="unshare -rn"'  # a network namespace with no way out
        python = cluster.write("python", f'#!/bin/sh\n{cut_off}\nexec $apart {sys.executable} "$@"\n')
        env = {"STEPWIRE_NODE_PYTHON": str(python)}
    else:
        env = {"STEPWIRE_NODE_PYTHON": "/missing/python", "PATH": "/usr/bin:/bin"}
    done = cluster.run("srun", "-N2", "-n4", "-l", "echo", "hello", env=env)
    assert sorted(done.stdout.splitlines()) == [b"%d: hello" % task for task in range(4)]
    assert done.stderr.count(b"\n") == 1 and b"warning" in done.stderr and b"journal" in done.stderr
    assert cluster.run("verify", check=False).returncode
    cluster.run("srun", "-N2", "-n4", "-o", "new/out", "echo", "hello", env=env)
    assert cluster.read("new/out").count(b"hello\n") == 4


def test_the_job_survives_its_collector(cluster):
    with open(cluster.cwd / "out", "wb") as out:
        srun = cluster.start("srun", "sh", "-c", f"echo 0; {ID}; {WAIT}; seq 500000; exit 3", stdout=out)
    step = step_of(cluster)
    cluster.await_text("out")
    os.kill(cluster.pids("controller")[0], signal.SIGKILL)
    cluster.touch("go")
    assert srun.wait(90) == 3
    written = b"".join(b"%d\n" % number for number in range(500001))
    assert cluster.read("out") == written
    assert cluster.run("logs", step).stdout == written
    cluster.run("verify", step)


@pytest.mark.parametrize("mode", ["detach", "cancel"])
def test_on_disconnect(cluster, mode):
    task = f"echo before; echo $$ >pid; {ID}; {WAIT}; echo after"
    srun = cluster.start("srun", f"--on-disconnect={mode}", "sh", "-c", task)
    step = step_of(cluster)
    assert srun.stdout.readline() == b"before\n"
    srun.kill()
    if mode == "detach":
        wait_until(lambda: cluster.status()["steps"][0]["detached"])
        cluster.touch("go")
    done = cluster.run("logs", "-f", step)
    assert done.stdout == (b"before\nafter\n" if mode == "detach" else b"before\n")
    assert (b"runs on" if mode == "detach" else b"LOSS OF ITS SRUN") in done.stderr
    assert not alive(int(cluster.read("pid")))
    cluster.run("verify", step)


def test_sbatch_with_plain_srun_and_forwarded_files(cluster):
    script = f"""\
        #!/bin/bash
        #SBATCH -N2 -J mine --output=logs/%j.out
        #SBATCH --forward-files={cluster.cwd}/*.log
        echo "script $1"
        srun -l sh -c 'echo task; echo note >$SLURM_PROCID.log; {WAIT}'
        echo over
        """
    cluster.write("job.sh", textwrap.dedent(script))
    job = cluster.out("sbatch", "--parsable", "job.sh", "two words").strip()
    follower = cluster.start("logs", "-f", "mine")
    wait_until(lambda: cluster.read(f"logs/{job}.out").count(b"\n") == 5)
    cluster.touch("go")
    seen = follower.communicate(timeout=60)[0]
    cluster.await_job_end(job)
    first, *middle, last = cluster.read(f"logs/{job}.out").decode().splitlines()
    assert (first, last) == ("script two words", "over") and seen.count(b"\n") == 6
    assert sorted(line.rpartition(" ")[2] for line in middle) == ["note", "note", "task", "task"]
    cluster.run("verify", job)


def test_scancel_and_requeue_leave_complete_journals(cluster):
    task = "trap 'echo bye; exit' TERM; echo try; while :; do sleep 0.1; done"
    cluster.write("task", task)
    job = cluster.out(
        "sbatch", "--parsable", "-N2", "--open-mode=append", "-o", "out", "--wrap", "srun sh task"
    ).strip()
    wait_until(lambda: cluster.read("out").count(b"try") == 2)
    cluster.run("scontrol", "requeue", job)
    wait_until(lambda: cluster.real("squeue", "-h", "-j", job, "-o", "%T") == "PENDING\n")
    cluster.run("verify", "--attempt", "0", job)
    assert cluster.out("logs", "--attempt", "0", f"{job}.0").split("\n").count("bye") == 2
    cluster.run("scancel", job)
    srun = cluster.start("srun", "-N2", "sh", "-c", f"{ID}; {task}", stdout=None)
    step = step_of(cluster)
    wait_until(lambda: cluster.out("logs", step).count("try") == 2)
    cluster.run("scancel", step.partition(".")[0])
    srun.wait(60)
    cluster.run("verify", step)
    assert cluster.out("logs", step).count("bye") == 2


def test_a_step_that_outlives_its_script_is_reported_as_cut(cluster):
    cluster.run(
        "sbatch",
        "--wait",
        "-o",
        "out",
        "--wrap",
        "srun sh -c 'echo up; sleep 99' & until grep -q up out; do sleep 0.1; done",
    )
    assert b"up\n" in cluster.read("out") and cluster.out("logs", check=False).count("up\n") == 1
    verdict = cluster.run("verify", check=False)
    assert verdict.returncode == 1 and b"cut" in verdict.stdout


def test_python_api(cluster):
    program = """\
        import stepwire
        step = stepwire.run(["sh", "-c", "echo ran; exit 2"], ntasks=2)
        print(step.wait().exit.code, [line.data for line in step.logs() if isinstance(line, stepwire.Line)])
        job = stepwire.submit(wrap="echo batch", output="api.out")
        print(job.wait().state, [line.data for line in job.logs() if isinstance(line, stepwire.Line)])
        step = stepwire.run(["sleep", "99"])
        step.cancel()
        print(step.wait().state)
        """
    out = cluster.out("-c", textwrap.dedent(program), program=sys.executable).replace("\\n", "")
    assert out == "2 [b'ran', b'ran']\nCOMPLETED [b'batch']\nCANCELLED\n"


def test_secrets_stay_out_of_the_process_list_and_the_tasks(cluster):
    srun = cluster.start("srun", "sh", "-c", f"env >env; {ID}; {WAIT}")
    step_of(cluster)
    link = next(
        each.environ()["SLURM_STEPWIRE_LINK"]
        for each in psutil.Process(srun.pid).children(True)
        if each.name() == "srun"
    )
    assert not any(link in " ".join(each.cmdline()) for each in cluster.processes() if each.is_running())
    assert b"SLURM_STEPWIRE" not in cluster.read("env")
    cluster.touch("go")
    assert srun.wait(60) == 0


def test_a_time_limit_is_announced_and_leaves_a_complete_journal(cluster):
    traps = "trap 'echo $1 warned' USR1; trap 'echo $1 leaves; exit' TERM"
    cluster.write("task", f"{traps}; echo ready; while :; do sleep 0.2; done")
    script = "#!/bin/bash\ntrap 'echo script warned' USR1; trap : TERM\nsrun sh task task &\n"
    cluster.write("job.sh", script + "until wait; do :; done\n")
    jobs = {}
    for index, program in enumerate([["/usr/bin/sbatch"], [STEPWIRE, "sbatch"]]):
        for warned, flag in {"task": "USR1@50", "script": "B:USR1@50"}.items():
            flags = ["--parsable", "-t10", "-N2", f"--signal={flag}", "-o", "%j.out", "job.sh"]
            jobs[index, warned] = cluster.out(*program[1:], *flags, program=program[0]).strip()
    for job in jobs.values():
        # Under a limit of a minute, the warning may come before the traps are set.
        cluster.await_text(f"{job}.out", b"ready\nready\n")
        cluster.real("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    for (ours, warned), job in jobs.items():
        cluster.await_job_end(job)
        out = cluster.read(f"{job}.out").decode()
        assert "DUE TO TIME LIMIT" in out and out.count("task leaves\n") == 2
        assert re.findall(r"(\w+) warned", out) == (["task"] * 2 if warned == "task" else ["script"])
        if ours:
            cluster.run("verify", job)


def test_a_step_that_slurm_kills_keeps_its_last_words(cluster):
    srun = cluster.start("srun", "-N2", "sh", "-c", f"echo last words; {ID}; {WAIT}")
    step = step_of(cluster)
    assert [srun.stdout.readline() for _ in range(2)] == [b"last words\n"] * 2
    cluster.real("scancel", step)
    assert srun.wait(60) == 137
    assert cluster.out("logs", step, check=False) == "last words\n" * 2
    why = cluster.out("why", step, check=False)
    assert "signal 9" in why and "lost" not in why.lower()


def test_mpi_abort(cluster):
    need(shutil.which("mpirun"), "needs Open MPI")
    program = """\
        import time
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == 1:
            print("last words", flush=True)
            MPI.COMM_WORLD.Abort(7)
        time.sleep(60)
        """
    words = ["--mpi=pmix", "-N1", "-n3", sys.executable, "-c", textwrap.dedent(program)]
    plain = cluster.run(*words, program="/usr/bin/srun", env=MPI, check=False)
    ours = cluster.run("srun", *words, env=MPI, check=False)
    assert ours.stdout == plain.stdout == b"last words\n" and ours.returncode == plain.returncode != 0
    assert cluster.out("logs", check=False) == "last words\n"
    why = cluster.out("why", check=False)
    assert "signal 9" in why and "lost" not in why.lower()


@pytest.mark.parametrize("flags", ["", "-l", "-u"])
def test_a_file_that_script_and_task_share_is_journalled_once(cluster, flags):
    """As submitit has it."""
    step = f"srun {flags} -o %j_%t.out -e %j_%t.err --open-mode=append sh -c 'echo task; echo error >&2'"
    script = f"#!/bin/bash\necho before\n{step}\necho after\n".encode()
    flags = ["--parsable", "-W", "-n2", "--open-mode=append", "-o", "%j_0.out", "-e", "%j_0.err"]
    job = cluster.out("sbatch", *flags, input=script).strip()
    assert cluster.read(f"{job}_0.out").replace(b"0: ", b"") == b"before\ntask\nafter\n"
    logs = cluster.run("logs", job)
    assert sorted((logs.stdout + logs.stderr).split()) == b"after before error error task task".split()


@pytest.mark.parametrize("srun", ["/usr/bin/srun", "stepwire srun", "salloc -Q stepwire srun"])
def test_keys_of_a_terminal(cluster, srun):
    cluster.write("task", 'echo ready; while read -r line; do echo "got $line"; done')
    cluster.user = {}  # the terminal is root's
    terminal = Terminal(cluster)
    terminal.type(f"{srun} sh task; echo code=$?\n")
    terminal.expect("ready")
    terminal.type("one\n")
    terminal.expect("got one")
    if not srun.startswith("salloc"):
        terminal.type("\x1a")
        terminal.expect("code=148")
        terminal.type("echo shell=$((1 + 1))\n")
        terminal.expect("shell=2")
        terminal.type("fg; echo code=$?\n")
        terminal.expect("sh task")
        terminal.type("two\n")
        terminal.expect("got two")
    terminal.type("\x03")
    terminal.expect("one more within 1 sec")
    terminal.type("\x03")
    terminal.expect("code=130")
    os.close(terminal.fd)


def test_a_detached_step_outlives_its_command(cluster):
    cluster.run("srun", "--detach", "sh", "-c", f"{ID}; {WAIT}; echo late")
    step = step_of(cluster)
    cluster.touch("go")
    assert cluster.out("logs", "-f", step) == "late\n"


def test_the_collector_listens_within_the_sites_port_range(cluster, slurm_conf):
    first = free_port_run(10)
    conf = cluster.write("slurm.conf", f"Include {slurm_conf}\nSrunPortRange={first}-{first + 9}\n")
    srun = cluster.start("srun", "sh", "-c", f"{ID}; {WAIT}", env={"SLURM_CONF": str(conf)})
    step_of(cluster)
    (collector,) = wait_until(lambda: cluster.pids("controller"))
    ports = [each.laddr.port for each in psutil.Process(collector).net_connections() if not each.raddr]
    assert ports and all(first <= port <= first + 9 for port in ports)
    cluster.touch("go")
    assert srun.wait(60) == 0


def test_a_job_for_another_cluster_is_left_to_sbatch(cluster):
    answer = "Submitted batch job 5 on cluster far"
    stand_in = cluster.write("bin/sbatch", f'#!/bin/sh\necho "$@" >words; echo {answer}\n')
    cluster.write("job.sh", "#!/bin/bash\ntrue\n")
    env = {"PATH": f"{stand_in.parent}:{cluster.env['PATH']}"}
    assert cluster.out("sbatch", "-M", "far", "job.sh", env=env) == f"{answer}\n"
    assert cluster.read("words") == b"-M far -- job.sh\n"


def test_dask_worker_logs(cluster):
    shutil.copy(REPO / "examples/dask_workers/worker_logs.py", cluster.cwd)
    env = {"TMPDIR": str(cluster.cwd)}
    out = cluster.out("worker_logs.py", program=sys.executable, env=env, timeout=170)
    assert "result: 49" in out and "squaring 7" in out and "/no/such/python" in out


def test_sattach_types_beside_the_input_of_srun(cluster):
    task = f'{ID}; while read -r line; do echo "got $line"; done; echo end'
    srun = cluster.start("srun", "-N2", "sh", "-c", task, stdin=subprocess.PIPE)
    step = step_of(cluster)
    wait_until(lambda: cluster.run("logs", step, check=False).returncode == 0)
    attached = cluster.start("sattach", step, stdin=subprocess.PIPE)
    attached.stdin.write(b"typed\n")
    attached.stdin.close()
    assert [srun.stdout.readline() for _ in range(2)] == [b"got typed\n"] * 2
    rest = srun.communicate(b"own\n", timeout=60)[0]
    assert sorted(rest.splitlines()) == [b"end", b"end", b"got own", b"got own"]
    assert srun.returncode == attached.wait(60) == 0


def test_the_dashboard_shows_each_node_of_steps_in_containers(cluster):
    cluster.user = {}  # the terminal is root's
    cluster.env["PATH"] = f"{BIN}:{REPO}/tests/peers/lookalikes/pyxis:/usr/bin:/bin"
    task = "sh -c 'echo up-$SLURMD_NODENAME; sleep 99'"
    step = f"srun --overlap -N1 -n1 -w $node --container-image=no-python {task}"
    script = f"for node in n1 n2; do {step} & done; wait"
    job = cluster.out("sbatch", "--parsable", "-w", "n1,n2", "--wrap", script).strip()
    terminal = Terminal(cluster)
    terminal.type(f"stepwire dashboard {job}; echo code=$?\n")
    shown = bytearray()

    def has_both():
        while select.select([terminal.fd], [], [], 0)[0]:
            shown.extend(os.read(terminal.fd, 65536))
        return b"up-n1" in shown and b"up-n2" in shown

    wait_until(has_both)
    terminal.type("q")
    terminal.expect("code=0")
    cluster.run("scancel", job)
    cluster.await_job_end(job)
    os.close(terminal.fd)
