"""Real sshd hosts, each in a network namespace, all inside one more that has no way out."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.hosts import CONTROLLER, Hosts
from tests.support import need, wait_until

HOSTS = {"gpu01": "10.77.0.11", "gpu02": "10.77.0.12"}


class Network(Hosts):
    def __init__(self, folder):
        super().__init__(folder, HOSTS, STEPWIRE_SSH=f"ssh -F {folder}/ssh_config")
        self.folder = folder
        self.daemons = []
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        os.makedirs("/run/sshd", exist_ok=True)
        config = ""
        for host, address in HOSTS.items():
            self._start_sshd(host)
            config += f"Host {host}\n HostName {address}\n"
        config += f"Host closed\n HostName {CONTROLLER}\n"
        config += f"Host *\n IdentityFile {folder}/user_key\n"
        config += " StrictHostKeyChecking no\n UserKnownHostsFile /dev/null\n"
        (folder / "ssh_config").write_text(config)

    def _start_sshd(self, host):
        options = {
            "AuthorizedKeysFile": f"{self.folder}/user_key.pub",
            "StrictModes": "no",
            "PidFile": "none",
            "UseDNS": "no",
        }
        options["SetEnv"] = f"STEPWIRE_HOME={self.home}"
        log = self.folder / f"{host}.log"
        command = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", self.folder / "host_key", "-E", log]
        self.daemons.append(
            subprocess.Popen([*self.enter(host), *command, *(f"-o{k}={v}" for k, v in options.items())])
        )
        wait_until(lambda: log.exists() and "listening" in log.read_text())

    def close(self):
        try:
            super().close()
        finally:
            for process in self.daemons:
                process.kill()
                process.communicate()


@pytest.fixture
def network(tmp_path):
    tools = all(map(shutil.which, ("ssh", "ip", "nsenter"))) and os.path.exists("/usr/sbin/sshd")
    need(os.geteuid() == 0 and tools, "needs root, OpenSSH and iproute2")
    network = Network(tmp_path)
    yield network
    network.close()


def received_bytes(network, host):
    table = network.out("/proc/net/dev", program="cat")
    return next(int(line.split()[1]) for line in table.splitlines() if line.strip().startswith(host))


def test_steps_run_on_the_hosts_and_tcp_carries_them(network):
    (network.cwd / "hosts").write_bytes(b"\xef\xbb\xbfgpu01\r\n\r\ngpu02\r\n")
    assert "gpu[01-02]" in network.out("up", "--hosts", "./hosts")
    assert sorted(network.out("srun", "-N2", "-l", "hostname").splitlines()) == ["0: gpu01", "1: gpu02"]
    data = os.urandom(8 << 20)
    assert network.run("srun", "-w", "gpu02", "cat", input=data).stdout == data
    assert received_bytes(network, "gpu02") > len(data)
    assert not any("stepwire-key" in " ".join(each.cmdline()) for each in network.processes())

    srun = network.start(
        "srun", "-w", "gpu01", "sh", "-c", "echo one; until [ -e go ]; do sleep 0.1; done; echo two"
    )
    assert srun.stdout.readline() == b"one\n"
    for pid in network.pids("agent", "gpu01") + network.pids("controller"):
        os.kill(pid, signal.SIGKILL)
    network.touch("go")
    assert srun.communicate(timeout=60)[0] == b"two\n" and srun.returncode == 0
    assert network.out("srun", "-w", "gpu01", "hostname") == "gpu01\n"


def test_each_host_that_fails_is_named(network):
    done = network.run("up", "--hosts", "gpu01,closed", check=False)
    assert (
        done.returncode == 1 and b"closed: ssh: connect to host" in done.stderr and b"refused" in done.stderr
    )
    assert network.out("srun", "hostname") == "gpu01\n"
    network.run("down")
    done = network.run("up", "--hosts", "gpu02", "--remote-command", f"{sys.executable}-missing", check=False)
    assert done.returncode == 1 and b"gpu02: " in done.stderr and b"install Stepwire there" in done.stderr
    assert not network.status()["running"]


def test_a_viewer_key_watches_and_does_nothing_else(network):
    network.run("up", "--hosts", "gpu01", "--listen", "br0")
    network.run("key", "viewer", "colleague", "-o", "viewer.key")
    srun = network.start("srun", "sh", "-c", "echo one; read -r word; echo $word", stdin=subprocess.PIPE)
    assert srun.stdout.readline() == b"one\n"
    step = network.running_step()
    elsewhere = {
        "host": "gpu02",
        "env": {"STEPWIRE_KEY": "viewer.key", "STEPWIRE_HOME": str(network.folder / "other")},
    }
    viewer = network.start("sattach", step, stdin=subprocess.PIPE, **elsewhere)
    viewer.stdin.write(b"intruder\n")
    viewer.stdin.flush()
    assert viewer.stdout.readline() == b"one\n"
    assert "one" in network.out("why", step, **elsewhere)
    for command in (["srun", "true"], ["scancel", step], ["down"]):
        refused = network.run(*command, check=False, **elsewhere)
        assert refused.returncode and b"viewer's key may not" in refused.stderr
    assert srun.communicate(b"owner\n", 60)[0] == viewer.communicate(timeout=60)[0] == b"owner\n"
    network.run("key", "revoke", "viewer", "colleague")
    assert b"refused this key" in network.run("logs", step, check=False, **elsewhere).stderr


def test_a_break_in_a_link_is_announced_and_the_job_goes_on(network):
    network.run("up", "--hosts", "gpu01,gpu02")
    script = "srun sh -c 'echo one; until [ -e go ]; do sleep 0.1; done; echo two'; echo end"
    sbatch = network.start("sbatch", "--wait", "-N2", "-o", "out", "--wrap", script)
    network.await_text("out", b"one\none\n")
    network.run("link", "set", "gpu01", "down", program="ip")
    network.touch("go")
    time.sleep(12)  # the fault itself
    assert b"node gpu01 has left the fabric" in network.run("logs").stderr
    network.run("link", "set", "gpu01", "up", program="ip")
    assert sbatch.wait(60) == 0
    lines = [line for line in network.read("out").splitlines() if not line.startswith(b"srun: ")]
    assert lines == [b"one", b"one", b"two", b"two", b"end"]
    assert b"node gpu01 is back" in network.run("logs").stderr
