"""A real Slurm and an installation of Stepwire, as a user who is not root sees them."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.twins import kit
from tests.twins.script import Trait

_LISTING_SECONDS = 0.3
_LINGER_SECONDS = 60
_FIELDS = ("JobID", "State", "exit_code", "Name", "Command", "WorkDir")
_ACTIVE = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED")


@dataclass(frozen=True)
class Job:
    id: int
    state: str
    exit_code: str
    name: str
    command: str
    folder: str

    @property
    def active(self) -> bool:
        return self.state in _ACTIVE


class Site:
    def __init__(self, conf: str, stepwire: Path, blocker: Path | None = None) -> None:
        self.stepwire = stepwire
        self.root = Path(tempfile.mkdtemp(prefix="twins-"))
        self.root.chmod(0o755)
        self.kit = self.root / "kit"
        kit.install(self.kit, blocker)
        is_root = os.geteuid() == 0
        self.user = pwd.getpwnam("nobody") if is_root else pwd.getpwuid(os.geteuid())
        ids = {"user": self.user.pw_uid, "group": self.user.pw_gid, "extra_groups": []}
        self._as_user = ids if is_root else {}
        self.lacks = Trait.NONE if is_root else Trait.SMALL_HOME
        if not (self.kit / "blocker").exists():
            self.lacks |= Trait.COMPILED
        self.env = {
            "PATH": f"{self.kit}:{stepwire.parent}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "USER": self.user.pw_name,
            "SLURM_CONF": conf,
            "STEPWIRE_LISTEN": "127.0.0.1",
            "KIT": str(self.kit),
            "INSTALLED_PYTHON": str(stepwire.parent / "python"),
        }
        self._lock = threading.Lock()
        self._listed_at = 0.0
        self._listing: list[list[str]] = []

    def start(self, *words: object, **options) -> subprocess.Popen:
        options = {"env": self.env, "cwd": "/", "stdin": subprocess.DEVNULL, "umask": 0o022, **options}
        return subprocess.Popen([str(word) for word in words], **self._as_user, **options)

    def ask(self, *words: object) -> str:
        with self.start(*words, stdout=subprocess.PIPE, text=True) as process:
            answer = process.communicate()[0]
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return answer

    def give_to_user(self, *paths: Path) -> None:
        for path in paths:
            os.chown(path, self.user.pw_uid, self.user.pw_gid)

    def room(self) -> int:
        """How many scripts fit at once. Each takes four CPUs."""
        return max(1, sum(map(int, self.ask("sinfo", "-hN", "-o", "%c").split())) // 4)

    def jobs_in(self, folder: Path) -> list[Job]:
        """Waits for a listing that is newer than the call. All runs share it."""
        called_at = time.monotonic()
        with self._lock:
            if self._listed_at < called_at:
                time.sleep(max(0, self._listed_at + _LISTING_SECONDS - time.monotonic()))
                self._listed_at = time.monotonic()
                fields = ",".join(f"{name}:\x1f" for name in _FIELDS) + "\x1e"
                rows = self.ask("squeue", "--me", "-h", "-t", "all", "-O", fields).split("\x1f\x1e\n")
                self._listing = [row.split("\x1f") for row in rows if row]
            rows = [row for row in self._listing if row[-1] == str(folder)]
        return sorted((Job(int(row[0]), *row[1:]) for row in rows), key=lambda job: job.id)

    def _processes(self) -> list[int]:
        mark = f"KIT={self.kit}".encode()
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if mark in path.read_bytes().split(b"\0"):
                    found.append(int(path.parent.name))
        return found

    def close(self) -> list[str]:
        """Ends what the runs have left behind, and returns its command lines."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while (pids := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        left = []
        for pid in pids:
            with suppress(OSError):
                left.append(Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " "))
                os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.root, ignore_errors=True)
        return left
