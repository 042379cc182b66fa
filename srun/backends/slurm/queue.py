"""Asking the real Slurm about jobs, sparingly: its controller serves everybody."""

import os
import time

from msgspec import Struct

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.text import printable
from stepwire.srun.backends.choice import may_be_configured, real_command, without_own_job

_FRESH_SECONDS = 2.0
_ANSWER_SECONDS = 60
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
_ALSO_FAILED = {"OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "PREEMPTED"}


class Queued(Struct, frozen=True):
    id: int
    array: int
    index: int | None
    state: str
    """In our own words for it."""
    reason: str
    name: str

    @property
    def active(self) -> bool:
        return self.state not in _ENDED


def run_real(name: str, *arguments: str) -> str:
    import subprocess

    path = real_command(name)
    if path is None:
        raise StepwireError(f"the real {name} is not on PATH")
    # Formats and filters that the user has set for their own eyes.
    environment = {
        key: text for key, text in without_own_job(os.environ).items() if not key.startswith("SQUEUE_")
    }
    try:
        done = subprocess.run(
            [path, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=_ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise StepwireError(f"{name} has not answered for {_ANSWER_SECONDS} s: try again later") from None
    if done.returncode:
        raise StepwireError(printable(done.stderr.strip().rpartition(b"\n")[2]) or f"{name} failed")
    return done.stdout.decode(errors="replace")


def _state(word: str) -> str:
    if word in _ENDED or word in ("RUNNING", "COMPLETING"):
        return word
    return "FAILED" if word in _ALSO_FAILED else "RUNNING" if word in ("SUSPENDED", "STOPPED") else "PENDING"


class Queue:
    def __init__(self) -> None:
        self._jobs: list[Queued] | None = None
        self._asked = float("-inf")

    def jobs(self, max_age_seconds: float = _FRESH_SECONDS) -> list[Queued] | None:
        """The user's jobs that Slurm still remembers; None if it does not answer."""
        if time.monotonic() - self._asked > max_age_seconds and may_be_configured():
            try:
                text = run_real(
                    "squeue", "-ah", "-u", str(os.getuid()), "-t", "all", "-o", "%A|%F|%K|%T|%r|%j"
                )
            except StepwireError:
                self._jobs = None
            else:
                rows = [line.split("|", 5) for line in text.splitlines()]
                self._jobs = [
                    Queued(
                        int(job),
                        int(array),
                        int(index) if index.isdecimal() else None,
                        _state(state),
                        reason,
                        name,
                    )
                    for job, array, index, state, reason, name in (row for row in rows if len(row) == 6)
                    if job.isdecimal() and array.isdecimal()
                ]
            self._asked = time.monotonic()
        return self._jobs

    def find(self, job: int) -> Queued | None:
        return next((each for each in self.jobs() or () if each.id == job), None)
