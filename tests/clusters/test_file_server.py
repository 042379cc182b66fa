"""Stepwire installed on a file server that may hang. bindfs is the server; test_guests.py has a real NFS."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.clusters.conftest import open_folder, real_slurm
from tests.support import REPO, STEPWIRE, need, wait_until
from tests.twins.campaign import Campaign
from tests.twins.generator import ROUND
from tests.twins.site import Site

pytestmark = [pytest.mark.xdist_group("file-server"), pytest.mark.timeout(600)]
WAIT = "until [ -e {} ]; do sleep 0.1; done"


class Server:
    def __init__(self, folder):
        self.mount, files = folder / "mount", folder / "files"
        self.mount.mkdir()
        files.mkdir()
        files.chmod(0o777)
        subprocess.run([sys._base_executable, "-m", "venv", "--without-pip", files], check=True)
        (packages,) = files.glob("lib/*/site-packages")
        (libraries := folder / "libraries").mkdir()
        for library in Path(sysconfig.get_path("purelib")).iterdir():
            if "stepwire" not in library.name:
                (libraries / library.name).symlink_to(library)
        (packages / "libraries.pth").write_text(f"{libraries}\n")
        shutil.copytree(REPO / "stepwire", packages / "stepwire")
        subprocess.run([sys.executable, "-m", "compileall", "-q", packages], check=True)
        with open(STEPWIRE) as script:
            text = script.read().partition("\n")[2]
        (files / "bin/stepwire").write_text(f"#!{self.mount}/bin/python\n{text}")
        (files / "bin/stepwire").chmod(0o755)
        self.stepwire = self.mount / "bin/stepwire"
        self.process = subprocess.Popen(["bindfs", "-f", "--multithreaded", files, self.mount])
        wait_until(self.stepwire.exists)

    @contextmanager
    def hanging(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def server():
    need(os.geteuid() == 0 and shutil.which("bindfs"), "needs root and bindfs")
    server = Server(folder := open_folder("server-"))
    yield server
    server.process.terminate()  # which unmounts it
    server.process.wait()
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def slurm_conf():
    yield from real_slurm("cgroup")


def test_steps_and_their_pythons_start_while_it_hangs(cluster, server):
    python = "/usr/bin/python3 -c \"import os; print('live'); os.system('{}')\""
    cluster.write(
        "job.sh",
        f"""#!/bin/bash
        srun -N2 sh -c 'touch up.$SLURM_PROCID; {WAIT.format("hangs")}; uname -s; exec "$@"' - \\
            {python.format(WAIT.format("seen"))}
        srun -N2 --warn-silent=1h sh -c 'id -un; exit 3' 2>/dev/null; echo "status $?"
        {WAIT.format("back")}; srun -N1 echo journalled
        """,
    )
    cluster.write("sitecustomize.py", "open('hijacked', 'w')")
    job = cluster.out("sbatch", "--parsable", "-N2", "-o", "out", "job.sh", program=server.stepwire).strip()
    wait_until(lambda: len(list(cluster.cwd.glob("up.*"))) == 2)
    with server.hanging():
        cluster.touch("hangs")
        wait_until(lambda: cluster.read("out").count(b"live") == 2)
        cluster.touch("seen")
        cluster.await_text("out", b"nobody\nnobody\nstatus 3\n")
    cluster.touch("back")
    cluster.await_job_end(job)
    assert cluster.out("logs", f"{job}.0").count("live") == 2
    assert cluster.out("logs", f"{job}.2") == "journalled\n"
    assert not (cluster.cwd / "hijacked").exists()


def test_a_step_starts_after_the_script_has_left_a_folder_that_hangs(cluster, server):
    steps = f"srun printenv OLDPWD; {WAIT.format('hangs')}; srun printenv OLDPWD; echo over"
    script = (
        f"#!/bin/bash\nsrun env -0 | grep -zc _OLDPWD; cd {server.mount}/bin; cd {cluster.cwd}; {steps}\n"
    )
    cluster.write("job.sh", script)
    cluster.out("sbatch", "-o", "out", "job.sh", program=server.stepwire)
    cluster.await_text("out", b"/bin\n")
    with server.hanging():
        cluster.touch("hangs")
        output = cluster.await_text("out", b"over\n")
    assert output.startswith(b"0\n") and output.count(b"%b/bin\n" % bytes(server.mount)) == 2


def test_jobs_start_while_it_hangs(cluster, server):
    cluster.write("own.sh", "export WORD=own")
    cluster.write("job.sh", "#!/bin/bash -eu\nsrun bash -c 'echo $WORD ${BASH_ENV##*/}'\n")
    flags, env = ["sbatch", "--parsable", "--hold"], {"BASH_ENV": str(cluster.cwd / "own.sh")}
    jobs = [
        cluster.out(*flags, *words, program=server.stepwire, env=env).strip()
        for words in (["-o", "hooked", "job.sh"], ["-o", "wrapped", "--wrap", "./job.sh"], ["job.sh"])
    ]
    with server.hanging():
        cluster.real("scontrol", "release", ",".join(jobs[:2]))
        for name in ("hooked", "wrapped"):
            assert cluster.await_text(name, b"own own.sh\n").startswith(b"stepwire: warning: ")
    cluster.real("scontrol", "release", jobs[2])
    cluster.await_job_end(jobs[2])
    assert cluster.out("logs", f"{jobs[2]}.0") == "own own.sh\n"


def test_a_follower_gets_new_steps_and_floods_while_the_state_folder_hangs(cluster, server):
    cluster.env["STEPWIRE_HOME"] = str(server.mount / "state")
    steps = (
        f"srun echo first; {WAIT.format('hangs')}; srun seq 1000000; srun echo last; {WAIT.format('back')}"
    )
    job = cluster.out("sbatch", "--parsable", "-o", "/dev/null", "--wrap", steps).strip()
    with open(cluster.cwd / "seen", "wb") as seen:
        follower = cluster.start("logs", "-f", job, stdout=seen)
    cluster.await_text("seen", b"first")
    with server.hanging():
        cluster.touch("hangs")
        cluster.await_text("seen", b"last")
    cluster.touch("back")
    assert follower.wait(60) == 0 and cluster.read("seen").count(b"\n") == 1000002
    cluster.run("verify", job)


def test_a_time_limit_is_foreseen_while_the_state_folder_hangs(cluster, server):
    cluster.env["STEPWIRE_HOME"] = str(server.mount / "state")
    cluster.write(
        "fit.sh",
        f"echo up; {WAIT.format('hangs')}; for i in $(seq 3000); do echo step $i/3000; sleep 0.2; done",
    )
    flags = ["--parsable", "-t3", "-o/dev/null", "--export=PATH,SLURM_CONF,STEPWIRE_CLUSTER=other"]
    job = cluster.out("sbatch", *flags, "--wrap", "srun sh fit.sh").strip()
    with open(cluster.cwd / "seen", "wb") as seen:
        follower = cluster.start("logs", "-f", job, stdout=seen, stderr=seen)
    cluster.await_text("seen", b"up")
    with server.hanging():
        cluster.touch("hangs")
        wait_until(lambda: b"will run out of time" in cluster.read("seen"), 120)
    cluster.real("scancel", job)
    follower.wait(60)


def test_a_job_ends_while_its_record_waits_for_a_file_that_hangs(cluster, server):
    with server.hanging():
        cluster.run("sbatch", "-W", "--wrap", f"srun true 1 2 3 {server.mount}/new/fit.py", timeout=60)
    cluster.run("sbatch", "-W", "--wrap", "srun true")
    assert "new/fit.py -> true" in cluster.out("diff")


def test_a_job_is_the_same_job(slurm_conf, server):
    site = Site(slurm_conf, server.stepwire)
    try:
        results = Campaign(site, 4).run(range(ROUND, ROUND + 12))
    finally:
        left_behind = site.close()
    assert not [str(result) for result in results if result.verdict.faults] and not left_behind
