"""A private fabric for a test, driven through the real commands."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

REPO = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
STEPWIRE = str(BIN / "stepwire")
_INHERITED = re.compile(r"(SLURMD?|SRUN|SBATCH|SALLOC|SQUEUE|SINFO|SPUR|STEPWIRE)_|PYTHONUNBUFFERED$")


def clean_environment():
    env = {name: value for name, value in os.environ.items() if not _INHERITED.match(name)}
    return env | {"PATH": f"{BIN}:{env['PATH']}", "LC_ALL": "C.UTF-8"}


def wait_until(condition, seconds=60, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def need(present, reason):
    """Skips a test whose program or privilege is missing. In CI nothing may be."""
    if not present:
        (pytest.fail if os.environ.get("STEPWIRE_TEST_NO_SKIP") else pytest.skip)(reason)


class Fabric:
    """Commands run in `cwd`. The fabric starts with the first one that needs it."""

    def __init__(self, folder, **settings):
        self.home = Path(folder) / "home"
        self.cwd = Path(folder) / "work"
        self.cwd.mkdir(parents=True, exist_ok=True)
        self.env = clean_environment() | {"STEPWIRE_HOME": str(self.home), **settings}
        self._started = []

    def start(self, *args, program=STEPWIRE, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "cwd": self.cwd, **options}
        words = [word if isinstance(word, bytes) else str(word) for word in args]
        self._started.append(subprocess.Popen([program, *words], env=self.env | (env or {}), **options))
        return self._started[-1]

    def run(self, *args, check=True, input=None, timeout=120, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.start(*args, **{"stderr": subprocess.PIPE, **options})
        stdout, stderr = process.communicate(input, timeout)
        self._started.remove(process)
        assert not (check and process.returncode), f"{args} exited with {process.returncode}: {stderr}"
        assert b"Traceback" not in (stderr or b"") or not check, stderr
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def out(self, *args, **options):
        return self.run(*args, **options).stdout.decode()

    def bash(self, script, **options):
        """With the Slurm-named commands on PATH."""
        return self.run("-c", f'eval "$(stepwire env)"\n{script}', program="bash", **options)

    def status(self):
        return json.loads(self.out("status", "--json"))

    def pids(self, role, node=None):
        daemons = self.status()["daemons"]
        return [each["pid"] for each in daemons if each["role"] == role and node in (None, each["node"])]

    def running_step(self):
        """Waits for a step, and returns the newest one's id."""
        return wait_until(lambda: self.status()["steps"], what="a running step")[-1]["id"]

    def read(self, name):
        path = self.cwd / name
        return path.read_bytes() if path.exists() else b""

    def await_text(self, name, text=b"\n"):
        return wait_until(lambda: text in (data := self.read(name)) and data, what=f"{text} in {name}")

    def touch(self, name):
        (self.cwd / name).touch()

    def processes(self):
        """Everything that this fabric or its commands started."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("STEPWIRE_HOME") == str(self.home) and process.pid != os.getpid():
                    found.append(process)
            except psutil.Error:
                pass
        return found

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdout, process.stderr)):
                stream.close()
        try:
            self.run("down")
            wait_until(lambda: not self.processes(), 20, "the last process to end")
        finally:
            for process in self.processes():
                print("left behind:", process.as_dict(["name", "ppid", "cmdline"]))
                process.send_signal(signal.SIGKILL)
        for log in self.home.rglob("daemons.log"):
            assert b"Traceback" not in log.read_bytes(), log.read_text(errors="replace")
